"""The generation loop: two compiled programs, whatever the prompts' lengths."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.models.generation.sampling import Sampler, next_token
from jquant.models.network.cache import Cache
from jquant.models.network.decoder import Decoder

# Prompts are read this many tokens at a time, and caches grow in steps of this many slots.
_CHUNK = {"cpu": 64}
_DEFAULT_CHUNK = 256
_SLOT_STEP = 512
# The most tokens that one call decodes. A longer run would be slower to stop at Ctrl-C.
LONGEST_RUN = 16
STREAM_RUN = 2


def generate(
    decoder: Decoder,
    params: Any,
    prompts: Sequence[np.ndarray],
    *,
    count: int,
    stop_ids: Sequence[int],
    sampler: Sampler | None,
    run: int = LONGEST_RUN,
) -> Iterator[np.ndarray]:
    """Yields up to `count` new ids, as arrays [batch, up to `run`].

    A sequence that has stopped repeats its stop id until all have.
    """
    if count == 0:
        return
    tokens, cache = _read_prompts(decoder, params, prompts, count, sampler)
    failed = decoder.model.vocabulary
    stops = np.zeros(failed + 1, bool)
    stops[[*stop_ids, failed]] = True
    on_device = jnp.asarray(stops)
    yield (new := _checked(np.asarray(tokens)[:, None], decoder))
    while (count := count - new.shape[1]) > 0 and not stops[new[:, -1]].all():
        steps = np.int32(min(run, count))
        done, tokens, cache, ids = _decode(
            decoder, params, tokens, cache, sampler, on_device, steps
        )
        yield (new := _checked(np.asarray(ids)[:, : int(done)], decoder))


def _checked(ids: np.ndarray, decoder: Decoder) -> np.ndarray:
    if (ids == decoder.model.vocabulary).any():
        raise ValueError(
            "The model's logits are NaN or infinite. Either a weight is, or a 16-bit type "
            "overflows: try dtype float32 with precision 'exact'."
        )
    return ids


def _read_prompts(
    decoder: Decoder,
    params: Any,
    prompts: Sequence[np.ndarray],
    count: int,
    sampler: Sampler | None,
) -> tuple[jax.Array, Cache]:
    """Pads on the left, so that every prompt ends in the same slot."""
    chunk = _CHUNK.get(jax.default_backend(), _DEFAULT_CHUNK)
    length = _round_up(max(map(len, prompts)), chunk)
    rope = decoder.model.rope
    if rope is not None and rope.threshold is not None and length > rope.threshold:
        chunk = length  # The rotation depends on the length of the whole prompt.
    ids = np.stack([np.pad(prompt, (length - len(prompt), 0)) for prompt in prompts])
    real = np.arange(length) >= length - np.array([[len(prompt)] for prompt in prompts])
    cache = decoder.empty_cache(params, len(prompts), _round_up(length + count, _SLOT_STEP))
    for start in range(0, length, chunk):
        part = np.s_[:, start : start + chunk]
        tokens, cache = _prefill(decoder, params, ids[part], real[part], cache, sampler)
    return tokens, cache


def _advance(
    decoder: Decoder,
    params: Any,
    ids: jax.Array,
    real: jax.Array,
    cache: Cache,
    sampler: Sampler | None,
) -> tuple[jax.Array, Cache]:
    output: Any = decoder.apply({"params": params}, ids, real, cache, last_only=True)
    logits, cache = output
    return next_token(logits[:, 0], sampler, cache.filled), cache


_prefill = jax.jit(_advance, static_argnames="decoder", donate_argnames="cache")


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="cache")
def _decode(
    decoder: Decoder,
    params: Any,
    tokens: jax.Array,
    cache: Cache,
    sampler: Sampler | None,
    stops: jax.Array,
    steps: jax.Array,
) -> tuple[jax.Array, jax.Array, Cache, jax.Array]:
    """Returns how many steps it took, the last tokens, the cache, and the ids of every step."""

    def unfinished(state: tuple) -> jax.Array:
        done, tokens, _, _ = state
        return (done < steps) & ~stops[tokens].all()

    def step(state: tuple) -> tuple:
        done, tokens, cache, ids = state
        real = jnp.ones((len(tokens), 1), bool)
        chosen, cache = _advance(decoder, params, tokens[:, None], real, cache, sampler)
        tokens = jnp.where(stops[tokens], tokens, chosen)
        return done + 1, tokens, cache, ids.at[:, done].set(tokens)

    ids = jnp.zeros((len(tokens), LONGEST_RUN), jnp.int32)
    return lax.while_loop(unfinished, step, (jnp.int32(0), tokens, cache, ids))


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
