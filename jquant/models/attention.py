"""Causal attention over a cache, shared by all the models."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.cpu import ffi, library
from jquant.models.cache import LayerCache, write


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
    fused = cache is not None and tokens == 1 and depth % 16 == 0 and not library.obstacle()
    mixed = (_one_token if fused else xla_attention)(queries, keys, values, view.allowed)
    return mixed.reshape(batch, tokens, heads * depth), cache


def xla_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, allowed: jax.Array
) -> jax.Array:
    """The definition. A token that may see nothing, which is padding, gets zeros."""
    batch, tokens, heads, depth = queries.shape
    kv_heads, slots = keys.shape[1:3]
    rows = queries.swapaxes(1, 2).reshape(batch, kv_heads, heads // kv_heads * tokens, depth)
    scores = _product("bhqd,bhkd->bhqk", rows, keys).reshape(batch, heads, tokens, slots)
    scores = jnp.where(allowed[:, None], scores, -jnp.inf)
    top = jnp.maximum(scores.max(-1, keepdims=True), jnp.finfo(jnp.float32).min)
    weights = jnp.exp(scores - lax.stop_gradient(top))
    flat = weights.reshape(*rows.shape[:3], slots).astype(queries.dtype)
    mixed = _product("bhqk,bhkd->bhqd", flat, values).reshape(batch, heads, tokens, depth)
    mixed /= jnp.maximum(weights.sum(-1, keepdims=True), 0.5)
    return mixed.swapaxes(1, 2).astype(queries.dtype)


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    b = b.astype(a.dtype)
    return jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=jnp.float32)


@jax.custom_jvp
def _one_token(
    queries: jax.Array, keys: jax.Array, values: jax.Array, allowed: jax.Array
) -> jax.Array:
    """On a CPU, a kernel that reads only the filled part of the cache."""

    def cpu(q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array) -> jax.Array:
        return ffi.attend(q[:, 0], k, v, allowed[:, 0])[:, None]

    return lax.platform_dependent(queries, keys, values, allowed, cpu=cpu, default=xla_attention)


_one_token.defjvp(lambda primals, tangents: jax.jvp(xla_attention, primals, tangents))
