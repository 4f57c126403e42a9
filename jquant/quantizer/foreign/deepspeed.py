"""DeepSpeed's arithmetic. It is in NumPy because every rounding shows in the codes, and XLA may
merge or reorder roundings."""

import numpy as np

from jquant.formats import Format

_ONE = np.float32(1)


@np.errstate(all="ignore")
def small_floats(
    groups: np.ndarray, row: Format, axes: tuple[int, ...], legacy: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The codes, and the float32 scale of each group along `axes`."""
    x, top = groups.astype(np.float32), np.nanmax(row.table)
    peak = np.fmax.reduce(np.abs(x), axes, keepdims=True, initial=-np.inf)
    y = x * (top / peak)
    normal, size = row.table[2**row.mantissa_bits], np.minimum(np.abs(y), top)
    subnormal = (size < normal) & (not legacy)
    # Adding the least normal number lines a subnormal's bits up as a mantissa.
    size = np.where(subnormal, size + normal, np.maximum(size, normal))
    dropped = 23 - row.mantissa_bits
    # Adding half of what is dropped rounds ties away from zero, and may carry into the exponent.
    # That then trades float32's bias for the format's, less the one that a subnormal was lent.
    rounded = size.view(np.int32) + 2 ** (dropped - 1) >> dropped
    magnitude = rounded - (127 - row.exponent_bias + subnormal << row.mantissa_bits)
    sign = 2 ** (row.bits - 1)
    return np.where(np.isnan(y), sign, magnitude + sign * np.signbit(y)), peak / top


@np.errstate(all="ignore")
def integers(
    groups: np.ndarray, bits: int, axes: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The codes, and each group's multiplier and minimum. Each step rounds to the groups' type."""

    def rounded(value: np.ndarray) -> np.ndarray:
        return value.astype(groups.dtype).astype(np.float32)

    x, levels = groups.astype(np.float32), 2**bits - 1
    low = x.min(axes, keepdims=True)
    multiplier = rounded(rounded(_ONE / rounded(x.max(axes, keepdims=True) - low)) * levels)
    codes = np.nan_to_num(np.rint(np.clip(rounded(rounded(x - low) * multiplier), 0, levels)))
    return codes.astype(np.uint8), multiplier.astype(groups.dtype), low.astype(groups.dtype)


@np.errstate(divide="ignore")
def step(multiplier: np.ndarray) -> np.ndarray:
    """The float32 scale that undoes a multiplier."""
    return _ONE / multiplier.astype(np.float32)
