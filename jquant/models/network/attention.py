"""Causal attention over a cache, shared by all the models."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.array.ops import cpu
from jquant.array.ops.definition import float32_matmul
from jquant.array.ops.gpu import fusions
from jquant.cpu import library
from jquant.models.network.cache import KeysOrValues, LayerCache, Rounded, as_floats, extend
from jquant.models.network.layers import Settings


class Mask(NamedTuple):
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


def mask_of(real: jax.Array, start: jax.Array, tokens: int, window: int | None) -> Mask:
    slots, own = jnp.arange(real.shape[1]), start + jnp.arange(tokens)[:, None]
    allowed = real[:, None] & (slots <= own)
    if window is not None:
        positions = positions_of(real)
        new = lax.dynamic_slice_in_dim(positions, start, tokens, axis=1)
        allowed &= positions[:, None] > new[..., None] - window
    return Mask(allowed, start)


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: Mask,
    cache: LayerCache | None,
    settings: Settings,
) -> tuple[jax.Array, LayerCache | None]:
    """Takes [batch, tokens, heads, depth], the queries scaled, and gives [batch, tokens, width]."""
    if cache is None or settings.implementation == "xla":
        return _attend(queries, keys, values, mask, cache)
    if settings.on_gpu and not isinstance(cache[0], Rounded) and fusions.attends(queries, cache[0]):
        return _attend_on_gpu(queries, keys, values, mask, cache)
    cpu_kernel = queries.shape[-1] % 16 == 0 and not library.unsupported_reason()
    return _attend(queries, keys, values, mask, cache, cpu_kernel)


def _attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: Mask,
    cache: LayerCache | None,
    cpu_kernel: bool = False,
) -> tuple[jax.Array, LayerCache | None]:
    new = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    seen: LayerCache = new
    if cache is not None:
        seen = extend(cache[0], new[0], mask.start), extend(cache[1], new[1], mask.start)
        cache = None if isinstance(cache[0], Rounded) and cache[0].codes is None else seen
    fused = cpu_kernel and cache is not None and not cpu.is_explicitly_sharded(queries, seen)
    mixed = (_fused_attention if fused else xla_attention)(queries, *seen, mask.allowed)
    return mixed.reshape(*queries.shape[:2], -1), cache


_attend_on_gpu = fusions.fused(_attend, fusions.attend)


def xla_attention(
    queries: jax.Array, keys: KeysOrValues, values: KeysOrValues, allowed: jax.Array
) -> jax.Array:
    """The definition. A token that may see nothing, which is padding, gets zeros."""
    scores = _product(queries.swapaxes(1, 2), as_floats(keys).mT)
    scores = jnp.where(allowed[:, None], scores, -jnp.inf)
    top = jnp.maximum(scores.max(-1, keepdims=True), jnp.finfo(jnp.float32).min)
    weights = jnp.exp(scores - lax.stop_gradient(top))
    mixed = _product(weights.astype(queries.dtype), as_floats(values))
    # The top score weighs 1, so a total is below that only if nothing was seen.
    mixed /= jnp.maximum(weights.sum(-1, keepdims=True), 0.5)
    return mixed.swapaxes(1, 2).astype(queries.dtype)


@jax.custom_jvp
def _fused_attention(*args: Any) -> jax.Array:
    """On a CPU, the one-token kernel for each token. It reads only the slots that are filled."""
    return lax.platform_dependent(*args, cpu=_kernel, default=xla_attention)


def _kernel(queries: jax.Array, keys: Any, values: Any, allowed: jax.Array) -> jax.Array:
    if isinstance(keys, Rounded):
        return cpu.attend(queries, keys.codes, values.codes, allowed, keys.peaks, values.peaks)
    return cpu.attend(queries, keys, values, allowed)


_fused_attention.defjvp(lambda primals, tangents: jax.jvp(xla_attention, primals, tangents))


def _product(ours: jax.Array, shared: jax.Array) -> jax.Array:
    """A product per head, where several of our heads share one head of keys or values."""
    rows = ours.reshape(*shared.shape[:2], -1, ours.shape[-1])
    return float32_matmul(rows, shared.astype(ours.dtype)).reshape(*ours.shape[:3], -1)
