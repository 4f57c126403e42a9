"""`lm.apply`: one step of a model, with its arguments checked as far as they are known."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.models.generation.requests import as_array, check_length, checked_ids
from jquant.models.network.cache import Cache
from jquant.models.network.decoder import OUTPUTS, Decoder
from jquant.models.network.programs import program
from jquant.params import hosts
from jquant.utils.errors import check_choice
from jquant.utils.forks import check_not_forked


def apply(
    decoder: Decoder, params: Any, ids: Any, cache: Cache | None, mask: Any, output: str
) -> tuple[jax.Array, Cache | None]:
    check_not_forked()
    check_choice("output", output, OUTPUTS)
    _check_types(ids, mask, cache)
    real = jnp.ones(np.shape(ids), bool) if mask is None else jnp.asarray(mask, bool)
    if not _is_traced(ids, mask) and real.shape == np.shape(ids):
        ids = checked_ids(
            np.where(True if mask is None else mask, ids, 0), decoder.model.vocabulary
        )
    ids = jnp.asarray(ids)
    if ids.ndim != 2 or ids.size == 0 or real.shape != ids.shape:
        raise ValueError(
            f"ids must be [batch, length] and not empty, and a mask must match; got "
            f"{ids.shape} and {real.shape}."
        )
    check_length(decoder.model, ids.shape[1])
    if cache is not None:
        _check_room(cache, ids.shape, mask)
    sizes = ids.shape, None if cache is None else cache.slots
    return program(_apply, decoder, output, sizes=sizes)(params, ids, real, cache)


def _apply(decoder: Decoder, output: str, params: Any, *args: Any) -> Any:
    return decoder.apply({"params": params}, *args, output)


def _is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _check_types(ids: Any, mask: Any, cache: Any) -> None:
    if not isinstance(cache, Cache | None):
        raise ValueError(f"cache must come from init_cache, not be {cache!r:.80}. Name a mask=.")
    for name, value in ("ids", ids), ("mask", 0 if mask is None else mask):
        is_array = _is_traced(value) or isinstance(value, jax.Array)
        if not is_array and as_array(value).dtype.kind in "OSU":
            raise ValueError(
                f"{name} must be integers [batch, length], in rows of one length; got "
                f"{value!r:.80}."
            )


def _check_room(cache: Cache, shape: tuple[int, ...], mask: Any) -> None:
    way_out = "Truncate it, or make one with init_cache(batch, length)."
    if cache.real.shape[0] != shape[0] or (mask is None and shape[1] > cache.slots):
        raise ValueError(
            f"ids of shape {shape} do not fit a cache of {cache.real.shape[0]} sequences, which "
            f"has at most {cache.slots} free slots. {way_out}"
        )
    if _is_traced(cache.real, mask) or hosts.spans_hosts((cache.real, mask)):
        return
    free = (np.asarray(cache.real)[:, ::-1].cumsum(1) == 0).sum(1)  # After the last token.
    new = np.broadcast_to(True if mask is None else np.asarray(mask, bool), shape).sum(1)
    for row in np.flatnonzero(new > free):
        raise ValueError(
            f"The cache's row {row} has {free[row]} free slots, too few for {new[row]} more "
            f"tokens. {way_out}"
        )
