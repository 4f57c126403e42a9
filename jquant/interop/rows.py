"""Converts a matrix a few rows at a time, so that its unpacked codes are never whole in memory."""

from collections.abc import Callable

import numpy as np

# Weights converted at a time; few enough to stay in cache.
_SLAB = 2**17


def by_rows(
    convert: Callable[[np.ndarray], np.ndarray], matrix: np.ndarray, weights_a_row: int
) -> np.ndarray:
    """`convert(matrix)`, for a function that treats each row by itself."""
    step = max(_SLAB // weights_a_row, 1)
    first = convert(matrix[:step])
    result = np.empty((len(matrix), *first.shape[1:]), first.dtype)
    result[:step] = first
    for start in range(step, len(matrix), step):
        result[start : start + step] = convert(matrix[start : start + step])
    return result
