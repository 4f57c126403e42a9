"""Our models against transformers'."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import jquant
from jquant.architectures.registry import read_architecture
from tests.architectures.listed import NAMES
from tests.reference import relative_error
from tests.tiny_models import IDS, logits, save_tiny


def rope(kind, context=256, **parameters):
    parameters |= {"rope_type": kind, "rope_theta": 500.0}
    return "llama", dict(
        rope_parameters=parameters, max_position_embeddings=context, num_hidden_layers=1
    )


SHORT = {"original_max_position_embeddings": 16}
MODELS = {
    "llama": ("llama", dict(attention_bias=True, mlp_bias=True, head_dim=24)),
    "mistral": ("mistral", dict(sliding_window=5, tie_word_embeddings=True)),
    "qwen2": ("qwen2", dict(use_sliding_window=True, sliding_window=5, max_window_layers=1)),
    "qwen3": ("qwen3", dict(head_dim=32, hidden_act="gelu")),
    "gpt2": ("gpt2", dict(scale_attn_by_inverse_layer_idx=True)),
    "linear": rope("linear", factor=3.0),
    "dynamic": rope("dynamic", context=16, factor=3.0),
    "llama3": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=2.0, **SHORT),
    "yarn": rope("yarn", factor=16.0, beta_fast=2.0, beta_slow=0.1, **SHORT),
    "longrope": rope("longrope", short_factor=[1.5] * 8, long_factor=[2.0, 3.0] * 4, **SHORT),
}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("name", MODELS)
def test_float_logits(name, tmp_path):
    reference = save_tiny(tmp_path, MODELS[name][0], **MODELS[name][1])
    np.testing.assert_allclose(
        jquant.load_model(tmp_path).logits(IDS), logits(reference), atol=1e-4
    )


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_and_their_tokenizers(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = "Why is the sky blue? Answer in 20 words, s'il vous plaît."
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    else:
        ids = tokenizer(prompt)["input_ids"]
    lm = jquant.load_model(name)
    np.testing.assert_allclose(lm.logits([ids]), logits(reference, [ids]), atol=1e-3)
    answer = reference.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[
        0, len(ids) :
    ]
    assert lm.generate(prompt, max_new_tokens=8) == tokenizer.decode(
        answer, skip_special_tokens=True
    )


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_quantized_logits_are_those_of_the_dequantized_weights(name, tmp_path):
    reference = save_tiny(tmp_path / "float", MODELS[name][0], **MODELS[name][1])
    lm = jquant.load_model(tmp_path / "float", "int4", precision="exact")
    lm.save(tmp_path / "packed")
    tensors = jquant.load(tmp_path / "packed")
    for key, weight in reference.named_parameters():
        assert isinstance(tensors[key], jquant.QuantArray) == (weight.ndim == 2)
        if weight.ndim == 2:
            values = np.array(jquant.dequantize(tensors[key]))
            assert relative_error(values, weight) < 0.1
            weight.copy_(torch.tensor(values))
    np.testing.assert_allclose(lm.logits(IDS), logits(reference), atol=1e-4)

    reloaded = jquant.load_model(tmp_path / "packed", precision="exact")
    np.testing.assert_array_equal(reloaded.logits(IDS), lm.logits(IDS))
    for options in {}, {"dtype": jnp.bfloat16}:
        ours = jquant.load_model(tmp_path / "packed", **options).logits(IDS)
        assert relative_error(ours, logits(reference)) < 0.05


def test_gpt2s_transposed_weights_are_grouped_along_their_inputs(tmp_path):
    reference = save_tiny(tmp_path, "gpt2")
    block = jquant.load_model(tmp_path, "int4").params["transformer"]["h_0"]["attn"]
    for name in "c_attn", "c_proj":
        want = jquant.quantize(
            getattr(reference.transformer.h[0].attn, name).weight.numpy(), "int4"
        )
        np.testing.assert_array_equal(
            jquant.dequantize(block[name]["kernel"]), jquant.dequantize(want)
        )


@pytest.mark.parametrize("tied", [True, False])
def test_a_bare_scheme_spares_the_head(tied, tmp_path):
    save_tiny(tmp_path / "float", tie_word_embeddings=tied)
    lm = jquant.load_model(tmp_path / "float", "int4")
    lm.save(tmp_path / "packed")
    tensors = jquant.load(tmp_path / "packed")
    wide = [name for name, w in tensors.items() if w.ndim == 2 and w.scheme.format == "int6"]
    assert wide == ["model.embed_tokens.weight" if tied else "lm_head.weight"]
    assert ("lm_head.weight" in tensors) == ("lm_head" in lm.params) == (not tied)
    assert ("tied to model.embed_tokens" in jquant.summary(lm)) == tied


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_plain_transformers_refuses_a_packed_folder(model_type, tmp_path, monkeypatch):
    for registry in "AUTO_QUANTIZER_MAPPING", "AUTO_QUANTIZATION_CONFIG_MAPPING":
        monkeypatch.delitem(
            getattr(transformers.quantizers.auto, registry), "jquant", raising=False
        )
    save_tiny(tmp_path / "float", model_type)
    jquant.load_model(tmp_path / "float", "int4").save(tmp_path / "packed")
    with pytest.raises(RuntimeError, match="mismatched"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")


def test_fused_and_split_files_both_load(tmp_path):
    save_tiny(tmp_path)
    split = jquant.load_model(tmp_path, "int4").logits(IDS)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    for fused, pieces in ("self_attn.qkv", "qkv"), ("mlp.gate_up", ["gate", "up"]):
        prefix = f"model.layers.0.{fused.split('.')[0]}"
        weights = [tensors.pop(f"{prefix}.{piece}_proj.weight") for piece in pieces]
        tensors[f"model.layers.0.{fused}_proj.weight"] = np.concatenate(weights)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(jquant.load_model(tmp_path, "int4").logits(IDS), split)


def test_a_float_table_that_is_only_looked_up_is_not_widened(tmp_path):
    save_tiny(tmp_path).bfloat16().save_pretrained(tmp_path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    lm = jquant.load_model(tmp_path)
    assert lm.params["model"]["embed_tokens"]["embedding"].dtype == jnp.bfloat16
    np.testing.assert_allclose(lm.logits(IDS), logits(reference), atol=1e-4)


def test_an_older_style_of_config(tmp_path):
    reference = save_tiny(tmp_path, **MODELS["linear"][1])
    scaling = {"type": "linear", "factor": 3.0}
    edit_config(
        tmp_path, rope_parameters=None, rope_theta=500, rope_scaling=scaling, torch_dtype="float32"
    )
    np.testing.assert_allclose(
        jquant.load_model(tmp_path).logits(IDS), logits(reference), atol=1e-4
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, r"'gemma' is not supported: [^?]*torch_bridge\.load_model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Classification' is not supported"),
        ({"hidden_act": "mish"}, "hidden_act='mish' is not supported"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope_type='spiral' is not supported"),
        ({"is_causal": False}, "is_causal=False is not supported"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}, "per_layer_config=.* not supported"),
        (
            {"partial_rotary_factor": 0.5, "rope_parameters": {"rope_type": "linear", "factor": 2}},
            "partial_rotary_factor=0.5",
        ),
        ({"hidden_size": "64"}, "hidden_size must be a positive integer"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"intermediate_size": 81}, r"gate_proj.weight: .*\(80, 64\).*\(81, 64\)"),
        ({"tie_word_embeddings": True}, "holds different values"),
        ({"num_hidden_layers": 3}, "lacks 'model.layers.2"),
        ({"num_hidden_layers": 1}, "has 'model.layers.1"),
    ],
)
def test_configs_that_cannot_be_honoured(changes, message, tmp_path):
    save_tiny(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        jquant.load_model(tmp_path)


def test_a_bad_weight_is_named(tmp_path):
    model = save_tiny(tmp_path)
    model.model.layers[1].mlp.up_proj.weight[3, 5] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"model.layers.1.mlp.up_proj.weight: .*nan at \[3, 5\]"):
        jquant.load_model(tmp_path, "int4")


def test_yarn_extends_the_context_and_bookkeeping_keys_are_passed_over():
    config = transformers.Qwen2Config(max_position_embeddings=32768).to_dict()
    assert read_architecture(config | {"organization": "a", "max_seq_len": 9}).context == 32768
    # As Qwen's model cards have users add it.
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert read_architecture(config | {"rope_scaling": scaling}).context == 131072


@pytest.mark.parametrize("model_type", [name for name in NAMES if name != "ministral"])
def test_our_defaults_are_those_of_transformers(model_type):
    full = transformers.AutoConfig.for_model(model_type).to_dict()
    sizes = "vocab_size hidden_size intermediate_size num_attention_heads num_hidden_layers"
    least = {key: full[key] for key in ["model_type", *sizes.split()] if key in full}
    assert read_architecture(least) == read_architecture(full)
