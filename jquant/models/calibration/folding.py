"""The last steps of calibrating a language model: its norms, and its cache."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.typing import ArrayLike

from jquant.architectures.description import Architecture
from jquant.architectures.registry import family_of
from jquant.architectures.roles import ROLES
from jquant.architectures.tensors import tensor_infos
from jquant.array import is_packed
from jquant.config.config import QuantConfig
from jquant.formats.activations import CacheRounding
from jquant.models.language_model import LanguageModel
from jquant.models.network.cache import Cache
from jquant.models.network.decoder import Decoder

Keys = tuple[str, ...]


def finish(lm: LanguageModel, config: QuantConfig, batches: Iterable[ArrayLike]) -> LanguageModel:
    """The model with shifts and smoothing in its norms, and the config's KV cache.

    Static peaks of the cache are measured on `batches` of ids, each [samples, tokens].
    """
    lm = copy.copy(lm)
    lm.params = fold(lm._model, lm.params)
    if (cache := config._kv_cache) is not None:
        if cache.needs_data:
            decoder = _with_cache(lm._decoder, None)
            peaks = [_cache_peaks(decoder, lm.params, jnp.asarray(ids)) for ids in batches]
            cache = cache.with_peaks(np.max(peaks, axis=0))
        cache.check_fit(lm._model.layers, lm._model.kv_heads)
        lm._decoder = _with_cache(lm._decoder, cache)
    return lm


def fold(model: Architecture, params: dict[str, Any]) -> dict[str, Any]:
    """Moves into each norm what all the layers that it feeds would do first."""
    flat = traverse_util.flatten_dict(params)
    for norm, layers in norms_of(model):
        kernels = [flat.get((*layer, "kernel")) for layer in layers]  # A router has none.
        if all(map(is_packed, kernels)):
            if _agree(kernels, "input_shift"):
                _fold_shift(flat, norm, layers)
            if _agree(kernels, "input_scale"):
                _fold_scale(model, flat, norm, layers)
    return traverse_util.unflatten_dict(flat)


def norms_of(model: Architecture) -> Iterator[tuple[Keys, list[Keys]]]:
    """Each norm of the residual stream, with the layers that it feeds. It feeds nothing else."""
    places = {(info.role, info.block): info.keys[:-1] for info in tensor_infos(model)}
    fed = collections.defaultdict(list)
    for (role, block), keys in places.items():
        if (norm := ROLES[role].norm) and (norm, block) in places:
            fed[places[norm, block]].append(keys)
    yield from fed.items()


def scale_norm(model: Architecture, flat: dict[Keys, Any], norm: Keys, scale: jax.Array) -> None:
    """Changes the norm's parameters in `flat`, so that its result is multiplied by `scale`."""
    offset = family_of(model).norm_offset
    _update(flat, (*norm, "scale"), lambda own, by: (own + offset) * by - offset, scale)
    if (*norm, "bias") in flat:
        _update(flat, (*norm, "bias"), np.multiply, scale)


def _agree(kernels: Sequence[Any], part: str) -> bool:
    first, *others = parts = [getattr(q, part) for q in kernels]
    return all(p is not None for p in parts) and all(np.array_equal(first, p) for p in others)


def _fold_shift(flat: dict[Keys, Any], norm: Keys, layers: Sequence[Keys]) -> None:
    """Only into biases that are there: transformers could not load an RMSNorm that had one."""
    if not all((*owner, "bias") in flat for owner in (norm, *layers)):
        return
    shift = flat[*layers[0], "kernel"].input_shift[:, 0]
    _update(flat, (*norm, "bias"), np.subtract, shift)
    for layer in layers:
        q = flat[*layer, "kernel"]
        _update(flat, (*layer, "bias"), np.add, q.output_shift[0])
        flat[*layer, "kernel"] = dataclasses.replace(q, input_shift=None, output_shift=None)


def _fold_scale(
    model: Architecture, flat: dict[Keys, Any], norm: Keys, layers: Sequence[Keys]
) -> None:
    scale = flat[*layers[0], "kernel"].input_scale
    scale_norm(model, flat, norm, scale[:, 0])
    for layer in layers:
        q = flat[*layer, "kernel"]
        shift = None if q.input_shift is None else q.input_shift * scale
        flat[*layer, "kernel"] = dataclasses.replace(q, input_shift=shift, input_scale=None)


def _update(flat: dict[Keys, Any], keys: Keys, op: Callable[..., Any], operand: jax.Array) -> None:
    flat[keys] = jnp.asarray(op(np.asarray(flat[keys], np.float32), operand), flat[keys].dtype)


def _with_cache(decoder: Decoder, cache: CacheRounding | None) -> Decoder:
    return decoder.clone(settings=dataclasses.replace(decoder.settings, kv_cache=cache))


@functools.partial(jax.jit, static_argnums=0)
def _cache_peaks(decoder: Decoder, params: Any, ids: jax.Array) -> jax.Array:
    """[layers, keys and values, kv heads]."""
    cache = Cache.empty(decoder.model, len(ids), ids.shape[1], jnp.float32)
    real = jnp.ones(ids.shape, bool)
    output: Any = decoder.apply({"params": params}, ids, real, cache, "last")
    return jnp.array([[jnp.abs(held).max((0, 2, 3)) for held in pair] for pair in output[1].layers])
