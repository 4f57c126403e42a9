"""Gemma 2 and 3: a norm on both sides of each branch, windows in most layers, and soft caps."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jquant.architectures import llama
from jquant.architectures.description import ACTIVATIONS, Architecture, Family
from jquant.architectures.rope import Rope, read_rope
from jquant.utils.options import Options


def read_gemma2(options: Options) -> Architecture:
    cap = options.optional_number("attn_logit_softcapping")
    return dataclasses.replace(_read(options, period=2), score_cap=cap)


def read_gemma3(options: Options) -> Architecture:
    """Layers with a window have a RoPE of their own."""
    model = _read(options, period=options.size("sliding_window_pattern", 6))
    full = _rope(options, model, "full_attention", "rope_theta", options.get("rope_scaling", {}))
    sliding = _rope(options, model, "sliding_attention", "rope_local_base_freq", {})
    ropes = tuple(sliding if window else full for window in model.windows)
    context = max(model.context, full.reach)
    return dataclasses.replace(model, rope=full, layer_ropes=ropes, context=context, qk_norm=True)


def _read(options: Options, period: int) -> Architecture:
    options.fixed("use_bidirectional_attention", False)
    model = llama.read(options, rotates=options.get("model_type") == "gemma2")
    return dataclasses.replace(
        model,
        activation=options.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        windows=llama.read_windows(options, llama.all_but_each(period, model.layers)),
        score_scales=(options.number("query_pre_attn_scalar") ** -0.5,) * model.layers,
        biased=model.biased - llama.MLP,
        embedding_scale=model.width**0.5,
        logit_cap=options.optional_number("final_logit_softcapping"),
    )


def _rope(options: Options, model: Architecture, kind: str, base: str, scaling: Any) -> Rope:
    own = options.mapping("rope_parameters").get(kind) or {}
    fields = (
        own | scaling if isinstance(own, dict) and isinstance(scaling, dict) else [own, scaling]
    )
    config = Options({"rope_parameters": fields, "rope_theta": options.get(base)})
    return read_rope(config, model.depth, model.context)


def _gemma(
    model_type: str, name: str, keys: Mapping[str, str], deepest: int, **more: Any
) -> Family:
    def implied(config: Mapping[str, Any]) -> dict[str, Any]:
        """llama.cpp knows the 27B model, whose scores are scaled otherwise, by its depth."""
        options = Options(config)
        wide = options.size("hidden_size") // options.size("num_attention_heads")
        is_27b = options.get("num_hidden_layers") == deepest
        unslid = {"sliding_window_pattern": 1} if not config.get("sliding_window", 0) else {}
        scalar = {"query_pre_attn_scalar": wide if is_27b else config["head_dim"]}
        return scalar | (unslid if name == "gemma3" else {})

    block = {**llama.LLAMA.block, **_NORMS}
    family = llama.relative(model_type, f"{name.title()}ForCausalLM", block=block, **more)
    changes: dict[str, Any] = dict(name=name, activation="gelu_tanh", implied=implied, slides=True)
    return family.in_gguf({**_KEYS, **keys}, **changes)._replace(norm_offset=1)


_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_KEYS = {
    "attention.sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
}
_DEFAULTS = dict(hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, head_dim=256)
_DEFAULTS |= dict(num_attention_heads=8, num_key_value_heads=4, query_pre_attn_scalar=256)
_DEFAULTS |= dict(sliding_window=4096, tie_word_embeddings=True)

GEMMA2 = _gemma(
    "gemma2",
    "gemma2",
    {"attn_logit_softcapping": "attn_logit_softcapping"},
    deepest=46,
    read=read_gemma2,
    defaults=_DEFAULTS
    | dict(max_position_embeddings=8192, attn_logit_softcapping=50, final_logit_softcapping=30),
)
GEMMA3 = _gemma(
    "gemma3_text",
    "gemma3",
    {"rope.freq_base_swa": "rope_local_base_freq"},
    deepest=62,
    read=read_gemma3,
    defaults=_DEFAULTS
    | dict(vocab_size=262208, max_position_embeddings=131072)
    | dict(rope_theta=10**6, rope_local_base_freq=10**4),
    inside="gemma3",
    renamed={r"^language_model\.": "", r"^model\.language_model\.": "model."},
    left_out=r"(model\.)?(vision_tower|multi_modal_projector)\.",
)
# Of Gemma 1, jquant only renames the tensors in GGUF files.
FAMILIES = llama.relative("gemma", "GemmaForCausalLM", norm_offset=1), GEMMA2, GEMMA3
