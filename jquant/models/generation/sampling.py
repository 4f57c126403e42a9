"""Choosing the next token."""

import math
import numbers
import secrets
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Sampler(NamedTuple):
    """Every field is traced, so that no setting compiles anything. A temperature of 0 is greedy."""

    seed: np.uint32
    temperature: np.float32
    top_k: np.float32
    top_p: np.float32
    min_p: np.float32
    repetition_penalty: np.float32


class History(NamedTuple):
    """What the choice of a row's token depends on, besides its logits.

    Attributes:
        seeds, draws: [batch]; together they pick the random numbers.
        seen: [batch, vocabulary]; whether a token is in the prompt or in the answer so far.
    """

    seeds: Any
    draws: Any
    seen: Any

    def after(self, tokens: jax.Array) -> "History":
        seen = self.seen | (jnp.arange(self.seen.shape[1]) == tokens[:, None])
        return History(self.seeds, self.draws + 1, seen)


def make_sampler(
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    **unknown: Any,
) -> Sampler:
    for name in unknown:
        raise TypeError(
            f"Generation takes no option {name!r}. Those for sampling are "
            f"{', '.join(Sampler._fields)}. An answer's length is max_new_tokens, and that of a "
            "batch is max_batch."
        )
    _check("temperature", temperature, "from 0 up", lambda value: 0 <= value < math.inf)
    _check("top_p", top_p, "above 0 and at most 1", lambda value: 0 < value <= 1)
    _check("min_p", min_p, "from 0 to 1", lambda value: 0 <= value <= 1)
    _check("repetition_penalty", repetition_penalty, "above 0", lambda value: 0 < value < math.inf)
    kept = math.inf if top_k is None else checked_integer("top_k", top_k, least=1)
    seed = secrets.randbits(32) if seed is None else checked_integer("seed", seed) % 2**32
    if temperature is None and (top_k is not None or top_p is not None):
        raise ValueError("top_k and top_p have no effect on greedy decoding. Give a temperature.")
    if temperature is None and min_p:
        warnings.warn("min_p has no effect on greedy decoding. Give a temperature.", stacklevel=2)
    settings = temperature or 0, kept, top_p or 1, min_p or 0, repetition_penalty or 1
    return Sampler(np.uint32(seed), *map(_in_float32, settings))


def _check(name: str, value: Any, bounds: str, holds: Callable[[Any], bool]) -> None:
    if value is not None and not (_is_number(value) and holds(value)):
        raise ValueError(f"{name} must be a number {bounds}, not {value!r:.80}.")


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
    return np.float32(min(max(setting, 1e-20), 1e20) if setting else 0)


def next_token(logits: jax.Array, sampler: Sampler, history: History) -> jax.Array:
    """From logits [batch, vocabulary]. Any that is not finite gives the id past the vocabulary."""
    is_plain = (sampler.temperature == 0) & (sampler.repetition_penalty == 1)
    tokens = lax.cond(is_plain, lambda: _argmax(logits), lambda: _choose(logits, sampler, history))
    return jnp.where(jnp.isfinite(logits.sum(-1)), tokens, logits.shape[-1])


def _choose(logits: jax.Array, sampler: Sampler, history: History) -> jax.Array:
    penalty = sampler.repetition_penalty
    lowered = jnp.where(logits < 0, logits * penalty, logits / penalty)
    logits = jnp.where(history.seen, lowered, logits)
    is_greedy = sampler.temperature == 0
    return _argmax(lax.cond(is_greedy, lambda: logits, lambda: _race(logits, sampler, history)))


def _race(logits: jax.Array, sampler: Sampler, history: History) -> jax.Array:
    """Scores whose largest is a draw: by temperature, top-k, top-p and min-p, in that order."""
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

    def noise(seed: jax.Array, draw: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), draw)
        return jax.random.gumbel(key, scores.shape[1:], jnp.float32)

    race = scores + jax.vmap(noise)(history.seeds, history.draws)
    return jnp.where((odds > 0) & (odds >= sampler.min_p), race, -jnp.inf)


def _argmax(scores: jax.Array) -> jax.Array:
    """As a maximum and its first place, which XLA vectorizes on a CPU."""
    size, hits = scores.shape[-1], scores == scores.max(-1, keepdims=True)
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
