"""Mistral: Llama with a sliding window, and never a bias."""

import dataclasses

from jquant.architectures import llama
from jquant.architectures.description import Architecture
from jquant.utils.options import Options


def read(options: Options) -> Architecture:
    model = llama.read(options, context=131072, kv_heads=8)
    windows = llama.read_windows(options, llama.read_window(options), [True] * model.layers)
    return dataclasses.replace(model, windows=windows, biased=frozenset())


# transformers calls a Mistral that has `layer_types` a Ministral, and saves it under that name.
FAMILIES = tuple(
    llama.relative(name, f"{name.title()}ForCausalLM", read=read, gguf=llama.LLAMA.gguf)
    for name in ("mistral", "ministral")
)
