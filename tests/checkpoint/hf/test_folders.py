"""Folders written here from each format's rules, in shapes that the vectors lack."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import jquant
from jquant.checkpoint.reader import Checkpoint
from tests import foreign_checkpoints as foreign
from tests import reference
from tests.foreign_checkpoints import weight, write_folder

E4M3 = ml_dtypes.float8_e4m3fn


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def words(codes, bits):
    stream = reference.write_codes(codes, bits)
    return np.ascontiguousarray(np.pad(stream, [(0, 0), (0, -stream.shape[1] % 4)])).view("<i4")


def integers(rng, bits, outputs, inputs, group, shuffled=False):
    """Codes [out, in], zero points and scales [out, groups], each input's group, and the weight."""
    groups = np.arange(inputs) // (group if group > 0 else inputs)
    groups = rng.permutation(groups) if shuffled else groups
    codes = rng.integers(0, 2**bits, (outputs, inputs))
    zeros = rng.integers(0, 2**bits, (outputs, groups.max() + 1))
    zeros[::3] = 0
    scales = (rng.uniform(0.1, 0.3, zeros.shape) / 2**bits).astype(np.float16)
    value = scales[:, groups].astype(float) * (codes - zeros[:, groups])
    return codes, zeros, scales, groups.astype(np.int32), value


def gptq_layer(rng, name, bits, outputs, inputs, group, version=2, shuffled=False):
    codes, zeros, scales, groups, value = integers(rng, bits, outputs, inputs, group, shuffled)
    qzeros = words((zeros.T - 1) % 8 if (version, bits) == (1, 3) else zeros.T, bits)
    if version == 1 and bits != 3:
        qzeros = qzeros - np.int32({2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits])
    parts = dict(qweight=words(codes, bits).T, qzeros=qzeros, scales=scales.T, g_idx=groups)
    return {f"{name}.{key}": part for key, part in parts.items()}, value


def gptq(**settings):
    return dict(quant_method="gptq", checkpoint_format="gptq_v2", sym=False) | settings


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("group", "shuffled"), [(32, False), (64, True), (-1, False)])
def test_gptq(bits, version, group, shuffled, rng, tmp_path):
    tensors, value = gptq_layer(rng, "layer", bits, 64, 160, group, version, shuffled)
    layout = {1: "gptq", 2: "gptq_v2"}[version]
    write_folder(tmp_path, tensors, gptq(bits=bits, group_size=group, checkpoint_format=layout))
    np.testing.assert_array_equal(weight(tmp_path), value)


def test_gptq_overrides_shards_and_separate_settings(rng, tmp_path):
    layers = {"layers.1.up": (8, 64), "layers.10.up": (4, 32), "x.layers.1.up": (4, 32)}
    made = {name: gptq_layer(rng, name, bits, 32, 128, g) for name, (bits, g) in layers.items()}
    tensors = {key: part for parts, _ in made.values() for key, part in parts.items()}
    del tensors["layers.10.up.g_idx"]
    tensors["skipped.weight"] = reference.normal(4, 4)
    homes = {name: f"part{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({k: v.copy() for k, v in tensors.items() if homes[k] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    rules = {
        "-:skipped": {},
        r"+:layers\.1\.": dict(bits=8, group_size=64),
        r"layers\.1\.up": dict(bits=2),
    }
    (tmp_path / "quantize_config.json").write_text(
        json.dumps(gptq(bits=4, group_size=32, dynamic=rules))
    )
    for name, (_, value) in made.items():
        np.testing.assert_array_equal(weight(tmp_path, f"{name}.weight"), value)
    np.testing.assert_array_equal(Checkpoint(tmp_path)["skipped.weight"], tensors["skipped.weight"])


@pytest.mark.parametrize("model_type", ["qwen2", "gpt2"])
def test_whole_gptq_model_with_biases_and_a_tied_head(model_type, rng, tmp_path):
    model = foreign.tiny_model(tmp_path, model_type, tie_word_embeddings=True)
    tensors = {name: parameter.numpy() for name, parameter in model.named_parameters()}
    for name in [name for name in tensors if name.endswith(("proj.weight", "c_attn.weight"))]:
        layer, target = name.removesuffix(".weight"), tensors.pop(name)
        target = target.T if model_type == "gpt2" else target
        parts, target[...] = gptq_layer(rng, layer, 4, *target.shape, 32, shuffled=True)
        tensors = {f"{layer}.bias": np.zeros(len(target), np.float16)} | tensors | parts
    write_folder(tmp_path, tensors, gptq(bits=4, group_size=32), **model.config.to_diff_dict())
    np.testing.assert_allclose(
        foreign.exact_logits(tmp_path), foreign.torch_logits(model), atol=2e-5
    )


@pytest.mark.parametrize("group", [32, -1])
def test_awq(group, rng, tmp_path):
    codes, zeros, scales, _, value = integers(rng, 4, 24, 96, group)
    order = (np.arange(0, 24, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    parts = dict(qweight=words(codes[order].T, 4), qzeros=words(zeros[order].T, 4), scales=scales.T)
    settings = dict(quant_method="awq", bits=4, group_size=group, version="GEMM")
    write_folder(tmp_path, {f"layer.{key}": part for key, part in parts.items()}, settings)
    np.testing.assert_array_equal(weight(tmp_path), value)


@pytest.mark.parametrize("table", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("shape", "storage"), [((10, 96), ml_dtypes.bfloat16), ((5, 33), np.uint8)]
)
def test_bitsandbytes_blocks_that_cross_rows(table, shape, storage, rng, tmp_path):
    size, values = np.prod(shape), jquant.FORMATS[{"fp4": "bnb_fp4"}.get(table, table)].table
    codes, absmax = rng.integers(0, 16, size + size % 2), rng.random(-(-size // 64), np.float32)
    state = json.dumps(dict(quant_type=table, blocksize=64, shape=shape)).encode()
    tensors = {
        "layer.weight": (16 * codes[::2] + codes[1::2]).astype(np.uint8).view(storage)[:, None],
        "layer.weight.absmax": absmax,
        "layer.weight.quant_map": values,
        f"layer.weight.quant_state.bitsandbytes__{table}": np.frombuffer(state, np.uint8),
    }
    write_folder(tmp_path, tensors, dict(load_in_4bit=True, bnb_4bit_quant_type=table))
    value = values[codes[:size]] * absmax[np.arange(size) // 64]
    np.testing.assert_allclose(weight(tmp_path), value.reshape(shape), atol=2e-7)


def test_compressed_tensors_mixed_groups(rng, tmp_path):
    def group(target, layout, **weights):
        return dict(targets=[target], format=layout, weights=dict(symmetric=False) | weights)

    groups = [
        group("Linear", "pack-quantized", num_bits=3, group_size=32, actorder="group"),
        group("re:b", "int-quantized", num_bits=8, strategy="channel"),
        group("b.named", "float-quantized", type="float", symmetric=True, strategy="tensor"),
    ]
    groups[1]["input_activations"] = dict(num_bits=8, strategy="tensor", dynamic=False)
    codes, zeros, scales, g_idx, packed = integers(rng, 3, 20, 80, 32, shuffled=True)
    tensors = {
        "a.b.weight_packed": words(codes, 3),
        "a.b.weight_zero_point": words(zeros.T, 3).T,
        "a.b.weight_scale": scales,
        "a.b.weight_g_idx": g_idx,
        "a.b.weight_shape": np.array([20, 80]),
    }
    codes, zeros, scales, _, bytewise = integers(rng, 8, 7, 40, -1)
    tensors |= {
        "b.other.weight": (codes - 128).astype(np.int8),
        "b.other.weight_zero_point": (zeros - 128).astype(np.int8),
        "b.other.weight_scale": scales,
        "b.other.input_scale": np.float32([0.25]),
        "b.named.weight": reference.normal(7, 40).astype(E4M3),
        "b.named.weight_scale": np.float32([3]),
    }
    settings = dict(format="mixed-precision", config_groups=dict(zip("xyz", groups, strict=True)))
    write_folder(tmp_path, tensors, dict(quant_method="compressed-tensors", **settings))
    np.testing.assert_array_equal(weight(tmp_path, "a.b.weight"), packed)
    np.testing.assert_array_equal(weight(tmp_path, "b.other.weight"), bytewise)
    floats = 3 * tensors["b.named.weight"].astype(float)
    np.testing.assert_array_equal(weight(tmp_path, "b.named.weight"), floats)
    asked = {"rounding": "int8 per tensor, static", "input_scale": [0.25]}
    assert Checkpoint(tmp_path).activations == {"b.other": asked}
    assert len(Checkpoint(tmp_path)) == 3


@pytest.mark.parametrize("exponents", [False, True])
def test_block_fp8_with_partial_tiles(exponents, rng, tmp_path):
    codes, powers = reference.normal(70, 200).astype(E4M3), rng.integers(-9, 2, (3, 2))
    scales = (powers + 127).astype(np.uint8) if exponents else np.float32(2.0**powers)
    settings = dict(quant_method="fp8", weight_block_size=[32, 128], scale_fmt="ue8m0")
    write_folder(tmp_path, {"layer.weight": codes, "layer.weight_scale_inv": scales}, settings)
    value = codes.astype(float) * np.kron(2.0**powers, np.ones((32, 128)))[:70, :200]
    np.testing.assert_array_equal(weight(tmp_path), value)


def test_reordering_a_large_layer_never_unpacks_it_whole(rng, tmp_path):
    tensors = {
        "layer.qweight": rng.integers(-(2**31), 2**31, (512, 4096), np.int32),
        "layer.qzeros": np.zeros((32, 512), np.int32),
        "layer.scales": np.ones((32, 4096), np.float16),
        "layer.g_idx": rng.permutation(4096).astype(np.int32) // 128,
    }
    checkpoint = Checkpoint(write_folder(tmp_path, tensors, gptq(bits=4, group_size=128)))
    tracemalloc.start()
    size = checkpoint["layer.weight"].nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - size <= size / 2
