"""Gemma 1, 2 and 3, as far as renaming the tensors of their GGUF files."""

from jquant.architectures import llama
from jquant.architectures.description import Family

# From Gemma 2 on, each branch has a norm after it too.
_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _gemma(model_type: str, norms: dict[str, str]) -> Family:
    class_name, block = f"{model_type.title()}ForCausalLM", {**llama.LLAMA.block, **norms}
    family = llama.relative(model_type, class_name, block=block)
    return family._replace(gguf=family.gguf._replace(activation="gelu_tanh", norms_plus_one=True))


FAMILIES = _gemma("gemma", {}), _gemma("gemma2", _NORMS), _gemma("gemma3", _NORMS)
