"""OLMo 2: Llama with its norms after each branch, and one over all heads of q and of k."""

import dataclasses

from jquant.architectures import llama
from jquant.architectures.description import Architecture
from jquant.utils.options import Options


def read(options: Options) -> Architecture:
    model = llama.read(options)
    return dataclasses.replace(model, biased=model.biased - llama.MLP)


_BLOCK = {role: name for role, name in llama.LLAMA.block.items() if not role.endswith("norm")} | {
    "attn_queries_norm": "self_attn.q_norm",
    "attn_keys_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}

OLMO2 = llama.relative(
    "olmo2", "Olmo2ForCausalLM", read=read, block=_BLOCK, defaults={"rms_norm_eps": 1e-5}
).in_gguf(names={"attn_queries_norm": "attn_q_norm", "attn_keys_norm": "attn_k_norm"})
