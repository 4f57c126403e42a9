"""GPT-2."""

from jquant.architectures.description import ACTIVATIONS, Architecture, Family, Gguf
from jquant.utils import limits
from jquant.utils.options import Options


def read(options: Options) -> Architecture:
    width, heads = options.size("n_embd", 768), options.size("n_head", 12)
    layers = options.size("n_layer", 12, limits.LAYERS)
    if width % heads:
        raise ValueError(f"n_head={heads} does not divide n_embd={width}.")
    options.fixed("add_cross_attention", False)
    scale = (width // heads) ** -0.5 if options.flag("scale_attn_weights", True) else 1.0
    fading = options.flag("scale_attn_by_inverse_layer_idx", False)
    return Architecture(
        family="gpt2",
        vocabulary=options.size("vocab_size", 50257),
        width=width,
        mlp_width=options.size("n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        depth=width // heads,
        context=options.size("n_positions", 1024),
        epsilon=options.number("layer_norm_epsilon", 1e-5),
        activation=options.choice("activation_function", ACTIVATIONS, "gelu_new"),
        tied=options.flag("tie_word_embeddings", True),
        windows=(None,) * layers,
        score_scales=tuple(scale / (layer + 1 if fading else 1) for layer in range(layers)),
    )


_BLOCK = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}

GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    read,
    body="transformer",
    blocks="h",
    ends={"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"},
    block=_BLOCK,
    norm="layer",
    conv1d=True,
    biased=(*_BLOCK, "output_norm"),
    buffers=("attn.bias", "attn.masked_bias"),
    gguf=Gguf(
        "gpt2",
        keys={
            "block_count": "n_layer",
            "context_length": "n_positions",
            "embedding_length": "n_embd",
            "feed_forward_length": "n_inner",
            "attention.head_count": "n_head",
            "attention.layer_norm_epsilon": "layer_norm_epsilon",
            "vocab_size": "vocab_size",
        },
        activation="gelu_tanh",
    ),
)
