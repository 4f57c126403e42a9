"""Causal attention over a cache, shared by all the models."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.array.ops import cpu
from jquant.array.ops.definition import float32_matmul
from jquant.array.ops.gpu import fusions
from jquant.cpu import library
from jquant.models.network.cache import (
    LayerCache,
    Rounded,
    as_floats,
    ends_of,
    extend,
)
from jquant.models.network.layers import Settings, soft_capped

# Where no kernel serves, a longer cache is read this many slots at a time.
_SPAN = 512


class Mask(NamedTuple):
    """What the new tokens see.

    Attributes:
        allowed: [batch, tokens, slots]; whether a token attends to a slot.
        slots: [batch, tokens]; where each token goes in the cache. Padding goes past its end.
        real: [batch, tokens]; whether a token is not padding. None if there is no cache.
        wanted: As `real`, but only the tokens of which more is needed than keys and values.
    """

    allowed: jax.Array
    slots: jax.Array
    real: jax.Array | None = None
    wanted: jax.Array | None = None

    def only(self, wanted: jax.Array) -> "Mask":
        return self._replace(allowed=self.allowed & wanted[..., None], wanted=wanted)


class Scoring(NamedTuple):
    """What some models add to the softmax.

    Attributes:
        cap: A soft cap on the scores.
        sinks: [heads]; for each, the score of one more slot, whose value is zero.
    """

    cap: jax.Array | None = None
    sinks: jax.Array | None = None


PLAIN = Scoring()


class Softmax(NamedTuple):
    """Attention over some of the slots. Each field is [batch, heads, tokens, 1 or depth].

    Attributes:
        top: The largest score.
        total: The sum of `exp(score - top)`.
        mixed: The values, summed with those weights.
    """

    top: jax.Array
    total: jax.Array
    mixed: jax.Array


def positions_of(real: jax.Array, before: Any = 0) -> jax.Array:
    """Each token's position in its sequence, which has some `before` it. Padding takes none."""
    return jnp.maximum(before + jnp.cumsum(real, axis=1, dtype=jnp.int32) - 1, 0)


def allowed_slots(
    held: jax.Array, slots: jax.Array, positions: jax.Array, window: int | None
) -> jax.Array:
    """What tokens at these slots and positions [batch, tokens] see of the slots that are `held`."""
    allowed = held[:, None] & (jnp.arange(held.shape[1]) <= slots[..., None])
    if window is not None:
        allowed &= positions_of(held)[:, None] > positions[..., None] - window
    return allowed


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: Mask,
    cache: LayerCache | None,
    settings: Settings,
    scoring: Scoring = PLAIN,
) -> tuple[jax.Array, LayerCache | None]:
    """Takes [batch, tokens, heads, depth], the queries scaled, and gives [batch, tokens, width]."""
    args = queries, keys, values, mask, cache, scoring
    if cache is None or settings.implementation == "xla":
        return _attend(*args, fused=False)
    if settings.on_gpu and not isinstance(cache[0], Rounded) and fusions.attends(queries, cache[0]):
        return _attend_on_gpu(*args)
    return _attend(*args)


def _attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: Mask,
    cache: LayerCache | None,
    scoring: Scoring,
    fused: bool = True,
) -> tuple[jax.Array, LayerCache | None]:
    new = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    seen: LayerCache = new
    if cache is not None:
        write = functools.partial(extend, slots=mask.slots, fused=fused)
        seen = write(cache[0], new[0]), write(cache[1], new[1])
        cache = None if isinstance(cache[0], Rounded) and cache[0].codes is None else seen
    if cache is not None:
        mixed = (_filled_attention if fused else xla_attention)(
            queries, seen, mask.allowed, scoring
        )
    else:
        mixed = _result(_softmax(queries, seen, mask.allowed, scoring), scoring, queries.dtype)
    return mixed.reshape(*queries.shape[:2], -1), cache


_attend_on_gpu = fusions.fused(_attend, fusions.attend)


def xla_attention(
    queries: jax.Array, held: LayerCache, allowed: jax.Array, scoring: Scoring
) -> jax.Array:
    """The definition. A token that may see nothing, which is padding, gets zeros."""
    return _result(_cached_softmax(queries, held, allowed, scoring), scoring, queries.dtype)


@jax.custom_jvp
def _filled_attention(queries: jax.Array, *args: Any) -> jax.Array:
    """Reads only the slots that are filled. On a CPU, by the one-token kernel for each token."""
    has_kernel = queries.shape[-1] % 16 == 0 and not library.unsupported_reason()
    if not has_kernel or cpu.is_explicitly_sharded(queries, args):
        return span_attention(queries, *args)
    return lax.platform_dependent(queries, *args, cpu=_kernel, default=span_attention)


_filled_attention.defjvp(lambda primals, tangents: jax.jvp(xla_attention, primals, tangents))


def _kernel(queries: jax.Array, held: Any, allowed: jax.Array, scoring: Scoring) -> jax.Array:
    keys, values = held
    if not isinstance(keys, Rounded):
        return cpu.attend(queries, keys, values, allowed, **scoring._asdict())
    peaks = keys.peaks, values.peaks
    return cpu.attend(queries, keys.codes, values.codes, allowed, *peaks, **scoring._asdict())


def span_attention(
    queries: jax.Array, held: LayerCache, allowed: jax.Array, scoring: Scoring
) -> jax.Array:
    """The definition, a span at a time, from the first slot that any token sees to the last."""
    slots = allowed.shape[-1]
    if jax.export.is_symbolic_dim(slots) or slots <= _SPAN:
        return xla_attention(queries, held, allowed, scoring)

    def read(first: jax.Array) -> Softmax:
        start = jnp.minimum(first, slots - _SPAN)  # The last span moves back to fit.
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=_SPAN)
        span, seen = jax.tree.map(lambda part: cut(part, axis=2), (held, allowed))
        return _cached_softmax(queries, span, seen & (start + jnp.arange(_SPAN) >= first), scoring)

    def advance(span: jax.Array, softmax: Softmax) -> Softmax:
        return _joined(softmax, read(begin + span * _SPAN))

    used = allowed.any((0, 1))
    begin = used.argmax().astype(jnp.int32)
    spans = (ends_of(used) - begin + _SPAN - 1) // _SPAN
    softmax = lax.fori_loop(jnp.int32(1), spans, advance, read(begin))
    return _result(softmax, scoring, queries.dtype)


def _cached_softmax(
    queries: jax.Array, held: LayerCache, allowed: jax.Array, scoring: Scoring
) -> Softmax:
    """A slot that is free may hold an earlier sequence's NaN, which a weight of 0 would keep."""
    values = jnp.where(allowed.any(1)[:, None, :, None], as_floats(held[1]), 0)
    return _softmax(queries, (as_floats(held[0]), values), allowed, scoring)


def _softmax(queries: jax.Array, held: Any, allowed: jax.Array, scoring: Scoring) -> Softmax:
    keys, values = held
    scores = soft_capped(_product(queries.swapaxes(1, 2), keys.mT), scoring.cap)
    scores = jnp.where(allowed[:, None], scores, -jnp.inf)
    top = lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), jnp.finfo(jnp.float32).min))
    weights = jnp.exp(scores - top)
    mixed = _product(weights.astype(queries.dtype), values)
    return Softmax(top, weights.sum(-1, keepdims=True), mixed)


def _joined(a: Softmax, b: Softmax) -> Softmax:
    top = jnp.maximum(a.top, b.top)
    first, second = jnp.exp(a.top - top), jnp.exp(b.top - top)
    return Softmax(top, first * a.total + second * b.total, first * a.mixed + second * b.mixed)


def _result(softmax: Softmax, scoring: Scoring, dtype: Any) -> jax.Array:
    if scoring.sinks is not None:
        sinks = scoring.sinks.astype(jnp.float32)[:, None, None]
        softmax = _joined(softmax, Softmax(sinks, jnp.float32(1), jnp.float32(0)))
    # The top score weighs 1, so a total is below that only if nothing was seen.
    return (softmax.mixed / jnp.maximum(softmax.total, 0.5)).swapaxes(1, 2).astype(dtype)


def _product(ours: jax.Array, shared: jax.Array) -> jax.Array:
    """A product per head, where several of our heads share one head of keys or values."""
    rows = ours.reshape(*shared.shape[:2], -1, ours.shape[-1])
    return float32_matmul(rows, shared.astype(ours.dtype)).reshape(*ours.shape[:3], -1)
