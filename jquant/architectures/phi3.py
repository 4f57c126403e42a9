"""Phi-3, as far as renaming the tensors of its GGUF files."""

from jquant.architectures import llama

_FUSED = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

PHI3 = llama.relative("phi3", "Phi3ForCausalLM", block={**llama.LLAMA.block, **_FUSED})
