"""Mistral: Llama with a sliding window, and never a bias. Mixtral is its mixture of experts."""

import dataclasses

from jquant.architectures import llama, mixtures
from jquant.architectures.description import Architecture
from jquant.utils.options import Options


def read(options: Options) -> Architecture:
    model = llama.read(options)
    windows = llama.read_windows(options, [True] * model.layers)
    return dataclasses.replace(model, windows=windows, biased=frozenset())


def read_mixtral(options: Options) -> Architecture:
    model = mixtures.with_experts(llama.read(options), options)
    windows = (options.optional_size("sliding_window"),) * model.layers
    return dataclasses.replace(model, windows=windows, biased=frozenset())


_DEFAULTS = dict(max_position_embeddings=131072, num_key_value_heads=8)
_SLIDING = dict(read=read, gguf=llama.LLAMA.gguf, defaults=_DEFAULTS | dict(sliding_window=4096))
MIXTRAL = mixtures.relative(
    "mixtral",
    "MixtralForCausalLM",
    router="mlp.gate",
    read=read_mixtral,
    defaults={**_DEFAULTS, "rope_theta": 10**6, "rms_norm_eps": 1e-5}
    | dict(num_local_experts=8, num_experts_per_tok=2),
    renamed={r"\.block_sparse_moe\.": ".mlp."},
).in_gguf(name="llama", paired=True)
# transformers calls a Mistral that has `layer_types` a Ministral, and saves it under that name.
FAMILIES = (
    *(
        llama.relative(name, f"{name.title()}ForCausalLM", **_SLIDING)
        for name in ("mistral", "ministral")
    ),
    MIXTRAL,
)
