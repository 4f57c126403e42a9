"""Paddle's arithmetic, in NumPy so that each rounding is Paddle's own.

Each function gives the codes of some groups, and the scale of each group along `axes`.
"""

import ml_dtypes
import numpy as np

from jquant.formats import Format

FP8_TYPES = {"fp8": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}


def encode(groups: np.ndarray, row: Format, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    x, top = groups.astype(np.float32), np.nanmax(row.table)
    scale = np.abs(x).max(axes, keepdims=True) / top
    # Integers are chosen against a scale that is rounded to the weight's type.
    scale = scale.astype(groups.dtype) if row.kind == "int" else scale
    y = np.clip(x / np.where(scale == 0, np.inf, scale.astype(np.float32)), -top, top)
    if row.kind == "int":
        # Ties go away from zero, where `np.rint` would take them to even.
        whole = np.trunc(y)
        return (whole + np.trunc(2 * (y - whole)) - row.table[0]).astype(np.uint8), scale
    if row.kind == "float":
        return y.astype(FP8_TYPES[row.name]).view(np.uint8), scale
    values, codes = np.unique(row.table, return_index=True)
    return codes[np.searchsorted((values[:-1] + values[1:]) / 2, y)], scale
