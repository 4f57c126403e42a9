"""From a weight divided by its scale to a code, and from a code to its value."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.formats import Format
from jquant.formats.scheme import Scheme


def limits(scheme: Scheme) -> tuple[float, float]:
    """The least and the greatest value of a code."""
    return float(np.nanmin(scheme.table)), float(np.nanmax(scheme.table))


def nearest_value(y: jax.Array, scheme: Scheme) -> jax.Array:
    """The value of the code nearest to `y`."""
    y = jnp.clip(y, *limits(scheme))
    if scheme.row.kind == "int":
        return jnp.rint(y)
    if scheme.row.kind == "float":
        step, per_step = _float_step(_exponent(y, scheme.row), scheme.row)
        return jnp.rint(y * per_step) * step
    values = np.sort(scheme.table)
    return _pick(y, (values[:-1] + values[1:]) / 2, values)


def encode(y: jax.Array, scheme: Scheme, key: jax.Array | None) -> jax.Array:
    """The uint32 code of `y`, under the scheme's rounding."""
    row, y = scheme.row, jnp.clip(y, *limits(scheme))
    if row.kind == "int":
        return (_round(y, scheme, key) - scheme.table[0]).astype(jnp.uint32)
    if row.kind == "float":
        exponent = _exponent(y, row)
        steps = _round(jnp.abs(y) * _float_step(exponent, row)[1], scheme, key).astype(jnp.int32)
        # A normal number's steps include its leading one, which makes up for the - 1. So
        # subnormals, which have none, and a rounding up into the next binade need no case of their
        # own.
        magnitude = ((exponent + row.exponent_bias - 1) << row.mantissa_bits) + steps
        negative = (y < 0) & (magnitude > 0)
        return (magnitude + negative * 2 ** (row.bits - 1)).astype(jnp.uint32)
    return _encode_table(y, scheme, key)


def decode(codes: jax.Array, scheme: Scheme) -> jax.Array:
    """The float32 value of each uint32 code."""
    row = scheme.row
    if row.kind == "int":
        return codes.astype(jnp.int32).astype(jnp.float32) + scheme.table[0]
    if row.kind == "table":
        return _pick(codes, np.arange(2**row.bits - 1), scheme.table)
    # Both ways read `codes` once, which lets XLA fuse them with the unpacking on a GPU.
    if np.nanmax(row.table) > np.finfo(np.float16).max:
        return jnp.take(row.table, codes, mode="clip")
    # The sign, the exponent and the mantissa move to their places in a float16.
    spread = (codes << 32 - row.bits).astype(jnp.int32) >> 22 + row.mantissa_bits - row.bits
    fields = spread & (2**15 | 2 ** (row.bits - 1) - 1 << 10 - row.mantissa_bits)
    half = lax.bitcast_convert_type(fields.astype(jnp.uint16), jnp.float16)
    # float16 read the exponent with its own bias, 15.
    return half.astype(jnp.float32) * 2.0 ** (15 - row.exponent_bias)


def _encode_table(y: jax.Array, scheme: Scheme, key: jax.Array | None) -> jax.Array:
    values, codes = np.unique(scheme.table, return_index=True)
    # Ranks count from the value nearest zero, so that "away" means the same as for integers.
    origin = int(np.argmin(np.abs(values)))
    ranks = np.arange(len(values), dtype=np.float32) - origin
    low, high, rank = (_pick(y, values[1:-1], of) for of in (values[:-1], values[1:], ranks[:-1]))
    # Between its two neighbours y has a fractional rank, so any rounding of integers serves.
    rank = _round(rank + (y - low) / (high - low), scheme, key)
    return _pick(rank, ranks[:-1], codes.astype(np.uint32))


def _pick(x: jax.Array, bounds: np.ndarray, choices: np.ndarray) -> jax.Array:
    """`choices[how many bounds are below x]`, as selects, which fuse where a gather does not."""
    picked = jnp.full(x.shape, choices[0])
    for bound, choice in zip(bounds.tolist(), choices[1:], strict=True):
        picked = jnp.where(x > bound, choice, picked)
    return picked


def _round(y: jax.Array, scheme: Scheme, key: jax.Array | None) -> jax.Array:
    if scheme.rounding == "stochastic":
        assert key is not None
        floor = jnp.floor(y)
        return floor + (jax.random.uniform(key, y.shape, jnp.float32) < y - floor)
    ties = lax.RoundingMethod
    away = scheme.rounding == "ties-away"
    return lax.round(y, ties.AWAY_FROM_ZERO if away else ties.TO_NEAREST_EVEN)


def _exponent(y: jax.Array, row: Format) -> jax.Array:
    """The exponent of the format's binade that holds `y`."""
    biased = lax.bitcast_convert_type(y, jnp.int32) >> 23 & 0xFF
    return jnp.maximum(biased - 127, 1 - row.exponent_bias)


def _float_step(exponent: jax.Array, row: Format) -> tuple[jax.Array, jax.Array]:
    """The distance between a binade's values, and its inverse."""
    power = exponent - row.mantissa_bits
    return power_of_two(power), power_of_two(-power)


def power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
