"""Joins and cuts packed weights, with all that they carry. Every weight keeps its value.

Inside this module, an axis counts as the parts hold it: -2 is the inputs and -1 the outputs.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.array.ops import adapters, alignment, retiling
from jquant.array.quant_array import QuantArray, check, input_parts, matrix_size
from jquant.array.sharding import placement
from jquant.utils.forks import check_not_forked


def concatenate(weights: Sequence[QuantArray], axis: int = -1) -> QuantArray:
    """`jnp.concatenate` for packed weights of one format, such as the parts of a fused q, k and v.

    Where a seam falls inside a tile, the result has smaller tiles, and repeats their scales.

    Args:
        weights: One or more, of one format and grouped axis, which rotate and round their inputs
            alike. Their shapes may differ only along `axis`.
        axis: The axis to join along. It may be that of a stack.

    Returns:
        One packed weight, sharded as the first was. Nothing is quantized again.

    Examples:
        >>> k = v = jquant.quantize(jnp.eye(64), "int8")
        >>> jquant.concatenate([k, v])
        QuantArray(int8-g32-sym, float32[64, 128])
    """
    if not weights:
        raise ValueError("concatenate needs one or more packed weights.")
    for q in weights:
        _check_alike(weights[0], q, axis)
    inner = _inner_axis(weights[0], axis)
    joined = _concatenate(alignment.aligned(list(map(_gathered, weights)), inner), inner)
    return _split_as(weights[0], joined)


def split(q: QuantArray, sections: int | Sequence[int], axis: int = -1) -> list[QuantArray]:
    """`jnp.split` for a packed weight: into a number of equal pieces, or at the given indices.

    A piece that starts inside a tile has smaller tiles, and repeats their scales. A cut
    through the inputs must fall between any blocks in which they are rotated.

    Args:
        q: The packed weight.
        sections: A count that divides the axis, or the ascending indices to cut at.
        axis: The axis to cut. It may be that of a stack.

    Returns:
        A list of packed weights, sharded as `q` was. Nothing is quantized again.

    Examples:
        >>> fused = jquant.quantize(jnp.eye(64), "int8")
        >>> [piece.shape for piece in jquant.split(fused, [48])]
        [(64, 48), (64, 16)]
    """
    inner, size = _inner_axis(q, axis), q.shape[axis]
    if isinstance(sections, int):
        if sections < 1 or size % sections:
            raise ValueError(f"Axis {axis} of {q!r} does not split into {sections} equal pieces.")
        sections = range(size // sections, size, size // sections)
    bounds = list(itertools.pairwise([0, *(int(i) + size * (i < 0) for i in sections), size]))
    if any(start >= stop for start, stop in bounds):
        raise ValueError(f"The cuts {list(sections)} must ascend, between 0 and {size}.")
    return [_split_as(q, piece) for piece in _cut(_gathered(q), bounds, inner)]


def update_slice(q: QuantArray, piece: QuantArray, start: int, axis: int = -1) -> QuantArray:
    """Replaces part of a packed weight, so that its shards can be loaded one at a time.

    Args:
        q: The packed weight. It is not changed.
        piece: A weight that `concatenate` could join to `q` along `axis`.
        start: Where `piece` begins, from 0 up. All of it must fit.
        axis: The axis that `start` counts along.

    Returns:
        `q` with `piece` in place of as much of it. Nothing is quantized again.
    """
    _check_alike(q, piece, axis)
    stop, size, inner = start + piece.shape[axis], q.shape[axis], _inner_axis(q, axis)
    if start < 0 or stop > size:
        raise ValueError(f"{piece!r} does not fit into {q!r} at {start} along axis {axis}.")
    pieces = _cut(_gathered(q), [(a, b) for a, b in [(0, start), (stop, size)] if a < b], inner)
    pieces.insert(int(start > 0), _gathered(piece))
    return _split_as(q, _concatenate(alignment.aligned(pieces, inner), inner))


def _inner_axis(q: QuantArray, axis: int) -> int:
    check_not_forked()
    check(q)
    if axis not in range(-q.ndim, q.ndim):
        raise ValueError(f"axis={axis} is out of range for a weight of shape {q.shape}.")
    axis = axis % q.ndim - q.ndim
    # The parts are [in, out] even if the weight is transposed, so -2 and -1 then trade places.
    return -3 - axis if axis >= -2 and q.spec.transposed else axis


def _check_alike(a: QuantArray, b: QuantArray, axis: int) -> None:
    def traits(q: QuantArray) -> dict[str, object]:
        _inner_axis(q, axis)
        return {
            "format": q.scheme.format,
            "grouped axis": q.spec.transposed,
            "shape": [size for other, size in enumerate(q.shape) if other != axis % q.ndim],
        }

    for (name, mine), theirs in zip(traits(a).items(), traits(b).values(), strict=True):
        if mine != theirs:
            raise ValueError(f"Cannot join {a!r} and {b!r}, which differ in their {name}.")


def _cut(q: QuantArray, bounds: Sequence[tuple[int, int]], axis: int) -> list[QuantArray]:
    """The pieces from each start to its stop."""
    if axis == -2:
        side = q.spec.activations.hadamard if q.spec.activations else 0
        if inside := [place for pair in bounds for place in pair if side and place % side]:
            raise ValueError(
                f"The inputs of {q!r} are rotated in blocks of {side}, and {inside[0]} is inside "
                "one. Cut at a multiple of that, or along the outputs."
            )
        if q.order is not None and not all(_permutes_within(q.order, *pair) for pair in bounds):
            q = alignment.unpermuted(q)
    return [_slice(q, start, stop, axis) for start, stop in bounds]


def _permutes_within(order: jax.Array, start: int, stop: int) -> bool:
    if isinstance(order, jax.core.Tracer):
        return stop - start == order.shape[-1]
    own = np.asarray(order)[..., start:stop]
    return bool(((start <= own) & (own < stop)).all())


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _slice(q: QuantArray, start: int, stop: int, axis: int) -> QuantArray:
    cut = functools.partial(lax.slice_in_dim, start_index=start, limit_index=stop, axis=axis)
    if axis < -2:
        # An order has one axis fewer than the other parts, so a stack's are counted from the front.
        return jax.tree.map(functools.partial(cut, axis=q.ndim + axis), q)
    new: dict[str, Any] = {name: cut(getattr(q, name)) for name in _parts_along(q, axis)}
    if axis == -2 and q.order is not None:
        new["order"] = q.order[..., start:stop] - start
    if axis == -2 and q.output_shift is not None:
        # The pieces' products must add up. The shift was made from the float weight, so there is
        # a little more to it than the packed one explains, and each piece takes its share of that.
        rest, share = (
            q.output_shift - alignment.shift_products(q),
            (stop - start) / matrix_size(q)[0],
        )
        new["output_shift"] = alignment.shift_products(q, start, stop) + share * rest
    if q.adapter is not None:
        down, up = q.adapter
        new["adapter"] = (cut(down), up) if axis == -2 else (down, cut(up))
    return dataclasses.replace(retiling.slice_codes(q, start, stop, axis), **new)


@functools.partial(jax.jit, static_argnums=1)
def _concatenate(weights: list[QuantArray], axis: int) -> QuantArray:
    def each(name: str) -> list[jax.Array]:
        return [getattr(q, name) for q in weights]

    first = weights[0]
    new: dict[str, Any] = {n: jnp.concatenate(each(n), axis) for n in _parts_along(first, axis)}
    if axis < -2 and first.order is not None:
        new["order"] = jnp.concatenate(each("order"), axis + 1)
    if axis == -2 and first.order is not None:
        starts = itertools.accumulate((matrix_size(q)[0] for q in weights), initial=0)
        new["order"] = jnp.concatenate(list(map(jnp.add, each("order"), starts)), -1)
    if axis == -2 and first.output_shift is not None:
        new["output_shift"] = sum(each("output_shift"))
    joined = retiling.concatenate_codes(weights, axis)
    return dataclasses.replace(joined, adapter=adapters.concatenate(weights, axis), **new)


def _parts_along(q: QuantArray, axis: int) -> list[str]:
    """Those of the inputs part's arrays that have an entry for each place on the axis."""
    return [name for name in input_parts(q) if axis < -2 or q.spec.tile(name)[axis] == 1]


def _gathered(q: QuantArray) -> QuantArray:
    if q.spec.shards is None:
        return q
    return jax.tree.map(placement.all_gather, placement.unsharded(q))


def _split_as(old: QuantArray, new: QuantArray) -> QuantArray:
    """Shards `new` over the mesh axes that `old` had; but not a stack that no longer divides."""
    if old.spec.shards is None or (sharding := placement.sharding_of(old)) is None:
        return new
    mesh, axes = sharding.mesh, placement.axes_of(sharding.spec, new.ndim)
    for at, size in enumerate(new.shape[:-2]):
        axes[at] = () if size % placement.device_count(mesh, axes[at]) else axes[at]
    sharding = jax.NamedSharding(mesh, placement.spec_of(axes))
    return placement.placed(
        new, mesh, placement.shards_for(new.shape, new.spec.transposed, sharding)
    )
