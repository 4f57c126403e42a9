"""Mistral: Llama with a sliding window, and never a bias."""

import dataclasses

from jquant.architectures import llama
from jquant.architectures.description import Architecture
from jquant.utils.options import Options


def read(options: Options) -> Architecture:
    model = llama.read(options, context=131072, kv_heads=8)
    windows = (llama.read_window(options),) * model.layers
    return dataclasses.replace(model, windows=windows, biased=frozenset())


MISTRAL = llama.relative("mistral", "MistralForCausalLM", read=read, gguf=llama.LLAMA.gguf)
