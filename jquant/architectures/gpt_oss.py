"""gpt-oss: a mixture with biases everywhere, a clamped gate, and a sink in each head's softmax."""

import dataclasses
from typing import Any

from jquant.architectures import llama, mixtures
from jquant.architectures.description import Architecture
from jquant.utils.options import Options


def read(options: Options) -> Architecture:
    swiglu = options.number("swiglu_alpha", 1.702), options.number("swiglu_limit", 7)
    model = mixtures.with_experts(llama.read(options), options, swiglu=swiglu)
    windows = llama.read_windows(options, llama.all_but_each(2, model.layers))
    biased = model.biased | {"router", "gate_up_proj", "down_proj"}
    return dataclasses.replace(model, windows=windows, biased=biased)


def _implied(config: Any) -> dict[str, Any]:
    """Most files do not say that the model's YaRN rounds no bound."""
    scaling = config.get("rope_scaling") or {"rope_type": "default"}
    return {"rope_scaling": ({"truncate": False} if "factor" in scaling else {}) | scaling}


_YARN = dict(rope_type="yarn", factor=32, truncate=False, original_max_position_embeddings=4096)
_DEFAULTS: dict[str, Any] = dict(rope_parameters=_YARN, rope_theta=150000, rms_norm_eps=1e-5)
_DEFAULTS |= dict(max_position_embeddings=131072, sliding_window=128, attention_bias=True)
_DEFAULTS |= dict(head_dim=64, num_key_value_heads=8, num_local_experts=128, num_experts_per_tok=4)

_FAMILY = mixtures.relative(
    "gpt_oss",
    "GptOssForCausalLM",
    router="mlp.router",
    read=read,
    defaults=_DEFAULTS,
    interleaved=True,
)
GPT_OSS = _FAMILY._replace(block={**_FAMILY.block, "attn_sinks": "self_attn.sinks"}).in_gguf(
    {
        "attention.sliding_window": "sliding_window",
        "expert_feed_forward_length": "intermediate_size",
    },
    name="gpt-oss",
    names={"ffn_norm": "post_attention_norm"},
    implied=_implied,
    slides=True,
)
