"""Random weights and models of any size, made in a moment: their codes are drawn, not rounded."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

import jquant
from jquant.architectures.registry import read_architecture
from jquant.architectures.tensors import KINDS, TensorInfo, tensor_infos
from jquant.config.config import as_config
from jquant.models.language_model import LanguageModel
from jquant.models.network.decoder import Decoder
from jquant.models.network.layers import Settings
from jquant.models.placement.huge_pages import HugePages
from jquant.models.weights import state_dict

LLAMA_3_8B = dict(
    model_type="llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
LLAMA_1B = LLAMA_3_8B | dict(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True
)
TINY = LLAMA_3_8B | dict(
    vocab_size=64,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
)
_PERIOD = 1_000_003  # Larger arrays repeat this many numbers, a prime.


def floats(*shape: int, size: float = 1.0) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal(min(_PERIOD, np.prod(shape)), np.float32)
    return np.resize((values * size).astype(jnp.bfloat16), shape)


@functools.lru_cache(maxsize=16)
def packed(scheme: str | jquant.Scheme, inputs: int, outputs: int) -> jquant.QuantArray:
    """In NumPy, for a format in which every code is finite."""
    shape = jax.ShapeDtypeStruct((inputs, outputs), jnp.bfloat16)
    outline = jax.eval_shape(lambda w: jquant.quantize(w, scheme), shape)
    size = 2 / inputs**0.5 / outline.scheme.table.max()

    def drawn(part: jax.ShapeDtypeStruct) -> np.ndarray:
        if part.dtype != np.uint32:
            return floats(*part.shape, size=size).astype(part.dtype)
        return np.resize(
            np.random.default_rng(0).integers(2**32, size=_PERIOD, dtype=np.uint32), part.shape
        )

    return jax.tree.map(drawn, outline)


def language_model(fields: Mapping[str, Any], scheme: str, dtype: Any) -> LanguageModel:
    """Each layer has the scheme that `load_model` would give it, and memory of its own."""
    model, pages = read_architecture(fields), HugePages()
    schemes = state_dict.plan(model, as_config(scheme))

    def param(info: TensorInfo) -> Any:
        if (own := schemes.get(info.layer)) is None or info.kind not in KINDS:
            return (floats(*info.shape) if info.shape[1:] else np.ones(info.shape)).astype(dtype)
        q = packed(own, *info.shape[-2:][:: 1 if info.kind == "conv1d" else -1]).astype(dtype)
        q = jax.tree.map(lambda part: np.broadcast_to(part, info.shape[:-2] + part.shape), q)
        return q.T if info.kind == "embedding" else q

    flat = {info.keys: param(info) for info in tensor_infos(model)}
    params = jax.tree.map(lambda part: pages.place(jnp.array(part)), flat)
    decoder = Decoder(model, Settings(np.dtype(dtype), "fast", "auto"))
    return LanguageModel(decoder, traverse_util.unflatten_dict(params), {})
