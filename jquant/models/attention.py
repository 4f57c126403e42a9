"""Causal attention over a cache, shared by all the models."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.cpu import ffi, library
from jquant.models.cache import LayerCache, write

# The slots of a cache that XLA attends to at a time.
_BLOCK = 128


class View(NamedTuple):
    """What the new tokens see.

    Attributes:
        allowed: [batch, tokens, slots]; whether a token attends to a slot.
        start: The slot of the first new token.
    """

    allowed: jax.Array
    start: jax.Array


def positions_of(real: jax.Array) -> jax.Array:
    """Each slot's position in its sequence. Padding takes none, wherever it is."""
    return jnp.maximum(jnp.cumsum(real, axis=1, dtype=jnp.int32) - 1, 0)


def view_of(real: jax.Array, start: jax.Array, tokens: int, window: int | None) -> View:
    slots, own = jnp.arange(real.shape[1]), start + jnp.arange(tokens)[:, None]
    allowed = real[:, None] & (slots <= own)
    if window is not None:
        positions = positions_of(real)
        new = lax.dynamic_slice_in_dim(positions, start, tokens, axis=1)
        allowed &= positions[:, None] > new[..., None] - window
    return View(allowed, start)


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, view: View, cache: LayerCache | None
) -> tuple[jax.Array, LayerCache | None]:
    """Takes [batch, tokens, heads, depth], the queries scaled, and gives [batch, tokens, width]."""
    keys, values = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    if cache is not None:
        cache = write(cache[0], keys, view.start, 2), write(cache[1], values, view.start, 2)
        keys, values = cache
    batch, tokens, heads, depth = queries.shape
    mixed = (xla_attention if cache is None else _over_cache)(queries, keys, values, view.allowed)
    return mixed.reshape(batch, tokens, heads * depth), cache


class _Partial(NamedTuple):
    """A softmax over some of the slots, before its division; each [batch, heads, tokens, ...]."""

    mixed: jax.Array
    top: jax.Array
    total: jax.Array


def xla_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, allowed: jax.Array
) -> jax.Array:
    """The definition. A token that may see nothing, which is padding, gets zeros."""
    queries = queries.swapaxes(1, 2)
    return _finish(_add_slots(_nothing(queries), queries, keys, values, allowed), queries)


@jax.custom_jvp
def _over_cache(
    queries: jax.Array, keys: jax.Array, values: jax.Array, allowed: jax.Array
) -> jax.Array:
    """On a CPU, reads only the filled part of the cache; for one token, in a fused kernel."""

    def kernel(q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array) -> jax.Array:
        return ffi.attend(q[:, 0], k, v, allowed[:, 0])[:, None]

    _, tokens, _, depth = queries.shape
    cpu = kernel if tokens == 1 and depth % 16 == 0 and not library.obstacle() else _by_blocks
    return lax.platform_dependent(queries, keys, values, allowed, cpu=cpu, default=xla_attention)


_over_cache.defjvp(lambda primals, tangents: jax.jvp(xla_attention, primals, tangents))


def _by_blocks(
    queries: jax.Array, keys: jax.Array, values: jax.Array, allowed: jax.Array
) -> jax.Array:
    slots, queries = keys.shape[2], queries.swapaxes(1, 2)
    size = min(_BLOCK, slots)

    def add_block(index: jax.Array, partial: _Partial) -> _Partial:
        # A last, partial block moves back to fit, and must not count a slot twice.
        start = jnp.minimum(index * size, slots - size)
        k, v, seen = (lax.dynamic_slice_in_dim(a, start, size, 2) for a in (keys, values, allowed))
        return _add_slots(partial, queries, k, v, seen & (start + jnp.arange(size) >= index * size))

    last = jnp.where(allowed, jnp.arange(slots), 0).max()
    return _finish(lax.fori_loop(0, last // size + 1, add_block, _nothing(queries)), queries)


def _nothing(queries: jax.Array) -> _Partial:
    total = jnp.zeros((*queries.shape[:3], 1), jnp.float32)
    return _Partial(
        jnp.zeros(queries.shape, jnp.float32), total + jnp.finfo(jnp.float32).min, total
    )


def _add_slots(
    partial: _Partial, queries: jax.Array, keys: jax.Array, values: jax.Array, allowed: jax.Array
) -> _Partial:
    scores = jnp.where(allowed[:, None], _product("bhqd,bhkd->bhqk", queries, keys), -jnp.inf)
    top = lax.stop_gradient(jnp.maximum(partial.top, scores.max(-1, keepdims=True)))
    weights, decay = jnp.exp(scores - top), jnp.exp(partial.top - top)
    mixed = _product("bhqk,bhkd->bhqd", weights.astype(queries.dtype), values)
    total = weights.sum(-1, keepdims=True)
    return _Partial(partial.mixed * decay + mixed, top, partial.total * decay + total)


def _finish(partial: _Partial, queries: jax.Array) -> jax.Array:
    # The top score weighs 1, so a total is below that only if nothing was seen.
    mixed = partial.mixed / jnp.maximum(partial.total, 0.5)
    return mixed.swapaxes(1, 2).astype(queries.dtype)


def _product(subscripts: str, ours: jax.Array, shared: jax.Array) -> jax.Array:
    """A product per head, where several of our heads share one head of keys or values."""
    rows = ours.reshape(*shared.shape[:2], -1, ours.shape[-1])
    options: dict[str, Any] = dict(precision="highest", preferred_element_type=jnp.float32)
    product = jnp.einsum(subscripts, rows, shared.astype(ours.dtype), **options)
    return product.reshape(*ours.shape[:3], -1)
