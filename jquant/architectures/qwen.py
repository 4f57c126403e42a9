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
    options.get("sliding_window")  # With the switch off, any value may stand there.
    window = llama.read_window(options) if options.flag("use_sliding_window", False) else None
    first = options.index("max_window_layers", 28)
    return llama.read_windows(options, window, [layer >= first for layer in range(layers)])


FAMILIES = (
    llama.relative(
        "qwen2", "Qwen2ForCausalLM", read=read_qwen2, biased=("attn_q", "attn_k", "attn_v")
    ),
    llama.relative("qwen3", "Qwen3ForCausalLM", read=read_qwen3),
)
