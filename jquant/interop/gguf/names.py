"""How each architecture's tensors in GGUF differ from those in transformers."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


class Family(NamedTuple):
    """An architecture's tensors.

    Attributes:
        modules: GGUF's name of each module to transformers', with `*` for a layer's number.
        paired: Whether the features that RoPE turns together are neighbours in q and k.
        norms_plus_one: Whether GGUF adds to each norm's weight the 1 that the model adds.
    """

    modules: Mapping[str, str]
    paired: bool = False
    norms_plus_one: bool = False

    def from_gguf(self, name: str) -> str | None:
        return _rename(name, self.modules)

    def to_gguf(self, name: str) -> str | None:
        return _rename(name, {theirs: ours for ours, theirs in self.modules.items()})

    def head_count_key(self, name: str) -> str | None:
        """The metadata that counts a tensor's heads, if their rows are reordered."""
        keys = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}
        return keys.get(name.split(".")[-2]) if self.paired and "." in name else None


def is_conv1d(config: Mapping[str, Any], name: str) -> bool:
    """GPT-2 holds these as [in, out], but every quantizer stores them as it does a Linear."""
    layers = "c_attn.weight", "c_proj.weight", "c_fc.weight"
    return config.get("model_type") == "gpt2" and name.endswith(layers)


def paired_rows(rows: int, heads: int) -> np.ndarray:
    """The row of transformers' q or k that each row of GGUF's is."""
    if rows % (2 * heads):
        raise ValueError(f"its {rows} rows are not {heads} heads of an even size.")
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def _rename(name: str, modules: Mapping[str, str]) -> str | None:
    module, _, leaf = name.rpartition(".")
    layer = _LAYER.search(module)
    renamed = modules.get(_LAYER.sub("*", module, count=1))
    return renamed and f"{renamed.replace('*', layer[0] if layer else '')}.{leaf}"


def _blocks(prefix: str = "model.layers", **modules: str) -> dict[str, str]:
    return {f"blk.*.{name}": f"{prefix}.*.{module}" for name, module in modules.items()}


_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    **_blocks(
        attn_norm="input_layernorm",
        attn_q="self_attn.q_proj",
        attn_k="self_attn.k_proj",
        attn_v="self_attn.v_proj",
        attn_q_norm="self_attn.q_norm",
        attn_k_norm="self_attn.k_norm",
        attn_output="self_attn.o_proj",
        ffn_norm="post_attention_layernorm",
        ffn_gate="mlp.gate_proj",
        ffn_up="mlp.up_proj",
        ffn_down="mlp.down_proj",
    ),
}
_PHI3 = _LLAMA | _blocks(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
_GEMMA2 = _LLAMA | _blocks(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    **_blocks(
        "transformer.h",
        attn_norm="ln_1",
        attn_qkv="attn.c_attn",
        attn_output="attn.c_proj",
        ffn_norm="ln_2",
        ffn_up="mlp.c_fc",
        ffn_down="mlp.c_proj",
    ),
}

FAMILIES = {
    "llama": Family(_LLAMA, paired=True),
    "qwen2": Family(_LLAMA),
    "qwen3": Family(_LLAMA),
    "gpt2": Family(_GPT2),
    "phi3": Family(_PHI3),
    "gemma": Family(_LLAMA, norms_plus_one=True),
    "gemma2": Family(_GEMMA2, norms_plus_one=True),
    "gemma3": Family(_GEMMA2, norms_plus_one=True),
}
