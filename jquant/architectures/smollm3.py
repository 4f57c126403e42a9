"""SmolLM3: Llama with no RoPE in some layers, which may have a window instead."""

import dataclasses

from jquant.architectures import llama
from jquant.architectures.description import Architecture
from jquant.utils.options import Options


def read(options: Options) -> Architecture:
    model = llama.read(options)
    usual = llama.all_but_each(options.size("no_rope_layer_interval", 4), model.layers)
    turns = options.listed("no_rope_layers") or usual  # In spite of its name, 1 is for RoPE.
    if len(turns) < model.layers or any(each not in (0, 1) for each in turns):
        raise ValueError(f"no_rope_layers={turns!r:.200} must give {model.layers} layers 0 or 1.")
    slides, turns = options.flag("use_sliding_window", False), turns[: model.layers]
    windows = llama.read_windows(options, [slides and not each for each in turns])
    ropes = tuple(model.rope if each else None for each in turns)
    return dataclasses.replace(model, windows=windows, layer_ropes=ropes)


_DEFAULTS = dict(max_position_embeddings=32768, num_key_value_heads=4, rope_theta=2 * 10**6)

SMOLLM3 = llama.relative(
    "smollm3", "SmolLM3ForCausalLM", read=read, defaults=_DEFAULTS | dict(tie_word_embeddings=True)
).in_gguf(paired=True)
