import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from jquant import QuantConfig
from jquant.config.assign import Layer, assign

INT4 = dict(num_bits=4, group_size=64, group_dim=1, symmetric=False)


def post_init(**keys):
    return {"train_batch_size": 8, "weight_quantization": {"post_init_quant": keys}}


def scheme(config, name="layers.0.mlp.up_proj", kind="linear"):
    found = QuantConfig.from_dict(config).scheme_for(name, kind)
    return found and str(found)


@pytest.mark.parametrize(
    ("config", "want"),
    [
        ({"bits": 4}, "fp4-g512-sym"),
        ({"Bits": "6", "group_size": 128.0}, "fp6-g128-sym"),
        ({"bits": 8, "quant_method": "DeepSpeedFP"}, "ds_fp8-g512-sym"),
        ({"model_type": "llama", "quantization_config": {"bits": 12}}, "fp12-g512-sym"),
    ],
)
def test_deepspeed_fp_takes_linear_layers_only(config, want):
    assert scheme(config) == want
    assert scheme(config, "embed_tokens", "embedding") is None


def test_post_init_keys_are_substrings():
    config = post_init(**{"layers.1": INT4, "embed": INT4 | {"num_bits": "8", "group_dim": 0}})
    assert scheme(config, "layers.10.fc") == scheme(config, "layers_1.fc") == "int4-g64-asym"
    assert scheme(config, "model.embed_tokens", "embedding") == "int8-b1x64-asym"
    assert scheme(config, "layers.2.fc") is None
    assert scheme(post_init(up=INT4 | {"symmetric": "true"})) == "int4-g64-sym"
    with pytest.raises(ValueError, match=r"up_proj matches both 'mlp' and 'proj'"):
        scheme(post_init(mlp=INT4, proj=INT4))


def test_quantized_initialization_takes_every_layer():
    config = {"weight_quantization": {"quantized_initialization": INT4}}
    assert scheme(config) == scheme(config, "table", "embedding") == "int4-g64-asym"


def test_a_foreign_key_that_matches_nothing_only_warns():
    config = QuantConfig.from_dict(post_init(fc1=INT4, fc3=INT4))
    with pytest.warns(UserWarning, match="'fc3' matches no linear layer or embedding"):
        schemes = assign(config, [Layer("fc1", "linear"), Layer("fc2", "linear")])
    assert [name for name in schemes if schemes[name]] == ["fc1"]


@pytest.mark.parametrize(
    "config",
    [
        {"weight_quantize_algo": {"nf4": [r"layers\.\d+\.mlp"]}},
        {"rules": [{"match": "layers.*.mlp", "scheme": "nf4"}]},
    ],
)
def test_a_pattern_for_numbered_layers_takes_a_whole_stack(config):
    schemes = assign(QuantConfig.from_dict(config), [Layer("layers.mlp", "linear", stack=3)])
    assert schemes["layers.mlp"].format == "nf4"


@pytest.mark.parametrize(
    "config",
    [
        {"bits": 6},
        post_init(up=INT4),
        {"weight_quantize_algo": "fp4"},
        {"rules": [{"match": "*", "scheme": "nf4", "double_quant": True}]},
    ],
)
@pytest.mark.parametrize("name", ["quant_config.json", "quantize_config.json", "config.json"])
def test_files_and_folders(tmp_path, config, name):
    want = QuantConfig.from_dict(config)
    saved = {"quantization_config": want.to_dict()} if name == "config.json" else want.to_dict()
    (tmp_path / name).write_text(json.dumps(saved), encoding="utf-16")
    assert QuantConfig.from_file(tmp_path) == QuantConfig.from_file(tmp_path / name) == want


def test_gptq_is_told_by_its_tensors(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none of quant_config\.json"):
        QuantConfig.from_file(tmp_path)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    save_file({"fc.weight": np.zeros(1)}, tmp_path / "model.safetensors")
    assert QuantConfig.from_file(tmp_path).scheme_for("fc").format == "fp4"
    save_file({"fc.qweight": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="GPTQ"):
        QuantConfig.from_file(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bits": 4, "desc_act": False}, "GPTQ.*jquant.load"),
        ({"bits": 4, "sym": True}, "GPTQ"),
        ({"bits": 4, "quant_method": "gptq"}, "GPTQ"),
        ({"bits": 4, "quant_method": "awq"}, "'awq' has quantized already"),
        ({"bits": 5}, r"must be one of \[4, 6, 8, 12\]"),
        ({"bits": True}, "must be a number"),
        ({"bits": 4, "group_size": 0}, "1 or more"),
        ({"bits": 4, "groupsize": 64}, "Did you mean 'group_size'"),
        ({"bit": 4}, "Did you mean 'bits'"),
        ({"rule": []}, "Did you mean 'rules'"),
        (post_init(), "quantizes nothing"),
        (post_init(fc={"num_bits": 4}), "'fc': the key 'group_size' is missing"),
        (post_init(fc=INT4 | {"group_dim": -1}), "'group_dim' is -1"),
        (post_init(fc=INT4 | {"symmetric": "maybe"}), "true or false"),
        ({"weight_quantization": {"post_init": {}}}, "Did you mean 'post_init_quant'"),
        ({"rules": [{"match": "*", "scheme": "nvfp4", "double_quant": True}]}, "8 bits already"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises(ValueError, match=message):
        QuantConfig.from_dict(config)
