"""What real config.json and GGUF files hold beyond the usual keys."""

import json
import math
import warnings

import gguf
import pytest
import transformers

import jquant
import torch_bridge
from jquant.architectures.registry import read_architecture
from jquant.checkpoint.gguf.config import to_config
from jquant.interop.gguf.metadata import from_config
from tests.reference import relative_error
from tests.tiny_models import IDS, logits, save_tiny

YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
ALTERNATING = ["full_attention", "sliding_attention"]
SIZES = dict(vocab_size=8, hidden_size=32, intermediate_size=8, num_attention_heads=2)
SIZES |= dict(num_key_value_heads=2, num_hidden_layers=2, max_position_embeddings=64)


def changed(folder, model_type, **changes):
    """Saves a tiny model with these keys in its file, and gives transformers' logits for that."""
    save_tiny(folder, model_type, head_dim=16)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return logits(transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        # DeepSeek-R1-0528-Qwen3-8B
        ("qwen3", dict(rope_parameters=YARN | {"attn_factor": 0.878}), "attn_factor=0.878"),
        # Pygmalion's, and switches of other architectures that conversions leave behind
        (
            "llama",
            dict(badwordsids=[[0]], attn_logit_softcapping=0.5, rope_interleaved=True)
            | dict(sliding_window=4, partial_rotary_factor=0.5),
            "badwordsids.*softcapping.*interleaved.*sliding_window.*partial_rotary_factor",
        ),
    ],
)
def test_a_key_that_transformers_ignores_gets_one_warning(model_type, changes, named, tmp_path):
    expected = changed(tmp_path, model_type, **changes)
    with pytest.warns(UserWarning, match=named):
        lm = jquant.load_model(tmp_path)
    with warnings.catch_warnings(action="error"):
        read_architecture(json.loads((tmp_path / "config.json").read_text()))
    assert relative_error(lm.logits(IDS), expected) < 1e-5


def test_mistrals_layer_types_choose_each_layers_window(tmp_path):
    everywhere = changed(tmp_path, "mistral", sliding_window=4)
    expected = changed(tmp_path, "mistral", sliding_window=4, layer_types=ALTERNATING)
    assert relative_error(everywhere, expected) > 0.01
    assert relative_error(jquant.load_model(tmp_path).logits(IDS), expected) < 1e-5
    assert relative_error(logits(model := torch_bridge.load_model(tmp_path)), expected) < 1e-5
    assert read_architecture(json.loads(model.config.to_json_string())).windows == (None, 4)


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", dict(architectures=["LLaMAForCausalLM"], max_sequence_length=2048)),
        ("llama", dict(is_llama_config=True, rope_interleaved=False, pretraining_tp=2)),
        ("llama", dict(unsloth_fixed=True, partial_rotary_factor=1.0, per_layer_config={})),
        ("llama", dict(max_position_embeddings=64.0, quantization_config={}, pruned_heads={})),
        ("qwen2", dict(use_mrope=False, use_sliding_window=False, sliding_window=0)),
        ("qwen3", dict(layer_types=["full_attention"] * 2, sliding_window=None)),
    ],
)
def test_bookkeeping_changes_nothing_and_is_not_mentioned(model_type, keys):
    plain = SIZES | {"model_type": model_type}
    with warnings.catch_warnings(action="error"):
        assert read_architecture(plain | keys) == read_architecture(plain)


def from_gguf(keys):
    sizes = dict(block_count=2, context_length=64, embedding_length=32, feed_forward_length=8)
    keys = sizes | {"attention.head_count": 2} | keys
    metadata = {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in keys.items()}
    return read_architecture(to_config(metadata, [], 8, {}))


def from_json(**scaling):
    return read_architecture(SIZES | {"model_type": "llama", "rope_scaling": scaling})


def scaling_keys(**keys):
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("keys", "scaling", "gain"),
    [
        (dict(type="yarn", factor=4.0, original_context_length=16), YARN, 1 + 0.1 * math.log(4)),
        (dict(type="linear", factor=2.0), dict(rope_type="linear", factor=2.0), 1),
        ({}, {}, 1),
    ],
)
def test_ggufs_attn_factor_multiplies_the_gain_as_in_llama_cpp(keys, scaling, gain):
    rope = from_gguf(scaling_keys(attn_factor=0.75, **keys)).rope
    assert rope.gain == pytest.approx(0.75 * gain)
    assert rope.frequencies == from_json(**scaling).rope.frequencies
    assert rope.long_frequencies in (None, rope.frequencies)


def test_gguf_keys_that_llama_cpp_passes_over():
    keys = scaling_keys(type="yarn", factor=4.0, original_context_length=16, yarn_beta_fast=2.0)
    keys |= scaling_keys(yarn_attn_factor=0.875, yarn_ext_factor=1.0) | {"pooling_type": 3}
    with pytest.warns(UserWarning, match="yarn_attn_factor=0.875, llama.pooling_type=3"):
        assert from_gguf(keys).rope == from_json(beta_fast=2.0, **YARN).rope
    with pytest.raises(ValueError, match=r"attention\.causal=False is not supported"):
        from_gguf({"attention.causal": False})


@pytest.mark.filterwarnings("ignore:.*attn_factor")
@pytest.mark.parametrize(
    ("extra", "factor"),
    [({"attn_factor": 0.878}, None), ({"attention_factor": 1.0}, 1 / (1 + 0.1 * math.log(4)))],
)
def test_a_gguf_export_keeps_yarns_gain(extra, factor):
    config = SIZES | {"model_type": "qwen3", "rope_scaling": YARN | extra}
    keys = from_config(config, read_architecture(config))[1]
    assert keys["rope.scaling.factor"] == 4
    assert keys.get(gguf.Keys.Rope.SCALING_ATTN_FACTOR[len("{arch}.") :]) == pytest.approx(factor)
