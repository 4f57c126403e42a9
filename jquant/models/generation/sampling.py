"""Choosing the next token."""

import math
import numbers
import secrets
from typing import Any, NamedTuple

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
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    **unknown: Any,
) -> Sampler | None:
    for name in unknown:
        raise TypeError(
            f"Generation takes no option {name!r}. Those for sampling are "
            f"{', '.join(Sampler._fields)}."
        )
    if temperature is not None and not (_is_number(temperature) and 0 <= temperature < math.inf):
        raise ValueError(f"temperature must be a number from 0 up, not {temperature!r:.80}.")
    if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
        raise ValueError(f"top_p must be a number above 0 and at most 1, not {top_p!r:.80}.")
    kept = math.inf if top_k is None else checked_integer("top_k", top_k, least=1)
    seed = secrets.randbits(32) if seed is None else checked_integer("seed", seed) % 2**32
    if temperature is None and (top_k is not None or top_p is not None):
        raise ValueError("top_k and top_p have no effect on greedy decoding. Give a temperature.")
    if not temperature:
        return None
    settings = temperature, kept, 1 if top_p is None else top_p
    return Sampler(np.uint32(seed), *map(_in_float32, settings))


def checked_integer(name: str, value: Any, least: float = -math.inf) -> int:
    if not (_is_number(value, numbers.Integral) and value >= least):
        bound = f" from {least} up" if least > -math.inf else ""
        raise ValueError(f"{name} must be an integer{bound}, not {value!r:.80}.")
    return int(value)


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    """An array with no axis is one, and a truth value is not."""
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0:
        value = value.item() if jnp.issubdtype(value.dtype, jnp.number) else None
    return isinstance(value, kind) and not isinstance(value, bool)


def _in_float32(setting: Any) -> np.float32:
    """XLA reads the smallest floats as zero. Past these bounds a setting changes no draw."""
    setting = setting.item() if hasattr(setting, "item") else setting
    return np.float32(min(max(setting, 1e-20), 1e20))


def next_token(logits: jax.Array, sampler: Sampler | None, step: jax.Array) -> jax.Array:
    """Temperature, then top-k, then top-p, on logits [batch, vocabulary].

    Logits that are not all finite give the id one past the vocabulary.
    """
    finite = jnp.isfinite(logits.sum(-1))
    return jnp.where(finite, _choose(logits, sampler, step), logits.shape[-1])


def _choose(logits: jax.Array, sampler: Sampler | None, step: jax.Array) -> jax.Array:
    if sampler is None:
        return _first(logits == logits.max(-1, keepdims=True))
    gaps = logits.max(-1, keepdims=True) - logits
    scores = -gaps / sampler.temperature
    odds = jnp.exp(scores)

    def top_k() -> jax.Array:
        # Ranked by the gaps, since at a high temperature the odds all round to 1.
        count = jnp.full((len(odds), 1), sampler.top_k)
        return jnp.where(_keep_largest(1 / (1 + gaps), jnp.ones_like(odds), count) > 0, odds, 0)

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
