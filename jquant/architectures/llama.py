"""Llama, from which most other descriptions start."""

from collections.abc import Sequence
from typing import Any

from jquant.architectures.description import ACTIVATIONS, Architecture, Family, Gguf
from jquant.architectures.rope import read_rope
from jquant.utils import limits
from jquant.utils.options import Options

ATTENTION = frozenset(["q_proj", "k_proj", "v_proj", "o_proj"])
MLP = frozenset(["gate_proj", "up_proj", "down_proj"])


def read(options: Options, rotates: bool = True) -> Architecture:
    """Unless it `rotates`, the caller reads the RoPE."""
    width, heads = options.size("hidden_size"), options.size("num_attention_heads")
    layers = options.size("num_hidden_layers", most=limits.LAYERS)
    depth = options.size("head_dim", max(width // heads, 1))
    if depth % 2 or not 4 <= depth <= limits.HEAD_DIM:
        raise ValueError(
            f"a head has {depth} features (head_dim), but RoPE needs an even number from 4 to "
            f"{limits.HEAD_DIM}."
        )
    context = options.size("max_position_embeddings", 2048)
    rope = read_rope(options, depth, context) if rotates else None
    switches = {"attention_bias": ATTENTION, "mlp_bias": MLP}
    return Architecture(
        family=options.get("model_type"),
        vocabulary=options.size("vocab_size"),
        width=width,
        mlp_width=options.size("intermediate_size"),
        heads=heads,
        kv_heads=options.size("num_key_value_heads", heads),
        depth=depth,
        context=min(max(context, rope.reach if rope else 0), 2**31 - 1),
        epsilon=options.number("rms_norm_eps", 1e-6),
        activation=options.choice("hidden_act", ACTIVATIONS, "silu"),
        tied=options.flag("tie_word_embeddings", False),
        windows=(None,) * layers,
        score_scales=(depth**-0.5,) * layers,
        rope=rope,
        biased=frozenset().union(*(v for k, v in switches.items() if options.flag(k, False))),
    )


def all_but_each(period: int, layers: int) -> list[bool]:
    """For each layer, whether it is not the last of a run of this many."""
    return [(layer + 1) % period != 0 for layer in range(layers)]


def read_windows(
    options: Options, sliding: Sequence[bool], is_on: bool = True
) -> tuple[int | None, ...]:
    """Each layer's window. `sliding` tells which have one, unless `layer_types` does."""
    options.get("sliding_window")  # With the switch off, any value may stand there.
    window = options.optional_size("sliding_window") if is_on else None
    names = ("full_attention", "sliding_attention")[: 1 + bool(window)]
    kinds = options.listed("layer_types") or [names[-1 if each else 0] for each in sliding]
    if len(kinds) != len(sliding) or any(kind not in names for kind in kinds):
        raise ValueError(
            f"layer_types={kinds!r:.200} must give each of {len(sliding)} layers one of {names}."
            + ("" if window else " For 'sliding_attention', set sliding_window and turn it on.")
        )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    read,
    body="model",
    blocks="layers",
    ends={"token_embd": "embed_tokens", "output_norm": "norm"},
    block={
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
    },
    fused={
        "self_attn.qkv_proj": ("attn_q", "attn_k", "attn_v"),
        "mlp.gate_up_proj": ("ffn_gate", "ffn_up"),
    },
    buffers=("rotary_emb.inv_freq",),
    gguf=Gguf(
        "llama",
        keys={
            "block_count": "num_hidden_layers",
            "context_length": "max_position_embeddings",
            "embedding_length": "hidden_size",
            "feed_forward_length": "intermediate_size",
            "attention.head_count": "num_attention_heads",
            "attention.head_count_kv": "num_key_value_heads",
            "attention.key_length": "head_dim",
            "attention.layer_norm_rms_epsilon": "rms_norm_eps",
            "rope.freq_base": "rope_theta",
            "vocab_size": "vocab_size",
        },
        activation="silu",
        paired=True,
    ),
)


def relative(model_type: str, class_name: str, **changes: Any) -> Family:
    """Llama's description, with changes. In GGUF it has its own name, and unpaired rows."""
    gguf = LLAMA.gguf._replace(name=model_type, paired=False)
    fields: dict[str, Any] = dict(
        model_type=model_type, class_name=class_name, read=None, gguf=gguf
    )
    return LLAMA._replace(**fields | changes)
