"""A model's config.json, as the sizes and switches that its layers need."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jquant import limits
from jquant.models.options import Options
from jquant.models.rope import Rope, read_rope

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], jax.nn.gelu),
}

# Bookkeeping, training and generation settings that real configs carry.
_HARMLESS = """
    _* *_token_id *_token_ids *dropout *_pdrop summary_* output_* unsloth* transformers* *dtype
    *_penalty *ngram_size num_beam* top_k top_p typical_p temperature do_sample *_length *_tokens
    early_stopping num_return_sequences remove_invalid_values bad_words_ids return_dict*
    initializer_range use_cache pretraining_tp quantization_config id2label label2id problem_type
    task_specific_params chunk_size_feed_forward tokenizer_class is_llama_config n_ctx n_special
    reorder_and_upcast_attn gradient_checkpointing torchscript use_bfloat16 tf_legacy_loss
    is_decoder tie_encoder_decoder attn_implementation use_flash_attn model_name name_or_path
    predict_special_tokens num_labels auto_map *_token_index *_cache cache_implementation
    organization license *_version version *_commit_hash finetuning_task prefix max_seq_len
    *_max_len *_loss_coef *_init_* init_* pad_vocab_size_* make_vocab_size_* flash_attn* *_fused_*
    fused_* *_checkpointing task_hashes return_legacy_* exponential_decay_* *_tp_plan *_pp_plan
""".split()  # noqa: SIM905


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Sizes and switches.

    Attributes:
        family: `"llama"` or `"gpt2"`.
        depth: The features of one head.
        context: The longest sequence.
        windows: For each layer, how many positions a token sees; None for all.
        score_scales: For each layer, what multiplies its attention scores.
        biased: The projections that have a bias, in the Llama family.
    """

    family: str
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    depth: int
    context: int
    epsilon: float
    activation: str
    tied: bool
    windows: tuple[int | None, ...]
    score_scales: tuple[float, ...]
    rope: Rope | None = None
    biased: frozenset[str] = frozenset()
    qk_norm: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    options = Options(config)
    model_type = options.choice("model_type", ("llama", "mistral", "qwen2", "qwen3", "gpt2"))
    for name in options.listed("architectures"):
        if not str(name).endswith(("ForCausalLM", "LMHeadModel")):
            raise ValueError(f"the architecture {name!r} is not a causal language model.")
    for name in "is_encoder_decoder", "add_cross_attention", "rope_interleaved", "use_mrope":
        options.fixed(name, False)
    options.fixed("is_causal", True)
    options.fixed("pruned_heads", {})
    architecture = _read_gpt2(options) if model_type == "gpt2" else _read_llama(options, model_type)
    options.refuse_unknown(_HARMLESS)
    if architecture.heads % architecture.kv_heads:
        raise ValueError(
            f"num_key_value_heads={architecture.kv_heads} does not divide "
            f"num_attention_heads={architecture.heads}."
        )
    return architecture


def _read_gpt2(options: Options) -> Architecture:
    width, heads = options.size("n_embd", 768), options.size("n_head", 12)
    layers = options.size("n_layer", 12, limits.LAYERS)
    if width % heads:
        raise ValueError(f"n_head={heads} does not divide n_embd={width}.")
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


def _read_llama(options: Options, model_type: str) -> Architecture:
    width, heads = options.size("hidden_size"), options.size("num_attention_heads")
    layers = options.size("num_hidden_layers", most=limits.LAYERS)
    depth = options.size("head_dim", 128 if model_type == "qwen3" else max(width // heads, 1))
    if depth % 2 or not 4 <= depth <= limits.HEAD_DIM:
        raise ValueError(
            f"a head has {depth} features (head_dim), but RoPE needs an even number from 4 to "
            f"{limits.HEAD_DIM}."
        )
    default_context = {"llama": 2048, "mistral": 131072}.get(model_type, 32768)
    context = options.size("max_position_embeddings", default_context)
    # Null means one for each head, but an absent field has the default of transformers' class.
    absent = "num_key_value_heads" not in options.fields
    kv_heads = 8 if absent and model_type == "mistral" else heads
    rope = read_rope(options, depth, context)
    return Architecture(
        family="llama",
        vocabulary=options.size("vocab_size"),
        width=width,
        mlp_width=options.size("intermediate_size"),
        heads=heads,
        kv_heads=options.size("num_key_value_heads", kv_heads),
        depth=depth,
        context=min(max(context, rope.reach), 2**31 - 1),
        epsilon=options.number("rms_norm_eps", 1e-6),
        activation=options.choice("hidden_act", ACTIVATIONS, "silu"),
        tied=options.flag("tie_word_embeddings", False),
        windows=_read_windows(options, model_type, layers),
        score_scales=(depth**-0.5,) * layers,
        rope=rope,
        biased=_read_biases(options, model_type),
        qk_norm=model_type == "qwen3",
    )


def _read_biases(options: Options, model_type: str) -> frozenset[str]:
    """transformers ignores these switches in the architectures that do not define them."""
    attention, mlp = options.flag("attention_bias", False), options.flag("mlp_bias", False)
    biased = ["q", "k", "v"] * (model_type == "qwen2")
    biased += ["q", "k", "v", "o"] * (attention and model_type in ("llama", "qwen3"))
    biased += ["gate", "up", "down"] * (mlp and model_type == "llama")
    return frozenset(f"{name}_proj" for name in biased)


def _read_windows(options: Options, model_type: str, layers: int) -> tuple[int | None, ...]:
    if model_type == "llama":
        return (None,) * layers
    enabled = model_type == "mistral" or options.flag("use_sliding_window", False)
    enabled &= options.fields.get("sliding_window", 4096) is not None
    window = options.size("sliding_window", 4096)
    if model_type == "mistral":
        return (window if enabled else None,) * layers
    first = options.index("max_window_layers", 28)
    names = "full_attention", "sliding_attention"
    kinds = options.listed("layer_types") or [names[enabled and i >= first] for i in range(layers)]
    if len(kinds) != layers or any(kind not in names[: 1 + enabled] for kind in kinds):
        raise ValueError(
            f"layer_types={kinds!r:.200} must give each of {layers} layers one of "
            f"{names[: 1 + enabled]}."
        )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
