"""Every description, and the way from a config.json to its own."""

from collections.abc import Callable, Mapping
from typing import Any

from jquant.architectures import (
    gemma,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral,
    olmo2,
    phi3,
    qwen,
    smollm3,
)
from jquant.architectures.description import Architecture, Family
from jquant.utils.errors import printable
from jquant.utils.options import Options

_ALL = (
    *(llama.LLAMA, *mistral.FAMILIES, *qwen.FAMILIES, gpt2.GPT2, phi3.PHI3, *gemma.FAMILIES),
    *(olmo2.OLMO2, *granite.FAMILIES, smollm3.SMOLLM3, gpt_oss.GPT_OSS),
)
FAMILIES = {family.model_type: family for family in _ALL}

# Bookkeeping, training and generation settings that real configs carry.
_HARMLESS = """
    _* *_token_id *_token_ids *dropout *_pdrop summary_* output_* unsloth* transformers* *dtype
    *_penalty *ngram_size num_beam* top_k top_p typical_p temperature do_sample *_length *_tokens
    early_stopping num_return_sequences remove_invalid_values bad_words_ids return_dict*
    initializer_range use_cache pretraining_tp quantization* id2label label2id problem_type
    task_specific_params chunk_size_feed_forward tokenizer_class is_llama_config n_ctx n_special
    reorder_and_upcast_attn gradient_checkpointing torchscript use_bfloat16 tf_legacy_loss
    is_decoder tie_encoder_decoder attn_implementation use_flash_attn model_name name_or_path
    predict_special_tokens num_labels auto_map *_token_index *_cache cache_implementation
    organization license *_version version *_commit_hash finetuning_task prefix max_seq_len
    *_max_len *_loss_coef *_init_* init_* pad_vocab_size_* make_vocab_size_* flash_attn* *_fused_*
    fused_* *_checkpointing task_hashes return_legacy_* exponential_decay_* *_tp_plan *_pp_plan
    router_jitter_noise experts_per_token initial_context_length sliding_window_size *_ep_plan
    max_window_layers interpolate_factor full_attn_mod
""".split()  # noqa: SIM905
# What transformers or llama.cpp would act on, and no description does. A GGUF file's config has
# these keys only where they depart from the architecture.
_NOT_RUN = (
    "per_layer_config",
    "*.expert_count",
    "*.expert_shared_*",
    "*.attention.sliding_window_pattern",
    "olmo2.attention.sliding_window",  # OLMo 3's files have this name too.
    "*.attention.causal",
    "*.attention.value_length",
    "*.rope.dimension_count",
)
_WAY_OUT = (
    "torch_bridge.load_model runs any of transformers' models from its Hugging Face folder, and "
    "jquant.load gives the weights of any checkpoint."
)


def family_of(model: Architecture) -> Family:
    return FAMILIES[model.family]


def gguf_family(name: object, has_experts: bool) -> Family | None:
    """Where several share a name in GGUF, a file is the first of them that fits."""
    named = [family for family in FAMILIES.values() if family.gguf.name == name]
    fitting = [family for family in named if family.has("ffn_gate_inp") == has_experts]
    return next(iter(fitting or named), None)


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A language model's own config.json, if this is that of a larger model around it."""
    kind = config.get("model_type")
    family = next((each for each in FAMILIES.values() if each.inside and each.inside == kind), None)
    if family is None:
        return dict(config)
    shared = "eos_token_id", "tie_word_embeddings", "quantization_config", "dtype", "torch_dtype"
    fields = Options(config).mapping("text_config") | {k: config[k] for k in shared if k in config}
    return fields | {"model_type": family.model_type, "architectures": [family.class_name]}


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Raises if the config asks for anything that transformers would do, and the model not."""
    family = FAMILIES.get(str((config := text_config(config)).get("model_type")))
    options = Options({**(family.defaults if family else {}), **config})
    read = _reader(options)
    options.fixed("is_causal", True)
    architecture = read(options)
    for name in options.unread(_NOT_RUN):
        if config[name] != {}:
            raise ValueError(
                f"{printable(name):.80}={config[name]!r:.80} is not supported. {_WAY_OUT}"
            )
    if architecture.heads % architecture.kv_heads:
        raise ValueError(
            f"num_key_value_heads={architecture.kv_heads} does not divide "
            f"num_attention_heads={architecture.heads}."
        )
    options.warn_of_unread(_HARMLESS)
    return architecture


def _reader(options: Options) -> Callable[[Options], Architecture]:
    readers = {name: family.read for name, family in FAMILIES.items() if family.read}
    if not isinstance(kind := options.get("model_type"), str):
        raise ValueError(f"model_type must name an architecture, not {kind!r:.80}. {_WAY_OUT}")
    if kind not in readers:
        raise ValueError(
            f"the architecture {kind!r:.80} is not supported: jquant runs {', '.join(readers)}. "
            f"{_WAY_OUT}"
        )
    for name in options.listed("architectures"):
        if not str(name).endswith(("ForCausalLM", "LMHeadModel")):
            raise ValueError(
                f"the architecture {name!r:.80} is not supported: jquant runs only causal language "
                f"models. {_WAY_OUT}"
            )
    return readers[kind]
