"""Choosing the next token."""

import math
import numbers
import secrets
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Sampler(NamedTuple):
    """Every field is traced, so that a new setting compiles nothing. Greedy decoding has none."""

    seed: np.uint32
    temperature: np.float32
    top_k: np.float32
    top_p: np.float32


def make_sampler(
    temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
) -> Sampler | None:
    if temperature is not None and not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be zero or more, not {temperature}.")
    if top_k is not None and not (isinstance(top_k, numbers.Integral) and top_k >= 1):
        raise ValueError(f"top_k must be an integer from 1 up, not {top_k}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}.")
    if not isinstance(seed, numbers.Integral | None):
        raise ValueError(f"seed must be an integer, not {seed!r}.")
    if temperature is None and (top_k, top_p) != (None, None):
        raise ValueError("top_k and top_p have no effect on greedy decoding. Give a temperature.")
    if not temperature:
        return None
    seed = secrets.randbits(32) if seed is None else int(seed) % 2**32
    settings = max(temperature, 1e-20), top_k or math.inf, top_p or 1
    return Sampler(np.uint32(seed), *map(np.float32, settings))


def next_token(logits: jax.Array, sampler: Sampler | None, step: jax.Array) -> jax.Array:
    """Temperature, then top-k, then top-p, on logits [batch, vocabulary].

    Logits that are not all finite give the id one past the vocabulary.
    """
    finite = jnp.isfinite(logits.sum(-1))
    return jnp.where(finite, _choose(logits, sampler, step), logits.shape[-1])


def _choose(logits: jax.Array, sampler: Sampler | None, step: jax.Array) -> jax.Array:
    if sampler is None:
        return _first(logits == logits.max(-1, keepdims=True))
    scores = (logits - logits.max(-1, keepdims=True)) / sampler.temperature
    odds = jnp.exp(scores)

    def top_k() -> jax.Array:
        return _keep_largest(odds, jnp.ones_like(odds), jnp.full((len(odds), 1), sampler.top_k))

    odds = lax.cond(sampler.top_k < odds.shape[-1], top_k, lambda: odds)
    mass = sampler.top_p * odds.sum(-1, keepdims=True)
    odds = lax.cond(sampler.top_p < 1, lambda: _keep_largest(odds, odds, mass), lambda: odds)
    key = jax.random.fold_in(jax.random.key(sampler.seed), step)
    race = jnp.where(odds > 0, scores + jax.random.gumbel(key, scores.shape, jnp.float32), -jnp.inf)
    return _first(race == race.max(-1, keepdims=True))


def _first(hits: jax.Array) -> jax.Array:
    """The first true index. With a maximum, this is an argmax that XLA vectorizes on a CPU."""
    size = hits.shape[-1]
    return jnp.where(hits, jnp.arange(size, dtype=jnp.int32), size).min(-1)


def _keep_largest(odds: jax.Array, weights: jax.Array, enough: jax.Array) -> jax.Array:
    """Zeroes all but the fewest largest odds whose weights add up to `enough`.

    The cut is found one bit at a time, since a sort would take as long as the model's step.
    """
    ranks = lax.bitcast_convert_type(odds, jnp.int32)

    def try_bit(index: jax.Array, cut: jax.Array) -> jax.Array:
        higher = cut | (1 << 29 - index).astype(jnp.int32)
        kept = jnp.where(ranks >= higher, weights, 0).sum(-1, keepdims=True)
        return jnp.where(kept >= enough, higher, cut)

    cut = lax.fori_loop(0, 30, try_bit, jnp.zeros(enough.shape, jnp.int32))
    return jnp.where(ranks >= cut, odds, 0)
