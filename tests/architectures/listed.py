"""A tiny model of each architecture that jquant runs. A new one needs no entry here."""

from jquant.architectures.registry import FAMILIES

NAMES = [name for name, family in FAMILIES.items() if family.read]
MIXTURES = [name for name in NAMES if FAMILIES[name].has("ffn_gate_inp")]

# Equal sizes let the models share the quantizer's compiled programs.
SIZES = dict(vocab_size=96, hidden_size=64, intermediate_size=64, num_hidden_layers=2, head_dim=16)
SIZES |= dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=256)
_EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)
_GEMMA = dict(sliding_window=5, query_pre_attn_scalar=16)
_GRANITE = dict(attention_multiplier=0.1, embedding_multiplier=3.0, residual_multiplier=0.4)
_GRANITE |= dict(logits_scaling=2.0, tie_word_embeddings=True)
# As the real models have them, but so small that each shows in 24 tokens.
_OWN = {
    "mistral": dict(sliding_window=64),
    "ministral": dict(sliding_window=64),
    "mixtral": _EXPERTS,
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    | dict(norm_topk_prob=True),
    "gemma2": _GEMMA | dict(attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3_text": _GEMMA,
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "gpt_oss": _EXPERTS | dict(sliding_window=5),
}


def fields_of(name):
    """Its config.json."""
    if name == "gpt2":
        return dict(model_type=name, vocab_size=96, n_embd=64, n_layer=2, n_head=4, n_inner=64)
    return SIZES | dict(model_type=name, pad_token_id=0) | _OWN.get(name, {})
