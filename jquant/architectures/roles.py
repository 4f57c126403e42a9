"""The jobs that a layer can have in a transformer, under the names that GGUF gives them.

A description says only what its architecture calls each role. The layer's shape, its split on a
mesh, the norm that feeds it and its name in a GGUF file all follow from the role.
"""

from typing import Literal, NamedTuple


class Role(NamedTuple):
    """What a layer does.

    Attributes:
        axes: What each axis of its weight counts; see `Architecture.size`. A linear layer's are
            [outputs, inputs]. A mesh splits a stack by its experts, and a matrix by any axis but
            `"width"`. Every device holds the other kinds whole.
        norm: The role whose result is this layer's input, if that is a norm.
    """

    kind: Literal["linear", "embedding", "norm", "experts", "router", "sinks"]
    axes: tuple[str, ...]
    norm: str | None = None


ROLES = {
    "token_embd": Role("embedding", ("vocabulary", "width")),
    "position_embd": Role("embedding", ("positions", "width")),
    "attn_norm": Role("norm", ("width",)),
    "attn_q": Role("linear", ("queries", "width"), "attn_norm"),
    "attn_k": Role("linear", ("keys", "width"), "attn_norm"),
    "attn_v": Role("linear", ("keys", "width"), "attn_norm"),
    "attn_qkv": Role("linear", ("qkv", "width"), "attn_norm"),
    "attn_q_norm": Role("norm", ("depth",)),
    "attn_k_norm": Role("norm", ("depth",)),
    "attn_queries_norm": Role("norm", ("queries",)),
    "attn_keys_norm": Role("norm", ("keys",)),
    "attn_sinks": Role("sinks", ("heads",)),
    "attn_output": Role("linear", ("width", "queries")),
    "post_attention_norm": Role("norm", ("width",)),
    "ffn_norm": Role("norm", ("width",)),
    "ffn_gate": Role("linear", ("mlp", "width"), "ffn_norm"),
    "ffn_up": Role("linear", ("mlp", "width"), "ffn_norm"),
    "ffn_gate_up": Role("linear", ("gate_up", "width"), "ffn_norm"),
    "ffn_down": Role("linear", ("width", "mlp")),
    "ffn_gate_inp": Role("router", ("experts", "width"), "ffn_norm"),
    "ffn_gate_up_exps": Role("experts", ("experts", "expert_gate_up", "width"), "ffn_norm"),
    "ffn_down_exps": Role("experts", ("experts", "width", "expert_mlp")),
    "post_ffw_norm": Role("norm", ("width",)),
    "output_norm": Role("norm", ("width",)),
    "output": Role("linear", ("vocabulary", "width"), "output_norm"),
}
