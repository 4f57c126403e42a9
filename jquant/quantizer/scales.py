"""Choosing each tile's scale and offset.

Weights come as [weights of a tile, tiles], and scales, offsets and errors as [tiles]. Every
candidate is rounded to its stored type before it is judged, so the error that wins is the error one
gets.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from jquant.array.ops.codes import limits, nearest_value, power_of_two
from jquant.formats.scheme import Scheme

_LARGEST = float(jnp.finfo(jnp.bfloat16).max)


class Range(NamedTuple):
    """A tile decodes as `scale * value + offset`."""

    scale: jax.Array
    offset: jax.Array | None = None


class _Search(NamedTuple):
    """How to search a group of 32.

    Attributes:
        emphasis: A weight's error counts by its size to this power, as large ones matter more.
        reach: How many steps short of the table's end, or past it, the peak may be put.
        tries: For each end.
    """

    emphasis: float
    reach: float
    tries: int


# Integers and tables have the settings of least KL divergence on WikiText, with SmolLM2-135M.
_SEARCHES = {"int": _Search(0.5, 0.8, 8), "table": _Search(1, 0.6, 4), "float": _Search(0, 0.8, 8)}


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Finite float32 weights to be fitted.

    Attributes:
        weights: The tiles. Padding repeats a weight of its own tile.
        importance: How much each weight's error counts; zero for padding.
        scheme: The format, and the method.
        measured: Whether the importance comes from data, and so needs no guess added to it.
    """

    weights: jax.Array
    importance: jax.Array | float
    scheme: Scheme
    measured: bool = False

    def positions(self, fit: Range) -> jax.Array:
        """The weights in the units of the format's table."""
        shifted = self.weights if fit.offset is None else self.weights - fit.offset
        # Given one divisor for a whole tile, XLA multiplies by its reciprocal, which moves ties.
        return _ratio(shifted, jnp.where(shifted == 0, 1, fit.scale))

    def total(self, terms: jax.Array) -> jax.Array:
        return (self.importance * terms).sum(0)


def choose_range(tiles: Tiles) -> Range:
    scheme = tiles.scheme
    low = tiles.weights.min(0)
    high = tiles.weights.max(0)
    textbook = (_symmetric_range if scheme.symmetric else _covering_range)(low, high, scheme)
    # A search clips the largest weights, which would bias stochastic rounding.
    if scheme.method == "minmax" or (scheme.method is None and scheme.rounding == "stochastic"):
        return textbook
    search = _search_symmetric if scheme.symmetric else _search_asymmetric
    return search(tiles, low, high, textbook)


def _symmetric_range(low: jax.Array, high: jax.Array, scheme: Scheme) -> Range:
    least, greatest = limits(scheme)
    if scheme.row.scale_dtype is ml_dtypes.float8_e8m0fnu:
        # The OCP MX rule: the peak falls in the format's top binade.
        scale = _floor_power(jnp.maximum(high, -low)) / 2 ** math.floor(math.log2(greatest))
    else:
        scale = jnp.maximum(high / greatest, low / least)
    return Range(_storable(scale, scheme))


def _covering_range(low: jax.Array, high: jax.Array, scheme: Scheme) -> Range:
    """Minimum to maximum, rounded outward so that nothing is clipped."""
    offset, steps = -_bfloat16_above(-low), limits(scheme)[1]
    # In halves, as `high - offset` itself may overflow.
    return Range(_bfloat16_above((high / 2 - offset / 2) / (steps / 2)), offset)


def _search_symmetric(tiles: Tiles, low: jax.Array, high: jax.Array, textbook: Range) -> Range:
    peak = jnp.where(high >= -low, high, low)
    peak = jnp.abs(peak) if tiles.scheme.row.kind == "float" else peak
    if not tiles.measured:
        sizes = jnp.abs(_ratio(tiles.weights, peak))
        emphasis = sizes ** _SEARCHES[tiles.scheme.row.kind].emphasis
        tiles = dataclasses.replace(tiles, importance=tiles.importance * emphasis)

    def attempt(target: jax.Array) -> tuple[jax.Array, Range]:
        scale = jnp.where(target == 0, textbook.scale, _storable(peak / target, tiles.scheme))
        return _refit_scale(tiles, scale, unit=jnp.abs(peak))

    # The target 0 stands for the textbook scale, so that it competes too.
    return _best(attempt, np.append(0, _peak_targets(tiles)), textbook)


def _peak_targets(tiles: Tiles) -> np.ndarray:
    """Where in the table to try putting a tile's largest weight.

    Integers and tables are lopsided, so both ends are tried; the negative one by a negative
    scale. Larger tiles have peaks further from their bulk, and gain from clipping harder.
    """
    values = np.unique(tiles.scheme.table[np.isfinite(tiles.scheme.table)])
    reach, count = _reach(tiles)
    top_gap, bottom_gap = values[-1] - values[-2], values[0] - values[1]
    if tiles.scheme.row.kind == "float":
        return values[-1] + top_gap * np.linspace(-1, reach, count)
    beyond = np.linspace(-_SEARCHES[tiles.scheme.row.kind].reach, reach, count)
    return np.concatenate([values[0] + bottom_gap * beyond, values[-1] + top_gap * beyond])


def _reach(tiles: Tiles) -> tuple[float, int]:
    """By how many steps the extremes may overshoot the table, and how many tries that takes."""
    doublings = max(math.log2(len(tiles.weights)) - 5, 0)
    search = _SEARCHES[tiles.scheme.row.kind]
    # A few inputs then count for most, and more tries find a scale that suits them.
    reach, tries = (1.0, 12) if tiles.measured else (search.reach, search.tries)
    return reach + 0.6 * doublings, tries + math.ceil(doublings)


def _refit_scale(tiles: Tiles, scale: jax.Array, unit: jax.Array) -> tuple[jax.Array, Range]:
    """Keeps the codes that `scale` gives, and fits the scale to them by least squares."""
    positions = tiles.positions(Range(scale))
    values = nearest_value(positions, tiles.scheme)
    miss = positions - values
    # If the scale grows by a share g, the error is total((miss - g * values) ** 2). These sums,
    # each [tiles], give the best g and the error at any g, with no second pass over the weights.
    squares, cross, error = map(tiles.total, (values * values, values * miss, miss * miss))
    fitted = _storable(scale * (1 + _ratio(cross, squares)), tiles.scheme)
    growth = _ratio(fitted - scale, scale)
    error += growth * (growth * squares - 2 * cross)
    return _in_units(error, scale, unit), Range(fitted)


def _search_asymmetric(tiles: Tiles, low: jax.Array, high: jax.Array, textbook: Range) -> Range:
    steps = limits(tiles.scheme)[1]
    reach, count = _reach(tiles)
    # [tries, 2]: how many steps to clip off the low end of the range, and off the high end.
    trims = [(0.0, 0.0), (0.0, reach), (reach, 0.0), (-0.3, 0.3), (0.3, -0.3)]
    trims += [(trim, trim) for trim in np.linspace(0, reach, count // 2)[1:]]

    def attempt(trim: jax.Array) -> tuple[jax.Array, Range]:
        assert textbook.offset is not None
        scale = _storable(textbook.scale * (steps / (steps + trim.sum())), tiles.scheme)
        offset = _storable(textbook.offset + trim[0] * scale, tiles.scheme)
        return _refit_range(tiles, scale, offset, unit=textbook.scale)

    return _best(attempt, np.array(trims), textbook)


def _refit_range(
    tiles: Tiles, scale: jax.Array, offset: jax.Array, unit: jax.Array
) -> tuple[jax.Array, Range]:
    """As `_refit_scale`, with an offset. It is rounded first, and the scale makes up for that."""
    positions = tiles.positions(Range(scale, offset))
    values = nearest_value(positions, tiles.scheme)
    miss = positions - values
    terms = jnp.ones_like(values), values, miss, values * values, values * miss, miss * miss
    count, total, bias, squares, cross, error = map(tiles.total, terms)
    # The error is total((miss - shift - growth * values) ** 2), with the shift in steps. This
    # solves its two normal equations for the shift.
    shift = _ratio(squares * bias - total * cross, squares * count - total * total)
    fitted_offset = _storable(offset + shift * scale, tiles.scheme)
    shift = _ratio(fitted_offset - offset, scale)
    cross -= shift * total
    fitted = _storable(scale * (1 + _ratio(cross, squares)), tiles.scheme)
    growth = _ratio(fitted - scale, scale)
    refit = error + shift * (shift * count - 2 * bias) + growth * (growth * squares - 2 * cross)
    fit = _where(refit < error, Range(fitted, fitted_offset), Range(scale, offset))
    return _in_units(jnp.minimum(refit, error), scale, unit), fit


def _best(
    attempt: Callable[[jax.Array], tuple[jax.Array, Range]], tries: np.ndarray, start: Range
) -> Range:
    def keep_better(best: tuple[jax.Array, Range], trial: jax.Array) -> tuple[tuple, None]:
        error, fit = attempt(trial)
        better = (error < best[0]) & jnp.isfinite(fit.scale)
        return (jnp.where(better, error, best[0]), _where(better, fit, best[1])), None

    first = jnp.full_like(start.scale, jnp.inf), start
    return lax.scan(keep_better, first, jnp.asarray(tries, jnp.float32))[0][1]


def _where(condition: jax.Array, chosen: Range, other: Range) -> Range:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def _in_units(error: jax.Array, scale: jax.Array, unit: jax.Array) -> jax.Array:
    """Makes errors measured in different scales comparable, without underflow or overflow."""
    return jnp.where(scale == 0, jnp.inf, error * jnp.square(_ratio(scale, unit)))


def _ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return numerator / jnp.where(denominator == 0, jnp.inf, denominator)


def _storable(scale: jax.Array, scheme: Scheme) -> jax.Array:
    """The nearest float32 that the format's type of scale holds."""
    dtype = scheme.row.scale_dtype
    if dtype is ml_dtypes.float8_e8m0fnu:
        return jnp.maximum(_floor_power(scale * math.sqrt(2)), 2.0**-126)
    if dtype is ml_dtypes.float8_e4m3fn:
        return nearest_value(scale, Scheme.parse("fp8"))
    # XLA may skip a cast to a narrower type and back, but never this.
    return jnp.clip(
        lax.reduce_precision(scale, exponent_bits=8, mantissa_bits=7), -_LARGEST, _LARGEST
    )


def _floor_power(x: jax.Array) -> jax.Array:
    return power_of_two((lax.bitcast_convert_type(x, jnp.int32) >> 23 & 0xFF) - 127)


def _bfloat16_above(x: jax.Array) -> jax.Array:
    """The least bfloat16 at or above `x`, forgiving the last bits of a float32 division."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    # A bfloat16 is the top 16 bits. Dropping the rest raises a negative x; a positive one needs a
    # carry first, which 0xFFFC gives unless x is at most 3 float32 steps past a bfloat16.
    above = lax.bitcast_convert_type((bits + jnp.where(x > 0, 0xFFFC, 0)) & -0x10000, jnp.float32)
    return jnp.minimum(above, _LARGEST)
