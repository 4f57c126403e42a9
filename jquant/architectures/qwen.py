"""Qwen2 and Qwen3: Llama with a window in some layers, and biases or norms on q and k."""

import dataclasses

from jquant.architectures import llama
from jquant.architectures.description import Architecture
from jquant.utils.options import Options


def read_qwen2(options: Options) -> Architecture:
    model = llama.read(options, context=32768)
    return dataclasses.replace(model, windows=_windows(options, model.layers), biased=frozenset())


def read_qwen3(options: Options) -> Architecture:
    model = llama.read(options, context=32768, depth=128)
    windows, biased = _windows(options, model.layers), model.biased - llama.MLP
    return dataclasses.replace(model, windows=windows, biased=biased, qk_norm=True)


def _windows(options: Options, layers: int) -> tuple[int | None, ...]:
    window = llama.read_window(options)
    enabled = options.flag("use_sliding_window", False) and window is not None
    first = options.index("max_window_layers", 28)
    names = "full_attention", "sliding_attention"
    kinds = options.listed("layer_types") or [names[enabled and i >= first] for i in range(layers)]
    if len(kinds) != layers or any(kind not in names[: 1 + enabled] for kind in kinds):
        raise ValueError(
            f"layer_types={kinds!r:.200} must give each of {layers} layers one of "
            f"{names[: 1 + enabled]}."
        )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


FAMILIES = (
    llama.relative(
        "qwen2", "Qwen2ForCausalLM", read=read_qwen2, biased=("attn_q", "attn_k", "attn_v")
    ),
    llama.relative("qwen3", "Qwen3ForCausalLM", read=read_qwen3),
)
