"""Qwen2 and Qwen3: Llama with a window in some layers, and biases or norms on q and k."""

import dataclasses

from jquant.architectures import llama, mixtures
from jquant.architectures.description import Architecture
from jquant.utils.options import Options


def read_qwen2(options: Options) -> Architecture:
    return dataclasses.replace(_read(options), biased=frozenset())


def read_qwen3(options: Options) -> Architecture:
    model = _read(options)
    return dataclasses.replace(model, biased=model.biased - llama.MLP, qk_norm=True)


def read_qwen3_moe(options: Options) -> Architecture:
    model = dataclasses.replace(_read(options, first_window=0), qk_norm=True)
    listed = options.listed("mlp_only_layers")
    between = llama.all_but_each(options.size("decoder_sparse_step", 1), model.layers)
    dense = frozenset(layer for layer in range(model.layers) if between[layer] or layer in listed)
    width, normalized = options.size("moe_intermediate_size"), options.flag("norm_topk_prob", False)
    return mixtures.with_experts(
        model, options, width=width, normalized=normalized, dense_layers=dense
    )


def _read(options: Options, first_window: int | None = None) -> Architecture:
    model, stated = llama.read(options), options.index("max_window_layers", 28)
    first = stated if first_window is None else first_window
    sliding = [layer >= first for layer in range(model.layers)]
    windows = llama.read_windows(options, sliding, options.flag("use_sliding_window", False))
    return dataclasses.replace(model, windows=windows)


_DEFAULTS = dict(max_position_embeddings=32768, sliding_window=4096)
_MIXTURE = dict(num_key_value_heads=4, num_local_experts=128, num_experts_per_tok=8)

FAMILIES = (
    llama.relative(
        "qwen2",
        "Qwen2ForCausalLM",
        read=read_qwen2,
        defaults=_DEFAULTS,
        biased=("attn_q", "attn_k", "attn_v"),
    ),
    llama.relative(
        "qwen3", "Qwen3ForCausalLM", read=read_qwen3, defaults=_DEFAULTS | dict(head_dim=128)
    ),
    mixtures.relative(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        router="mlp.gate",
        read=read_qwen3_moe,
        defaults=_DEFAULTS | _MIXTURE | dict(moe_intermediate_size=768),
    ).in_gguf(
        {"expert_feed_forward_length": "moe_intermediate_size"},
        name="qwen3moe",
        implied=lambda config: {"norm_topk_prob": True},
    ),
)
