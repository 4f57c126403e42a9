"""Moves codes and scales between a whole weight and its shards. No weight changes its value.

Each function acts on one side of the matrix, whatever state the other is in, and on NumPy and JAX
arrays alike.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jquant.array.quant_array import QuantArray, parts, with_spec
from jquant.formats import cuts
from jquant.formats.cuts import INPUTS, UNITS, Cut, round_up
from jquant.formats.layout import BLOCK, LAYOUTS, PANEL
from jquant.formats.spec import GRIDS

# Readies a part for reads from anywhere along an axis.
Fetch = Callable[[Any, int], Any]


def _no_fetch(array: Any, axis: int) -> Any:
    return array


def matrices(q: QuantArray) -> dict[str, Any]:
    """The parts that have both sides, and so are cut. Every device holds the others whole."""
    return {name: part for name, part in parts(q).items() if name in ("codes", *GRIDS)}


def to_shards(
    q: QuantArray, side: int, cut: Cut, chosen: slice, start: int = 0, fetch: Fetch = _no_fetch
) -> QuantArray:
    """The parts of the chosen shards, end to end. `q` holds the side from `start` on."""
    padding = [(0, 0), (0, -cut.length % UNITS[side])]
    found = np.pad(cuts.shard_indices(cut)[chosen], padding, constant_values=-1).ravel()

    def tiles(tile: int | None) -> np.ndarray:
        # The first position of each of the shards' tiles tells which of the weight's it lies in.
        firsts = cuts.padded_indices(cut)[
            chosen, :: cuts.tile_side(cut, tile) or cut.length
        ].ravel()
        return np.maximum(firsts - start, 0) // (tile or cut.size)

    return _rearranged(q, side, np.where(found < 0, -1, found - start), tiles, fetch)


def from_shards(q: QuantArray, side: int, fetch: Fetch = _no_fetch) -> QuantArray:
    """Undoes the cut of one side, of which `q` holds every shard."""
    shards = q.spec.shards
    cut, unit = shards.cuts[side], UNITS[side]
    found = cuts.unshard_indices(cut, round_up(cut.length, unit))

    def tiles(tile: int | None) -> np.ndarray:
        shard, place = np.divmod(cuts.unshard_indices(cut)[:: tile or cut.size], cut.length)
        own = cuts.tile_side(cut, tile) or cut.length
        return shard * -(-cut.length // own) + place // own

    q = _rearranged(q, side, np.pad(found, (0, -cut.size % unit), constant_values=-1), tiles, fetch)
    return with_spec(q, shards=shards.with_whole(side, cut.size))


def narrowed(q: QuantArray, side: int) -> QuantArray:
    """For a weight that holds one shard of a side: makes that shard the whole side."""
    spec, cut = q.spec, q.spec.shards.cuts[side]

    def changed(pair: Any, value: Any) -> Any:
        return (value, pair[1]) if side == INPUTS else (pair[0], value)

    tile, outer = (
        changed(t, cuts.tile_side(cut, t[side])) for t in (spec.scheme.tile, spec.outer_tile)
    )
    return with_spec(
        q,
        scheme=dataclasses.replace(spec.scheme, tile=tile),
        outer_tile=outer,
        size=changed(spec.size, cut.length),
        shards=spec.shards.with_whole(side, cut.length),
    )


def take(array: Any, index: np.ndarray, axis: int, fetch: Fetch = _no_fetch) -> Any:
    """`array.take`, where -1 stands for any position. It is free if nothing moves."""
    if len(index) <= array.shape[axis] and ((index == np.arange(len(index))) | (index < 0)).all():
        start = np.s_[..., : len(index), *[slice(None)] * (-1 - axis)]
        return array if len(index) == array.shape[axis] else fetch(array, axis)[start]
    return fetch(array, axis).take(np.maximum(index, 0), axis, mode="clip")


def _rearranged(
    q: QuantArray,
    side: int,
    index: np.ndarray,
    tiles: Callable[[int | None], np.ndarray],
    fetch: Fetch = _no_fetch,
) -> QuantArray:
    """Takes codes at `index`, and each grid's entries at `tiles` of the side of its tile."""
    grids = {
        name: take(part, tiles(q.spec.tile(name)[side]), side, fetch)
        for name, part in matrices(q).items()
        if name in GRIDS
    }
    codes = (_take_inputs if side == INPUTS else _take_outputs)(q, index, fetch)
    return dataclasses.replace(q, codes=codes, **grids)


def _take_outputs(q: QuantArray, index: np.ndarray, fetch: Fetch) -> Any:
    """Each output has words of its own, one in each run of its panel."""
    bits, index = q.scheme.bits, index.reshape(-1, 1, PANEL)
    # [panels, bits, 16]: where each word of the result lies among the old ones.
    words = index // PANEL * bits * PANEL + np.arange(bits)[:, None] * PANEL + index % PANEL
    return take(q.codes, np.where(index < 0, -1, words).ravel(), -1, fetch)


def _take_inputs(q: QuantArray, index: np.ndarray, fetch: Fetch) -> Any:
    blocks = index.reshape(-1, BLOCK)
    first = blocks[:, :1] // BLOCK
    # Blocks of 32 inputs that stay whole and in order move as words. Any others need repacking.
    if ((blocks < 0) | (blocks == first * BLOCK + np.arange(BLOCK))).all():
        return take(q.codes, first.ravel(), -2, fetch)
    layout, bits = LAYOUTS[q.spec.layout], q.scheme.bits
    return layout.pack(take(layout.unpack(fetch(q.codes, -2), bits), index, -2), bits)
