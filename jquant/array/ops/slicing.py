"""Joins and cuts packed weights. Codes and scales are moved, so every weight keeps its value."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jquant.array.quant_array import (
    QuantArray,
    check,
    has_inputs,
    input_parts,
    matrix_size,
    parts,
    refuse_adapter,
    with_spec,
)
from jquant.formats.layout import BLOCK, LAYOUTS, PANEL
from jquant.formats.scheme import Scheme, Tile, tile_sizes
from jquant.formats.spec import GRIDS, padding_for

# Inside this module, an axis counts as the parts hold it: -2 is the inputs and -1 the outputs.
_UNITS = {-2: BLOCK, -1: PANEL}
_CUT = (*GRIDS, "output_shift")


def concatenate(weights: Sequence[QuantArray], axis: int = -1) -> QuantArray:
    """`jnp.concatenate` for packed weights of one scheme, such as the parts of a fused q, k and v.

    Where a seam falls inside a tile, the result has smaller tiles, and repeats their scales.

    Args:
        weights: One or more, of one format, dtype and grouped axis. Their shapes may differ only
            along `axis`.
        axis: The axis to join along. It may be that of a stack.

    Returns:
        One packed weight. Nothing is rounded again, so every value stays as it was.

    Example:
        >>> k = v = jquant.quantize(jnp.eye(64), "int8")
        >>> jquant.concatenate([k, v])
        QuantArray(int8-g32-sym, float32[64, 128])
    """
    if not weights:
        raise ValueError("concatenate needs one or more packed weights.")
    for q in weights:
        check(q)
        _check_alike(weights[0], q, axis)
    return _concatenate(list(weights), _inner_axis(weights[0], axis))


def split(q: QuantArray, sections: int | Sequence[int], axis: int = -1) -> list[QuantArray]:
    """`jnp.split` for a packed weight: into a number of equal pieces, or at the given indices.

    A piece that starts inside a tile has smaller tiles, and repeats their scales.

    Args:
        q: The packed weight.
        sections: A count that divides the axis, or the ascending indices to cut at.
        axis: The axis to cut. It may be that of a stack.

    Returns:
        A list of packed weights. Nothing is rounded again, so every value stays as it was.

    Example:
        >>> fused = jquant.quantize(jnp.eye(64), "int8")
        >>> [piece.shape for piece in jquant.split(fused, [48])]
        [(64, 48), (64, 16)]
    """
    check(q)
    inner, size = _inner_axis(q, axis), q.shape[axis]
    if isinstance(sections, int):
        if sections < 1 or size % sections:
            raise ValueError(f"Axis {axis} of {q!r} does not split into {sections} equal pieces.")
        sections = range(size // sections, size, size // sections)
    bounds = list(itertools.pairwise([0, *(int(i) + size * (i < 0) for i in sections), size]))
    if any(start >= stop for start, stop in bounds):
        raise ValueError(f"The cuts {list(sections)} must ascend, between 0 and {size}.")
    return [_slice(q, start, stop, inner) for start, stop in bounds]


def update_slice(q: QuantArray, piece: QuantArray, start: int, axis: int = -1) -> QuantArray:
    """Replaces part of a packed weight, so that its shards can be loaded one at a time.

    Args:
        q: The packed weight. It is not changed.
        piece: Of `q`'s format, dtype and grouped axis, and of its shape except along `axis`.
        start: Where `piece` begins, from 0 up. All of it must fit.
        axis: The axis that `start` counts along.

    Returns:
        `q` with `piece` in place of as much of it. Nothing is rounded again.
    """
    check(q)
    check(piece)
    _check_alike(q, piece, axis)
    stop, size, inner = start + piece.shape[axis], q.shape[axis], _inner_axis(q, axis)
    if start < 0 or stop > size:
        raise ValueError(f"{piece!r} does not fit into {q!r} at {start} along axis {axis}.")
    before = [_slice(q, 0, start, inner)] if start else []
    after = [_slice(q, stop, size, inner)] if stop < size else []
    return _concatenate([*before, piece, *after], inner)


def _inner_axis(q: QuantArray, axis: int) -> int:
    refuse_adapter(q)
    if axis not in range(-q.ndim, q.ndim):
        raise ValueError(f"axis={axis} is out of range for a weight of shape {q.shape}.")
    if q.spec.shards is not None:
        raise ValueError(f"{q!r} is sharded. Gather it first, by jquant.shard with an empty spec.")
    axis = axis % q.ndim - q.ndim
    # The parts are [in, out] even if the weight is transposed, so -2 and -1 then trade places.
    axis = -3 - axis if axis >= -2 and q.spec.transposed else axis
    if axis == -2 and q.order is not None:
        raise ValueError(f"The inputs of {q!r} are permuted. Cut or join it along its outputs.")
    if axis == -2 and has_inputs(q):
        raise ValueError(f"{q!r} has activations of its own. Cut or join it along its outputs.")
    return axis


def _check_alike(a: QuantArray, b: QuantArray, axis: int) -> None:
    def traits(q: QuantArray) -> dict[str, object]:
        _inner_axis(q, axis)
        return {
            "format": (q.scheme.format, q.scheme.symmetric),
            "grouped axis": q.spec.transposed,
            "shape": [size for other, size in enumerate(q.shape) if other != axis % q.ndim],
            "dtype": q.dtype,
            "layout": q.spec.layout,
            "activations": q.spec.activations,
            "kinds of scales": {name: part.dtype for name, part in parts(q).items()},
        }

    for (name, mine), theirs in zip(traits(a).items(), traits(b).values(), strict=True):
        if mine != theirs:
            raise ValueError(f"Cannot join {a!r} and {b!r}, which differ in their {name}.")
    if a.order is not None and _inner_axis(a, axis) == -1 and jnp.any(a.order != b.order):
        raise ValueError(f"Cannot join {a!r} and {b!r}: their inputs are permuted differently.")
    for name, part in input_parts(a).items() if _inner_axis(a, axis) == -1 else ():
        if name != "output_shift" and jnp.any(part != getattr(b, name)):
            raise ValueError(f"Cannot join {a!r} and {b!r}, which differ in their {name}.")


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _slice(q: QuantArray, start: int, stop: int, axis: int) -> QuantArray:
    if axis < -2:
        return jax.tree.map(lambda part: lax.slice_in_dim(part, start, stop, axis=axis), q)
    size, length = matrix_size(q), matrix_size(q)[axis]
    q = _retiled(q, [_tile_from(tile, size, start, stop, axis) for tile in _tiles(q)])
    grids = {}
    for name in parts(q).keys() & _CUT:
        side = tile_sizes(q.spec.tile(name), *size)[axis]
        first, count = start // side, -(-(stop - start) // side)
        grids[name] = lax.slice_in_dim(getattr(q, name), first, first + count, axis=axis)
    # The end of the axis counts as a seam, since only padding lies past it.
    if _are_seams(q, [start, stop % length], axis):
        # Along this axis of the codes, a block takes 1 word, and a panel 16 * bits.
        words = q.codes.shape[axis] * _UNITS[axis] // (length + q.spec.padding[axis])
        first, last = (-(-end // _UNITS[axis]) * words for end in (start, stop))
        codes = lax.slice_in_dim(q.codes, first, last, axis=axis)
    else:
        codes = _packed(q, lax.slice_in_dim(_unpacked(q), start, stop, axis=axis))
    return _resized(q, stop - start, axis, codes=codes, **grids)


@functools.partial(jax.jit, static_argnums=1)
def _concatenate(weights: list[QuantArray], axis: int) -> QuantArray:
    lengths = [matrix_size(q)[axis] for q in weights] if axis >= -2 else []
    tiles = [_common_tile(weights, level, axis) for level in range(2)]
    first, *_ = weights = [_retiled(q, tiles) for q in weights]
    names = [name for name in parts(first) if name in _CUT or axis < -2]
    joined: dict[str, Any] = {
        name: jnp.concatenate([getattr(q, name) for q in weights], axis) for name in names
    }
    if axis < -2:
        return dataclasses.replace(first, **joined)
    if _are_seams(first, lengths[:-1], axis):
        codes = jnp.concatenate([q.codes for q in weights], axis)
    else:
        codes = _packed(first, jnp.concatenate([_unpacked(q) for q in weights], axis))
    return _resized(first, sum(lengths), axis, codes=codes, **joined)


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
    grids: dict[str, Any] = {name: part for name, part in parts(q).items() if name in GRIDS}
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
