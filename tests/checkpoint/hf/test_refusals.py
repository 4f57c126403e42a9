"""Layouts that jquant does not read, and folders whose config and tensors disagree."""

import numpy as np
import pytest

from jquant.checkpoint import safetensors_files
from tests.foreign_checkpoints import altered, read_all, run, vector, write_folder

GPTQ, AWQ, BNB, CT = "gptq-2bit-asym", "awq-gemm-g64", "bnb-nf4-dq", "ct-w4a16-asym"


def groups(targets=("Linear",), **changes):
    weights = dict(num_bits=4, group_size=32, symmetric=False) | changes
    return dict(config_groups={"only": dict(targets=targets, weights=weights)})


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        (GPTQ, dict(checkpoint_format="marlin"), "'marlin' layout"),
        (GPTQ, dict(is_marlin_format=True), "'marlin' layout"),
        (GPTQ, dict(format="bitblas"), "'bitblas' layout"),
        (GPTQ, dict(pack_dtype="int16"), "pack_dtype='int16'"),
        (GPTQ, dict(rotation="hadamard"), "rotation='hadamard'"),
        (GPTQ, dict(bits=5), "bits=5"),
        (GPTQ, dict(quant_method="hqq"), "'hqq'"),
        (GPTQ, dict(dynamic={"(": {}}), "not a regular expression"),
        (AWQ, dict(version="gemv"), "'gemv' layout"),
        (AWQ, dict(bits=8), "bits=8"),
        (CT, dict(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (CT, dict(transform_config={"config_groups": {"R1": {}}}), "rotations"),
        (CT, dict(format="marlin-24"), "'marlin-24'"),
        (CT, groups(type="float", num_bits=6), "num_bits=6"),
        (GPTQ, dict(bits=4), r"qweight' is int32\[16, 128\].*disagree"),
        (GPTQ, dict(group_size=64), "qzeros.*disagree"),
        (GPTQ, dict(sym=True), "symmetric, but it has a zero point"),
        (
            GPTQ,
            dict(quant_method="awq", bits=4, format="gemm", checkpoint_format="gemm"),
            "disagree",
        ),
        (GPTQ, dict(quant_method="fp8"), "qweight' is part of a quantized layer"),
        (AWQ, dict(group_size=32), "qzeros.*disagree"),
        (BNB, dict(bnb_4bit_quant_type="fp4"), "bitsandbytes__fp4' is missing"),
        (BNB, dict(bnb_4bit_use_double_quant=False), "absmax' is uint8"),
        (BNB, dict(load_in_8bit=True), "exactly one"),
        (CT, groups(num_bits=8), "weight_packed.*disagree"),
        (CT, groups(symmetric=True), "symmetric, but it has a zero point"),
        (CT, groups(actorder="group"), "weight_g_idx' is missing"),
        (CT, groups(targets=["re:.*mlp"]), "no config group targets it"),
        (CT, groups(type="float", num_bits=8, symmetric=True), "cannot hold"),
        (GPTQ, dict(without="k_proj.scales"), "k_proj.scales' is missing"),
        (AWQ, dict(without="k_proj.qweight"), "k_proj.qweight' is missing"),
        (BNB, dict(without="k_proj.weight.nested_absmax"), "nested_absmax' is missing"),
        (CT, dict(without="k_proj.weight_zero_point"), "zero_point' is missing"),
        ("gptoss-mxfp4", dict(without="down_proj_scales"), "down_proj_scales' is missing"),
        (AWQ, dict(without=("qweight", "qzeros", "scales")), "no tensor is quantized"),
    ],
)
def test_refused(name, changes, words, tmp_path):
    folder = altered(name, tmp_path, **changes)
    with pytest.raises(ValueError, match=words):
        read_all(folder)


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [("g_idx", 0, "does not put 32 inputs in each group"), ("scales", np.nan, "NaN")],
)
def test_bad_values_name_their_tensor(part, value, words, tmp_path):
    tensors = {
        name: entry.read() for name, entry in safetensors_files.scan(vector(GPTQ))[0].items()
    }
    tensors[f"model.layers.0.mlp.up_proj.{part}"][-1] = value
    write_folder(tmp_path, tensors, dict(quant_method="gptq", bits=2, group_size=32))
    with pytest.raises(ValueError, match=f"up_proj.weight.*{words}"):
        read_all(tmp_path)


def test_codes_without_a_config_or_a_scale(tmp_path):
    codes = np.ones((4, 32), np.int8)
    write_folder(tmp_path, {"a.weight": codes, "a.SCB": np.ones(4, np.float32)}, None)
    with pytest.raises(ValueError, match="no quantization_config"):
        read_all(tmp_path)
    write_folder(tmp_path, {"a.weight": codes}, dict(load_in_8bit=True))
    with pytest.raises(ValueError, match="scale is missing"):
        read_all(tmp_path)


def test_mlxs_words_without_their_scales(tmp_path):
    write_folder(tmp_path, {"a.weight": np.ones((4, 8), np.uint32)}, dict(quant_method="mlx"))
    with pytest.raises(ValueError, match=r"'a\.weight' holds uint32 codes, but their scale is"):
        read_all(tmp_path)


def test_mlxs_settings_that_fit_the_tensors_but_not_the_model(tmp_path):
    grid = np.ones((8, 2), np.float16)
    parts = dict(weight=np.ones((8, 16), np.uint32), scales=grid, biases=grid)
    tensors = {f"model.embed_tokens.{name}": part for name, part in parts.items()}
    model = dict(model_type="llama", vocab_size=8, hidden_size=128, intermediate_size=32)
    model |= dict(num_attention_heads=2, num_hidden_layers=1)
    write_folder(tmp_path, tensors, dict(quant_method="mlx", bits=4, group_size=64), **model)
    assert read_all(tmp_path)["model.embed_tokens.weight"].shape == (8, 128)
    write_folder(tmp_path, tensors, dict(quant_method="mlx", bits=8, group_size=32), **model)
    with pytest.raises(ValueError, match=r"bits=8 and group_size=32, .* has 64 inputs, where"):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "quant_algo=None"),
        (
            dict(quant_algo="MIXED_PRECISION", quantized_layers={"b": {"quant_algo": "FP8"}}),
            "'a' is quantized, but not in quantized_layers",
        ),
    ],
)
def test_a_layer_with_no_algorithm(settings, words, tmp_path):
    tensors = {"a.weight": np.ones((4, 32), np.uint8), "a.weight_scale": np.ones(1, np.float32)}
    write_folder(tmp_path, tensors, dict(quant_method="modelopt", **settings))
    with pytest.raises(ValueError, match=words):
        read_all(tmp_path)


def test_command_line_reports_a_refusal(tmp_path, capsys):
    code, printed = run(capsys, "inspect", altered(AWQ, tmp_path, version="marlin"))
    assert code == 1
    assert "'marlin' layout" in printed
