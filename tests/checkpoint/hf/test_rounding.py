"""Imported checkpoints with `activations=True`, and exports of what they cannot hold."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import jquant
import torch_bridge
from jquant.checkpoint.reader import Checkpoint
from tests.architectures.listed import fields_of
from tests.foreign_checkpoints import altered, run, tiny_model, vector, write_folder
from tests.inputs_reference import config_of
from tests.tiny_models import save_tiny

K_PROJ = "model.layers.0.self_attn.k_proj"
STATIC = dict(num_bits=8, strategy="tensor", dynamic=False)


@pytest.mark.parametrize(
    ("name", "share"), [("ct-fp8-dynamic", 1e-3), ("ct-w8a8-int", 0.5), ("bnb-int8", 0.9)]
)
def test_logits_come_near_the_writers_own(name, share):
    """Nearer than with float activations. bitsandbytes works in float16, which moves some codes."""
    expected = load_file(vector(name) / "expected.safetensors")
    model = torch_bridge.load_model(vector(name), activations=True, precision="exact")
    logits = model(torch.tensor(expected["input_ids"]).long()).logits.detach().numpy()
    ours, floats = (
        np.abs(x - expected["logits_native"]).mean() for x in (logits, expected["logits"])
    )
    assert ours < share * floats


def static_source(folder, inputs=STATIC, scale=0.02):
    groups = json.loads((vector("ct-w4a16-asym") / "config.json").read_text())
    groups = groups["quantization_config"]["config_groups"]
    groups["group_0"]["input_activations"] = inputs
    cache = STATIC | {"type": "float"}
    altered("ct-w4a16-asym", folder, config_groups=groups, kv_cache_scheme=cache)
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    layers = [key.removesuffix(".weight_packed") for key in tensors if key.endswith("_packed")]
    scales = {f"{layer}.input_scale": scale for layer in layers if scale}
    scales |= {"model.layers.0.self_attn.k_scale": 0.5, "model.layers.0.self_attn.v_scale": 0.25}
    tensors |= {key: np.float32([value]) for key, value in scales.items()}
    return write_folder(folder, tensors, config.pop("quantization_config"), **config)


def test_the_scales_of_experts_follow_them_into_a_stack(tmp_path):
    save_tiny(tmp_path, **fields_of("qwen3_moe") | dict(num_hidden_layers=1))
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}_scale"] = np.float32(1)
        tensors[name.replace("weight", "input_scale")] = np.float32(1 + int(name.split(".")[-3]))
    config = json.loads((tmp_path / "config.json").read_text())
    write_folder(tmp_path, tensors, dict(quant_method="modelopt", quant_algo="FP8"), **config)
    jquant.load_model(tmp_path).save(tmp_path / "waiting")
    jquant.load_model(tmp_path / "waiting", activations=True).save(tmp_path / "rounded")
    stack = Checkpoint(tmp_path / "rounded")["model.layers.0.mlp.experts.down_proj"]
    assert stack.parts["input_peak"].ravel().tolist() == [448, 896, 1344, 1792]


def test_static_scales_wait_in_a_saved_model_until_they_are_asked_for(tmp_path):
    jquant.load_model(static_source(tmp_path / "source")).save(tmp_path / "waiting")
    assert Checkpoint(tmp_path / "waiting").kv_cache is None
    jquant.load_model(tmp_path / "waiting", activations=True).save(tmp_path / "rounded")
    rounded = Checkpoint(tmp_path / "rounded")
    assert (rounded.activations, rounded.kv_cache.peaks) == ({}, (((224,), (112,)),))
    q = jquant.load(tmp_path / "rounded")[f"{K_PROJ}.weight"].T.astype(np.float32)
    x = np.linspace(-3, 3, q.shape[0], dtype=np.float32)
    want = np.rint(x / 0.02).clip(-128, 127) * 0.02 @ np.float64(jquant.dequantize(q))
    np.testing.assert_allclose(x @ q, want, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": STATIC | {"symmetric": False}}, "asymmetric, static'.*Leave out activations"),
        ({"inputs": STATIC | {"num_bits": 4}}, "int4 per tensor"),
        ({"scale": None}, "down_proj: static activations need one input_scale"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        jquant.load_model(static_source(tmp_path, **options), activations=True)


def test_a_checkpoint_that_asks_for_nothing():
    with pytest.raises(ValueError, match="asks for no rounding"):
        jquant.load_model(vector("ct-w4a16-asym"), activations=True)


@pytest.mark.parametrize(
    ("target", "config", "message"),
    [
        ("gguf", config_of({"hadamard": 32}, "int8"), "has activations (rotated in blocks of 32)"),
        ("compressed-tensors", {"kv_cache": "fp8"}, "the KV cache is in fp8 per token"),
    ],
)
def test_exports_refuse_them(tmp_path, capsys, target, config, message):
    tiny_model(tmp_path / "float")
    options = "--to", target, "--quant", json.dumps(config)
    code, printed = run(capsys, "convert", tmp_path / "float", tmp_path / "out", *options)
    assert code == 1
    assert message in " ".join(printed.split())
