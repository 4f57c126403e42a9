"""Phi-3 and Phi-4: Llama with fused projections, whose RoPE may turn only a part of each head."""

import dataclasses

from jquant.architectures import llama
from jquant.architectures.description import Architecture
from jquant.architectures.rope import read_rope
from jquant.utils.options import Options


def read(options: Options) -> Architecture:
    model = llama.read(options, rotates=False)
    # Early configs have other names for longrope.
    aliases = dict.fromkeys(["su", "yarn"], "longrope")
    rope = read_rope(options, model.depth, model.context, aliases, is_partial=True)
    windows = (options.optional_size("sliding_window"),) * model.layers
    return dataclasses.replace(model, rope=rope, windows=windows, biased=frozenset())


_BLOCK = {
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_DEFAULTS = dict(max_position_embeddings=4096, original_max_position_embeddings=4096)

PHI3 = llama.relative(
    "phi3",
    "Phi3ForCausalLM",
    read=read,
    block=_BLOCK,
    fused={},
    defaults={**_DEFAULTS, "rms_norm_eps": 1e-5},
).in_gguf(
    {
        "attention.sliding_window": "sliding_window",
        "rope.scaling.original_context_length": "original_max_position_embeddings",
    },
    names={"ffn_gate_up": "ffn_up"},
    implied=lambda config: {"sliding_window": config.get("sliding_window") or None},
    longrope=True,
)
