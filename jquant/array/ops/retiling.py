"""Cuts, joins and reorders codes and their grids, in smaller tiles where that takes them.

An axis counts as the parts hold it: -2 is the inputs and -1 the outputs.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jquant.array.quant_array import QuantArray, matrix_size, parts, with_spec
from jquant.formats.layout import BLOCK, LAYOUTS, PANEL
from jquant.formats.scheme import Scheme, Tile, grid_shape, tile_sizes
from jquant.formats.spec import GRIDS, padding_for

_UNITS = {-2: BLOCK, -1: PANEL}


def slice_codes(q: QuantArray, start: int, stop: int, axis: int) -> QuantArray:
    """Cuts the codes and the grids along a side of the matrix. Other parts stay as they are."""
    size, length = matrix_size(q), matrix_size(q)[axis]
    q = _retiled(q, [_tile_from(tile, size, start, stop, axis) for tile in _tiles(q)])
    grids = {}
    for name, grid in _grids(q).items():
        side = tile_sizes(q.spec.tile(name), *size)[axis]
        first, count = start // side, -(-(stop - start) // side)
        grids[name] = lax.slice_in_dim(grid, first, first + count, axis=axis)
    # The end of the axis counts as a seam, since only padding lies past it.
    if _are_seams(q, [start, stop % length], axis):
        # Along this axis of the codes, a block takes 1 word, and a panel 16 * bits.
        words = q.codes.shape[axis] * _UNITS[axis] // (length + q.spec.padding[axis])
        first, last = (-(-end // _UNITS[axis]) * words for end in (start, stop))
        codes = lax.slice_in_dim(q.codes, first, last, axis=axis)
    else:
        codes = _packed(q, lax.slice_in_dim(_unpacked(q), start, stop, axis=axis))
    return _resized(q, stop - start, axis, codes=codes, **grids)


def concatenate_codes(weights: list[QuantArray], axis: int) -> QuantArray:
    """Joins the codes and the grids, of which all have the same kinds. Others are the first's."""
    tiles = [_common_tile(weights, level, axis) for level in range(2)]
    first, *_ = weights = [_retiled(q, tiles) for q in weights]
    joined = {
        name: jnp.concatenate([getattr(q, name) for q in weights], axis) for name in _grids(first)
    }
    if axis < -2:
        codes = jnp.concatenate([q.codes for q in weights], axis)
        return dataclasses.replace(first, codes=codes, **joined)  # type: ignore[arg-type]
    lengths = [matrix_size(q)[axis] for q in weights]
    if _are_seams(first, lengths[:-1], axis):
        codes = jnp.concatenate([q.codes for q in weights], axis)
    else:
        codes = _packed(first, jnp.concatenate([_unpacked(q) for q in weights], axis))
    return _resized(first, sum(lengths), axis, codes=codes, **joined)


@jax.jit
def without_order(q: QuantArray) -> QuantArray:
    """The same weight with its inputs in their own order. That scatters every group of them."""
    assert q.order is not None
    size, places = matrix_size(q), jnp.argsort(q.order)[..., None]
    sides = [tile_sizes(tile, *size) for tile in _tiles(q)]
    pairs = zip(_tiles(q), sides, strict=True)
    q = _retiled(q, [tile if rows == size[0] else (1, columns) for tile, (rows, columns) in pairs])
    grids: dict[str, Any] = {
        name: jnp.take_along_axis(grid, places, -2)
        for name, grid in _grids(q).items()
        if grid.shape[-2] > 1
    }
    codes = _packed(q, jnp.take_along_axis(_unpacked(q), places, -2))
    return dataclasses.replace(q, codes=codes, order=None, **grids)


@jax.jit
def without_input_scale(q: QuantArray) -> QuantArray:
    """For inputs that are neither rotated nor rounded: the outer grids take over their scale."""
    assert q.input_scale is not None
    scale = q.input_scale
    scale = scale if q.order is None else jnp.take_along_axis(scale, q.order[..., None], -2)
    names = ["outer_scale"] if q.offset is None else ["outer_scale", "outer_offset"]
    columns = tile_sizes(q.spec.outer_tile, *matrix_size(q))[1]
    q = _retiled(with_parts(q, names), [q.scheme.tile, (1, columns)])
    grids: dict[str, Any] = {name: getattr(q, name).astype(jnp.float32) * scale for name in names}
    return dataclasses.replace(q, input_scale=None, **grids)


def with_parts(q: QuantArray, names: Iterable[str]) -> QuantArray:
    """Adds those of the parts that the weight lacks, with values that change nothing."""
    stack, size = q.shape[:-2], matrix_size(q)

    def neutral(name: str) -> jax.Array:
        if name == "order":
            return jnp.broadcast_to(jnp.arange(size[0], dtype=jnp.int32), (*stack, size[0]))
        is_factor = name in ("outer_scale", "outer_offset", "input_scale")
        return jnp.full((*stack, *grid_shape(q.spec.tile(name), *size)), is_factor, jnp.float32)

    missing: dict[str, Any] = {name: neutral(name) for name in names if getattr(q, name) is None}
    return dataclasses.replace(q, **missing)


def _grids(q: QuantArray) -> dict[str, Any]:
    return {name: part for name, part in parts(q).items() if name in GRIDS}


def _tiles(q: QuantArray) -> list[Tile]:
    """The tile of the scales, and of the outer scales."""
    return [q.scheme.tile, q.spec.outer_tile]


def _tile_from(tile: Tile, size: tuple[int, int], start: int, stop: int, axis: int) -> Tile:
    """The largest tile that suits a slice."""
    sides = list(tile_sizes(tile, *size))
    if start % sides[axis] == 0 or start // sides[axis] == (stop - 1) // sides[axis]:
        return tile
    # The old edges now lie at multiples of the side less `start`. This divides them all.
    sides[axis] = math.gcd(sides[axis], start)
    return sides[0], sides[1]


def _common_tile(weights: list[QuantArray], level: int, axis: int) -> Tile:
    """The largest tile that crosses no seam, and no edge of any weight's own tiles."""
    tiles, sizes = [_tiles(q)[level] for q in weights], [matrix_size(q) for q in weights]
    if level == 1 and weights[0].outer_scale is None and weights[0].outer_offset is None:
        return tiles[0]
    sides: list[int | None] = []
    for each in (-2, -1):
        own = [(tile[each], size[each]) for tile, size in zip(tiles, sizes, strict=True)]
        edges = [side for side, length in own if side and side < length]
        edges += [length for _, length in own[:-1]] if each == axis else []
        agreed = own[0][0] if len({side for side, _ in own}) == 1 else None
        keeps = agreed and all(edge % agreed == 0 for edge in edges)
        sides.append(agreed if keeps else math.gcd(*edges) or None)
    if sides[0] is None and sides[1] in (None, 1):
        return None, sides[1]
    return sides[0] or sizes[0][0], sides[1] or sizes[0][1]


def _retiled(q: QuantArray, tiles: list[Tile]) -> QuantArray:
    """The same weight in smaller tiles."""
    size = matrix_size(q)
    scheme = Scheme(q.scheme.format, tiles[0], q.scheme.symmetric)
    new = with_spec(q, scheme=scheme, outer_tile=tiles[1])
    grids = _grids(q)
    for name, axis in itertools.product(list(grids), (-2, -1)):
        old, side = (tile_sizes(each.spec.tile(name), *size)[axis] for each in (q, new))
        if old != side:
            # Each new tile lies within one old tile, and copies its entry.
            grids[name] = grids[name].take(jnp.arange(0, size[axis], side) // old, axis)
    return dataclasses.replace(new, **grids)


def _are_seams(q: QuantArray, places: list[int], axis: int) -> bool:
    """Whether no word of codes holds weights from both sides of these places."""
    return q.spec.layout == "panels" and all(place % _UNITS[axis] == 0 for place in places)


def _unpacked(q: QuantArray) -> jax.Array:
    inputs, outputs = matrix_size(q)
    return LAYOUTS[q.spec.layout].unpack(q.codes, q.scheme.bits)[..., :inputs, :outputs]


def _packed(q: QuantArray, codes: jax.Array) -> jax.Array:
    extra = [0] * (codes.ndim - 2) + list(padding_for(*codes.shape[-2:]))
    return LAYOUTS[q.spec.layout].pack(jnp.pad(codes, [(0, n) for n in extra]), q.scheme.bits)


def _resized(q: QuantArray, length: int, axis: int, **arrays: Any) -> QuantArray:
    size = list(matrix_size(q))
    size[axis] = length
    return dataclasses.replace(q, spec=q.spec._replace(size=(size[0], size[1])), **arrays)
