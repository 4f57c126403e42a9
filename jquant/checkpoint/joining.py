"""Joins packed matrices without decoding them, as a mixture's experts are joined on loading."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Tile, tile_sizes

# What a part amounts to where it is left out.
_NEUTRAL: dict[str, Callable[[int], np.ndarray]] = {
    "order": np.arange,
    "input_scale": lambda inputs: np.ones((1, inputs)),
}
_BY_INPUT = ("order", "input_shift", "input_scale", "input_peak")


def stacked(tensors: Sequence[PlainTensor]) -> PlainTensor | None:
    """The weights along a new first axis, or None if they are not packed alike."""
    tensors = _completed(tensors)
    first = tensors[0]
    if any(_kind(t) != _kind(first) or t.shape != first.shape for t in tensors):
        return None
    parts = {name: np.stack([t.parts[name] for t in tensors]) for name in first.parts}
    return dataclasses.replace(first, shape=(len(tensors), *first.shape), parts=parts, origin=None)


def side_by_side(tensors: Sequence[PlainTensor]) -> PlainTensor | None:
    """One weight with the outputs of all, or None if they are packed or read inputs differently."""
    tensors = _completed(tensors)
    first, widths = tensors[0], [t.shape[-2] for t in tensors]
    if any(_kind(t) != _kind(first) for t in tensors):
        return None
    shared = {name: part for name, part in first.parts.items() if name in _BY_INPUT}
    if not all(np.array_equal(t.parts[name], shared[name]) for t in tensors for name in shared):
        return None
    scheme = dataclasses.replace(first.scheme, tile=_common_tile(first.scheme.tile, first, widths))
    has_outer = any(name.startswith("outer") for name in first.parts)
    outer_tile = _common_tile(first.outer_tile, first, widths) if has_outer else first.outer_tile
    spec = first.spec._replace(scheme=scheme, outer_tile=outer_tile)
    parts = {
        name: np.concatenate([_retiled(t, name, spec.tile(name)) for t in tensors], -2)
        for name in first.parts
        if name not in shared
    }
    shape = (*first.shape[:-2], sum(widths), first.shape[-1])
    return PlainTensor(
        scheme, shape, parts | shared, first.dtype, first.transposed, outer_tile, first.activations
    )


def members(t: PlainTensor, index: int | slice) -> PlainTensor:
    """One or some of a stack's."""
    parts = {name: part[index] for name, part in t.parts.items()}
    shape = *parts["codes"].shape[:-2], *t.shape[-2:]
    return dataclasses.replace(t, shape=shape, parts=parts, origin=None)


def with_outputs(t: PlainTensor, rows: np.ndarray) -> PlainTensor:
    """Only these outputs, in this order. Each gets scales of its own."""
    scheme = dataclasses.replace(t.scheme, tile=(t.scheme.tile[0], 1))
    has_outer = any(name.startswith("outer") for name in t.parts)
    outer_tile = (t.outer_tile[0], 1) if has_outer else t.outer_tile
    spec = t.spec._replace(scheme=scheme, outer_tile=outer_tile)
    parts = {
        name: part if name in _BY_INPUT else _retiled(t, name, spec.tile(name)).take(rows, -2)
        for name, part in t.parts.items()
    }
    shape = *t.shape[:-2], len(rows), t.shape[-1]
    return dataclasses.replace(t, scheme=scheme, shape=shape, parts=parts, outer_tile=outer_tile)


def turned(t: PlainTensor) -> PlainTensor | None:
    """The same 8-bit weight, with its inputs taken for outputs; or None for any other weight."""
    if t.scheme.bits != 8 or t.parts.keys() != {"codes", "scale"}:
        return None
    *stack, outputs, inputs = t.shape
    tile = (
        t.scheme.tile
        if t.scheme.tile == (None, None)
        else tile_sizes(t.scheme.tile, inputs, outputs)
    )
    return dataclasses.replace(
        t,
        scheme=dataclasses.replace(t.scheme, tile=tile[::-1]),
        shape=(*stack, inputs, outputs),
        parts={name: np.ascontiguousarray(part.swapaxes(-1, -2)) for name, part in t.parts.items()},
        transposed=not t.transposed,
    )


def _kind(t: PlainTensor) -> tuple:
    """All that joined weights must have in common."""
    dtypes = {name: part.dtype for name, part in t.parts.items()}
    return t.scheme, t.shape[:-2], t.shape[-1], t.transposed, t.outer_tile, t.activations, dtypes


def _completed(tensors: Sequence[PlainTensor]) -> list[PlainTensor]:
    """A reader leaves out a part that does nothing, which the other weights may have."""
    found = {name: t.parts[name].dtype for t in tensors for name in _NEUTRAL if name in t.parts}

    def complete(t: PlainTensor) -> PlainTensor:
        parts = dict(t.parts)
        for name in found.keys() - parts.keys():
            part = _NEUTRAL[name](t.shape[-1]).astype(found[name])
            parts[name] = np.broadcast_to(part, (*t.shape[:-2], *part.shape)).copy()
        return t if len(parts) == len(t.parts) else dataclasses.replace(t, parts=parts)

    return list(map(complete, tensors))


def _common_tile(tile: Tile, like: PlainTensor, widths: Sequence[int]) -> Tile:
    """The widest tile within this one that no seam cuts."""
    if tile[1] and not any(width % tile[1] for width in widths[:-1]):
        return tile
    side = math.gcd(tile[1] or 0, *widths)
    return tile[0] or (None if side == 1 else like.shape[-1]), side


def _retiled(t: PlainTensor, name: str, tile: Tile) -> np.ndarray:
    """A part, with a row for each of these narrower tiles."""
    if name == "codes" or tile == t.spec.tile(name):
        return t.parts[name]
    outputs, inputs = t.shape[-2:]
    old, new = (tile_sizes(each, inputs, outputs)[1] for each in (t.spec.tile(name), tile))
    return t.parts[name].take(np.arange(0, outputs, new) // old, -2)
