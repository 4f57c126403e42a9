"""Exports as vLLM reads them: q, k and v are one matrix, and so are gate and up."""

import warnings

import numpy as np
import pytest
from safetensors.torch import load_file

import jquant
from jquant.array import to_plain
from jquant.interop import compressed_tensors
from tests.foreign_checkpoints import tiny_model
from tests.reference import normal, relative_error

E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
FILES = {"config.json": b"{}"}


def fused(folder, layers):
    """Each layer's weight, decoded with the one global scale that vLLM keeps."""
    tensors = load_file(folder / "model.safetensors")
    divisor = max(tensors[f"{layer}.weight_global_scale"].item() for layer in layers)
    for layer in layers:
        pairs = tensors[f"{layer}.weight_packed"].numpy()
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)
        scale = tensors[f"{layer}.weight_scale"].float().numpy()
        yield E2M1[codes] * scale.repeat(16, 1) / divisor


def nvfp4(w):
    return jquant.quantize(w, "nvfp4", axis=-1)


@pytest.mark.filterwarnings("error")
def test_floats_are_rounded_only_once(tmp_path):
    model = tiny_model(tmp_path / "float", num_key_value_heads=2)
    block = model.model.layers[0]
    block.self_attn.q_proj.weight *= 13
    block.self_attn.v_proj.weight *= 0.07
    model.save_pretrained(tmp_path / "float")
    config = {"rules": [{"match": "*.[qkv]_proj", "scheme": "nvfp4"}]}
    compressed_tensors.export(str(tmp_path / "float"), tmp_path / "out", config)
    layers = [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]
    for layer, found in zip(layers, fused(tmp_path / "out", layers), strict=True):
        w = model.get_submodule(layer).weight.numpy()
        # A second rounding would add 4%.
        assert relative_error(found, w) < 1.02 * relative_error(jquant.dequantize(nvfp4(w)), w)


@pytest.mark.parametrize(
    "names", [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("e.7.w1", "e.7.w3")]
)
@pytest.mark.parametrize("ratio", [0.25, 0.3])
def test_packed_layers_keep_their_codes(names, ratio, tmp_path):
    w = normal(64, 64)
    weights = {name: nvfp4(np.roll(w, i) * ratio**i) for i, name in enumerate(names)}
    tensors = {f"{name}.weight": to_plain(q) for name, q in weights.items()}
    with warnings.catch_warnings(record=True, action="always") as caught:
        compressed_tensors.write(tmp_path / "out", tensors, FILES)
    pairs = zip(fused(tmp_path / "out", names), weights.values(), strict=True)
    errors = [relative_error(found, jquant.dequantize(q)) for found, q in pairs]
    assert min(errors) < 1e-6
    # Block scales have three bits of mantissa, and powers of two leave those alone.
    assert max(errors) < (1e-6 if ratio == 0.25 else 2**-4)
    assert ["share a global scale" in str(w.message) for w in caught] == [True] * (ratio == 0.3)


def test_fused_layers_of_two_schemes_get_a_warning(tmp_path):
    tensors = {
        "gate_proj.weight": to_plain(nvfp4(normal(64, 64))),
        "up_proj.weight": normal(32, 64),
    }
    with pytest.warns(UserWarning, match="gate_proj.weight and up_proj.weight differ.*vLLM"):
        compressed_tensors.write(tmp_path / "out", tensors, FILES)
