"""One new token's attention, and its entry into the cache, in one launch where XLA takes six.

A block serves one head. The threads that hold a row of a tile follow their share of the slots
with a softmax of their own, and these are merged at the end.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.grid import block_index, launch, load, store, warpgroup_index
from pallas_kernels.threads import THREADS, Ref
from pallas_kernels.tiles import Card

_RUN = 8  # The features that a thread loads at once.
_WARPGROUPS = 4
_TILES = 4  # How many tiles of keys and of values a warpgroup has on their way together.
_LOWEST = float(jnp.finfo(jnp.float32).min)


class Softmax(NamedTuple):
    """Attentions over parts of the slots, one to a row.

    Attributes:
        top: [rows]; the largest score.
        total: [rows]; the sum of `exp(score - top)`.
        mixed: [rows, depth]; the values, summed with those weights.
    """

    top: Any
    total: Any
    mixed: Any


@jax.jit(static_argnames="card")
def attend(
    new: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    allowed: jax.Array,
    slot: jax.Array,
    card: Card,
    cap: jax.Array | None = None,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The attention [batch, heads, depth], and the keys and values with the token in `slot`.

    Args:
        new: [batch, heads + 2 kv heads, depth]; the token's scaled queries, keys and values.
        keys: [batch, kv heads, slots, depth], and so are `values`. The depth is 64 or 128, and
            there are at least 16 slots.
        allowed: [batch, slots]; what the token attends to. Nothing before or after that is read.
        slot: int32 [batch]. A token whose slot is past the end is not kept.
        cap: Turns a score `s` into `cap * tanh(s / cap)`.
        sinks: [heads]; for each, the score of one more slot, whose value is zero.
    """
    batch, kv_heads, slots, depth = keys.shape
    grid, rows = (batch, new.shape[1] - 2 * kv_heads), _WARPGROUPS * _rows(depth, _RUN)
    shares = Softmax(*(plgpu.SMEM(s, jnp.float32) for s in [(rows,), (rows,), (rows, depth)]))
    barriers = plgpu.Barrier(num_arrivals=_WARPGROUPS, num_barriers=2)
    out = jax.ShapeDtypeStruct((*grid, depth), new.dtype)
    # Heads that share their keys all write them, with the same bytes, which counts as a race.
    run = launch(attention, grid, _WARPGROUPS, out, [shares, barriers], card, grid[1] > kv_heads)
    cache = jax.new_ref(keys), jax.new_ref(values)
    given = {"cap": cap, "sinks": sinks}.items()
    scoring = {name: x.astype(jnp.float32).ravel() for name, x in given if x is not None}
    numbers = jnp.arange(slots, dtype=jnp.int32)
    ends = jnp.where(allowed, numbers, slots).min(1), jnp.where(allowed, numbers + 1, 0).max(1)
    mixed = run(new, allowed.astype(jnp.float32), jnp.stack([slot, *ends], 1), scoring, *cache)
    return mixed, jax.freeze(cache[0]), jax.freeze(cache[1])


def attention(
    new: Ref,
    allowed: Ref,
    own: Ref,
    scoring: Mapping[str, Ref],
    keys: Ref,
    values: Ref,
    out: Ref,
    shares: Any,
    barriers: Ref,
) -> None:
    """`own` is [batch, 3]: the token's slot, the first that it sees, and the one after the last."""
    (sequence, head), group = block_index(out.shape[:2]), warpgroup_index()
    heads, kv_heads, depth = out.shape[1], keys.shape[1], keys.shape[3]
    shared = lax.div(head, jnp.int32(heads // kv_heads))
    slot, begin, end = (own[sequence, at] for at in range(3))
    query, key, value = (
        load(new.at[sequence, row], _layout(depth, _RUN).reduce(0))
        for row in (head, heads + shared, heads + kv_heads + shared)
    )
    keys, values = keys.at[sequence, shared], values.at[sequence, shared]

    @pl.when((group == 0) & (slot < keys.shape[0]))
    def _() -> None:
        store(keys.at[slot], key)
        store(values.at[slot], value)

    plgpu.barrier_arrive(barriers.at[0])
    plgpu.barrier_wait(barriers.at[0])
    cap = scoring["cap"][0] if "cap" in scoring else None
    softmax = _share(query, keys, values, allowed.at[sequence], begin, end, cap)
    for share, field in zip(shares, softmax, strict=True):
        store(share.at[pl.ds(group * len(field), len(field))], field)
    plgpu.barrier_arrive(barriers.at[1])

    @pl.when(group == 0)
    def _() -> None:
        plgpu.barrier_wait(barriers.at[1])
        sink = scoring["sinks"][head] if "sinks" in scoring else None
        store(out.at[sequence, head], _result(shares, sink))


def _share(
    query: jax.Array, keys: Ref, values: Ref, allowed: Ref, begin: Any, end: Any, cap: Any
) -> Softmax:
    """Over this warpgroup's turns at the slots from `begin` to `end`."""
    (slots, depth), group = keys.shape, warpgroup_index()
    tile, rows = _layout(depth, _RUN), _rows(depth, _RUN)
    queries = _spread(query, 1, (rows, depth), tile)

    def read(first: jax.Array) -> Softmax:
        start = jnp.minimum(first, slots - rows)  # A tile at the end moves back to fit.
        span, column = pl.ds(start, rows), tile.reduce(1)
        numbers = start + plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=column)
        seen = (load(allowed.at[span], column) != 0) & (numbers >= first)
        scores = (load(keys.at[span], tile) * queries).sum(1)
        scores = scores if cap is None else cap * jnp.tanh(scores / cap)
        return Softmax(jnp.where(seen, scores, -jnp.inf), 1.0, load(values.at[span], tile))

    def advance(step: jax.Array, softmax: Softmax) -> Softmax:
        turns = ((step * _TILES + number) * _WARPGROUPS + group for number in range(_TILES))
        parts = [softmax, *(read(turn * rows) for turn in turns)]
        top = functools.reduce(jnp.maximum, (part.top for part in parts))
        _, totals, mixes = zip(*(_rescaled(part, top, tile) for part in parts), strict=True)
        return Softmax(top, sum(totals), sum(mixes))

    def full(shape: tuple[int, ...], value: float, layout: Any) -> jax.Array:
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    top, total = (full((rows,), value, tile.reduce(1)) for value in (_LOWEST, 0))
    stride = jnp.int32(_TILES * _WARPGROUPS * rows)
    steps = lax.div(begin, stride), lax.div(end + stride - 1, stride)
    return lax.fori_loop(*steps, advance, Softmax(top, total, full((rows, depth), 0, tile)))


def _result(shares: Softmax, sink: Any) -> jax.Array:
    tile = _layout(shares.mixed.shape[1], _RUN // 2)  # Mosaic adds no longer runs across warps.
    softmax = Softmax(*map(load, shares, (tile.reduce(1), tile.reduce(1), tile)))
    top = softmax.top.max() if sink is None else jnp.maximum(softmax.top.max(), sink)
    _, totals, mixed = _rescaled(softmax, top, tile)
    total = totals.sum() if sink is None else totals.sum() + jnp.exp(sink - top)
    # The top score weighs 1, so a total is below that only if nothing was seen.
    return mixed.sum(0) / jnp.maximum(total, 0.5)


def _rescaled(softmax: Softmax, top: jax.Array, tile: Any) -> Softmax:
    weights = jnp.exp(softmax.top - top)
    spread = _spread(weights, 0, softmax.mixed.shape, tile)
    mixed = jnp.where(spread > 0, spread * softmax.mixed, 0)  # A free slot may hold a NaN.
    return Softmax(top, weights * softmax.total, mixed)


def _rows(depth: int, run: int) -> int:
    return THREADS * run // depth


def _layout(depth: int, run: int) -> Any:
    """Gives each thread a run of features, and each warp whole rows."""
    rows = _rows(depth, run)
    if rows == 4:  # Mosaic refuses a tile that has a side of 1.
        return plgpu.Layout.TILED(plgpu.Tiling(((rows, depth), (run,))), (-3,), (-2,), -1)
    tiling = plgpu.Tiling(((rows, depth), (rows // 4, depth), (run,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def _spread(values: jax.Array, axis: int, shape: tuple[int, int], layout: Any) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, [axis]), layout)
