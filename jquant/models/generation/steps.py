"""Generation's two programs, which read a chunk of prompts and decode a run of tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.models.generation.sampling import History, Sampler, next_token
from jquant.models.network.cache import Cache
from jquant.models.network.decoder import Decoder

# The most tokens that one call decodes. A longer run would be slower to stop at Ctrl-C.
LONGEST_RUN = 16
# Stands for the token of a row that is idle.
NONE = -1


class Chunk(NamedTuple):
    """A part of each row's prompt.

    Attributes:
        ids: [batch, tokens], with `NONE` for padding.
        kept: [batch]; how many tokens of the cache come before these. Any others are dropped.
        lengths: [batch]; of the whole prompts.
    """

    ids: Any
    kept: Any
    lengths: Any


class Run(NamedTuple):
    """What to decode.

    Attributes:
        tokens: [batch]; each row's last, which is not in the cache yet.
        counts: [batch]; the most that each row may add.
        stops: [vocabulary + 1]; whether a token ends its row.
        steps: The run ends after this many steps,
        least: or once fewer rows than this go on.
    """

    tokens: Any
    counts: Any
    stops: Any
    steps: Any
    least: Any


def prefill(
    decoder: Decoder, params: Any, cache: Cache, chunk: Chunk, sampler: Sampler, history: History
) -> tuple[jax.Array, Cache]:
    """The token that follows each row's part."""
    arguments = chunk.ids, chunk.ids != NONE, cache.truncate(chunk.kept), "last", chunk.lengths
    output: Any = decoder.apply({"params": params}, *arguments)
    return next_token(output[0][:, 0], sampler, history), output[1]


def decode(
    decoder: Decoder, params: Any, cache: Cache, run: Run, sampler: Sampler, history: History
) -> tuple[jax.Array, Cache]:
    """The new ids [batch, `LONGEST_RUN`], with `NONE` after each row's last."""

    def goes_on(state: tuple) -> jax.Array:
        done, _, counts, *_ = state
        return (done < run.steps) & ((counts > 0).sum() >= run.least)

    def step(state: tuple) -> tuple:
        done, tokens, counts, history, ids, cache = state
        live = counts > 0
        output: Any = decoder.apply({"params": params}, tokens[:, None], live[:, None], cache)
        tokens = jnp.where(live, next_token(output[0][:, 0], sampler, history), NONE)
        counts = jnp.where(live & ~run.stops[tokens], counts - 1, 0)
        ids = ids.at[:, done].set(tokens)
        return done + 1, tokens, counts, history.after(tokens), ids, output[1]

    ids = jnp.full((len(run.tokens), LONGEST_RUN), NONE, jnp.int32)
    state = jnp.int32(0), run.tokens, run.counts, history, ids, cache
    return lax.while_loop(goes_on, step, state)[-2:]


def put(cache: Cache, row: jax.Array, other: Cache) -> Cache:
    return cache.put(row, other)
