"""Weights for every path through the kernels, and their comparison with float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from jquant.array import from_plain, parts, to_plain
from jquant.array.ops.gpu import kernel
from jquant.array.ops.grouped import grouped_matmul
from jquant.array.ops.matmul import matmul_each
from jquant.formats.scheme import grid_shape
from pallas_kernels.tiles import Strips
from tests import reference

DTYPES = jnp.bfloat16, jnp.float16

# By name, as (scheme, arguments of `random_weight`): each format, then each kind of grid.
FORMATS = {name: (name, {}) for name in jquant.FORMATS}
GRIDS = {
    **{name: (name, {}) for name in ("int8-g512-asym", "int4-channel", "fp8-b128x48")},
    **{
        "+".join([scheme, *options]): (scheme, options)
        for scheme, options in reference.VARIANTS
        if "order" not in options  # It is applied to x before any back end is called.
    },
}
WEIGHTS = FORMATS | GRIDS


def shaped(name, inputs, outputs, dtype):
    """The named weight at this size, with no data."""
    scheme, options = WEIGHTS[name]
    q = reference.random_weight(scheme, 32, 16, **options)[0].astype(dtype)
    codes = jax.ShapeDtypeStruct((inputs // 32, outputs * q.scheme.bits), q.codes.dtype)
    grids = {
        name: jax.ShapeDtypeStruct(grid_shape(q.spec.tile(name), inputs, outputs), part.dtype)
        for name, part in parts(q).items()
        if name != "codes"
    }
    spec = q.spec._replace(size=(inputs, outputs))
    return dataclasses.replace(q, spec=spec, codes=codes, **grids)


def with_every_code(name, inputs, outputs):
    """The named weight, holding each finite code at least once, and its value."""
    scheme, options = WEIGHTS[name]
    tensor = to_plain(reference.random_weight(scheme, inputs, outputs, **options)[0])
    finite = np.flatnonzero(np.isfinite(reference.TABLES[tensor.scheme.format]))
    assert inputs * outputs >= len(finite)
    codes = np.random.default_rng(0).permutation(np.resize(finite, inputs * outputs))
    stream = reference.write_codes(codes.reshape(outputs, inputs), tensor.scheme.bits)
    tensor = dataclasses.replace(tensor, parts={**tensor.parts, "codes": stream})
    return from_plain(tensor), reference.decode(tensor)


def worst_weight(name, dtype, sizes, card, rows=None, steps=3):
    """Reads weights back by multiplying with rows of the identity, by default all of them.

    The loop over the inputs takes `steps`, the last of them ragged. Above 1 is more than rounding.
    """
    stride = 128 * (sizes.warps if isinstance(sizes, Strips) else sizes.splits)
    inputs, outputs = max(stride * (steps - 1) + 24, 560 * ("g512" in name)), 72
    q, want = with_every_code(name, inputs, outputs)
    # Evenly spread from the ragged end, and an odd distance apart, to reach every place in a block.
    chosen = (inputs - 1 - (inputs // (rows or inputs) | 1) * np.arange(rows or inputs)) % inputs
    got = _any_rows(np.eye(inputs, dtype=dtype)[chosen], q, sizes, card)
    return float(np.max(np.abs(got - want[chosen]) / _rounding(q, want, jnp.finfo(dtype))[chosen]))


def _any_rows(x, q, sizes, card):
    """Strips take few rows, so they get a stack of them, which all name the same member."""
    if not isinstance(sizes, Strips):
        return np.float64(kernel.product(jnp.asarray(x), q, sizes, card))
    stack = np.pad(x, ((0, -len(x) % sizes.rows), (0, 0))).reshape(-1, sizes.rows, x.shape[1])
    members = jnp.zeros(len(stack), jnp.int32)
    [y] = kernel.products(jnp.asarray(stack), [q], sizes, card, members)
    return np.float64(y).reshape(-1, y.shape[-1])[: len(x)]


def _rounding(q, want, info):
    """Three roundings of half a unit, for the table, the scale and their product."""
    terms = np.abs(want)
    if q.offset is not None:
        tensor = to_plain(q)
        rest = {**tensor.parts, "offset": np.zeros_like(tensor.parts["offset"])}
        scaled = reference.decode(dataclasses.replace(tensor, parts=rest))
        terms = np.abs(scaled) + np.abs(want - scaled)
    # Values are scaled to the largest weight, so that is what the smallest ones underflow against.
    floor = float(info.smallest_subnormal) * max(1, np.abs(want).max())
    return 1.5 * float(info.eps) * terms + floor


def _worst(got, want, dtype=jnp.bfloat16):
    """A sum's error, as a share of two roundings of its type."""
    return reference.relative_error(got, want) / float(jnp.finfo(dtype).eps)


def joined_weights(card):
    """Two that share a launch, with edges inside a tile, and between them one that cannot."""
    schemes = {40: "int4", 16: "nf4", 7: "int4"}
    weights, values = zip(
        *(reference.random_weight(s, 200, n) for n, s in schemes.items()), strict=True
    )
    weights, errors = [q.astype(jnp.bfloat16) for q in weights], []
    for rows in 3, 20:
        x = jnp.asarray(reference.normal(rows, 200), jnp.bfloat16)
        ys = matmul_each(x, weights, implementation="pallas", precision="exact")
        errors += [_worst(y, np.float64(x) @ w) for y, w in zip(ys, values, strict=True)]
    return np.max(errors)


def indexed_experts(card):
    """One index for all rows, one for each, and more rows than experts; one is out of range."""
    q, w = reference.random_weight("int4", 3, 160, 24, order=True)
    errors = []
    for rows, index in (18, 2), (3, [2, 7, -2]), (5, [1, 0, 3, 2, 1]):
        x = jnp.asarray(reference.normal(rows, 160), jnp.bfloat16)
        y = jquant.matmul(x, q.astype(x.dtype), implementation="pallas", index=np.array(index))
        index = np.broadcast_to(index, rows)
        valid = index < 3
        want = np.einsum("rk,rkn->rn", np.float64(x)[valid], w[index[valid]])
        errors += [_worst(y[valid], want), 0 if np.isnan(y[~valid]).all() else np.inf]
    return np.max(errors)


def grouped_experts(card):
    """A group of two tiles, an empty one, spare tiles, and rows past the last group."""
    q, w = reference.random_weight("int4", 4, 160, 24)
    x = jnp.asarray(reference.normal(60, 160), jnp.bfloat16)
    sizes, members = np.array([35, 0, 20]), np.array([3, 0, 1])
    y = grouped_matmul(x, q.astype(x.dtype), sizes, members, implementation="pallas")
    want = np.einsum("rk,rkn->rn", np.float64(x)[:55], w[members.repeat(sizes)])
    return np.inf if y[55:].any() else _worst(y[:55], want)


def fast_float32(card):
    q, w = reference.random_weight("nf4", 96, 24)
    x = jnp.asarray(reference.normal(2, 96), jnp.float32)
    y = jquant.matmul(x, q, implementation="pallas", precision="fast")
    return _worst(y, np.float64(x) @ w) if y.dtype == jnp.float32 else np.inf


def attention(card, heads=4, kv_heads=2, depth=128, slots=301, slot=299, cap=None, sink=None):
    """With holes in the mask, and a NaN in one. The second sequence has another slot, and sees
    only that. The third is padding: it is not kept, and gets zeros.
    """
    from pallas_kernels.attention import attend

    rng, own = np.random.default_rng(0), np.int32([slot, 1, slots])
    new = jnp.asarray(rng.normal(size=(3, heads + 2 * kv_heads, depth)) / 2, jnp.bfloat16)
    cache = [jnp.asarray(rng.normal(size=(3, kv_heads, slots, depth)), jnp.bfloat16) for _ in "kv"]
    allowed = np.arange(slots) == own[:, None]
    allowed[0, 1:slot] = rng.random(slot - 1) < 0.8
    cache[1] = cache[1].at[:, :, 0].set(np.nan)
    keys, values = map(np.float64, cache)
    sinks = None if sink is None else np.float32([-200, *[sink] * (heads - 1)])
    queries, *fresh = np.split(np.float64(new), [heads, -kv_heads], 1)
    keys[[0, 1], :, own[:2]], values[[0, 1], :, own[:2]] = (each[:2] for each in fresh)
    mixed, *written = attend(new, *cache, allowed, own, card, cap, sinks)
    exact = [*zip(written, (keys, values), strict=True), (mixed[2], 0 * queries[2])]
    exact.append(
        (mixed[1], fresh[1][1].repeat(heads // kv_heads, 0))
        if sink is None
        else (mixed[1, 0], fresh[1][1, 0])
    )
    if not all(np.array_equal(np.float64(got), want, equal_nan=True) for got, want in exact):
        return np.inf
    values = np.nan_to_num(values)
    keys, values = (each[0].repeat(heads // kv_heads, 0) for each in (keys, values))
    scores = np.einsum("hd,hsd->hs", queries[0], keys)
    weights = np.exp(scores if cap is None else cap * np.tanh(scores / cap)) * allowed[0]
    totals = weights.sum(1) + (0 if sink is None else np.exp(np.float64(sinks)))
    return _worst(mixed[0], np.einsum("hs,hsd->hd", weights / totals[:, None], values))


def capped_attention_with_sinks(card):
    return attention(card, heads=2, kv_heads=1, depth=64, slots=24, slot=20, cap=2.0, sink=3.0)


# Each takes a card, and gives its worst error as `worst_weight` does.
WHOLE = {
    check.__name__.replace("_", " "): check
    for check in (
        *(joined_weights, indexed_experts, grouped_experts, fast_float32),
        *(attention, capped_attention_with_sinks),
    )
}
