"""The quantization blocks of published checkpoints and of real writers, each on a small layer.

Lists of skipped layers are cut short, and groups are smaller.
"""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from safetensors.numpy import save_file

import jquant
from jquant.checkpoint.reader import Checkpoint
from tests.foreign_checkpoints import weight, write_folder

RNG = np.random.default_rng(0)
OUT, IN = 16, 256
E4M3 = ml_dtypes.float8_e4m3fn
CODES, ZEROS = RNG.integers(0, 16, (OUT, IN)), RNG.integers(1, 16, (OUT, IN // 32))
FLOATS = RNG.normal(size=(OUT, IN)).astype(np.float32)


def scales(*shape, dtype=np.float32):
    return (1 + np.arange(np.prod(shape, dtype=int)) % 7 / 8).reshape(shape).astype(dtype)


def spread(grid):
    grid = np.asarray(grid, np.float64).reshape(len(np.atleast_1d(grid)), -1)
    return grid.repeat(-(-OUT // len(grid)), 0)[:OUT].repeat(IN // grid.shape[1], 1)


def words(codes, order=range(8)):
    return sum(codes[:, o::8].astype("u4") << np.uint32(4 * i) for i, o in enumerate(order)).view(
        "i4"
    )


def gptq(version, symmetric):
    zeros, scale = np.full_like(ZEROS, 8) if symmetric else ZEROS, scales(*ZEROS.shape, dtype="f2")
    parts = dict(qweight=words(CODES).T, qzeros=words(zeros.T - (version == 1)), scales=scale.T)
    return parts, (CODES - spread(zeros)) * spread(scale)


def awq():
    order, (parts, value) = [0, 2, 4, 6, 1, 3, 5, 7], gptq(2, False)
    return parts | dict(qweight=words(CODES.T, order), qzeros=words(ZEROS.T, order)), value


def packed(**more):
    parts = dict(weight_packed=words(CODES), weight_scale=scales(*ZEROS.shape), **more)
    return parts | dict(weight_shape=np.array([OUT, IN])), (CODES - 8) * spread(
        scales(*ZEROS.shape)
    )


def fp8(*grid, name="weight_scale", dtype=E4M3, **more):
    codes = FLOATS.astype(dtype)
    return {"weight": codes, name: scales(*grid), **more}, codes.astype("f8") * spread(
        scales(*grid)
    )


def mxfp8(name="weight_scale"):
    parts = {"weight": FLOATS.astype(E4M3), name: (120 + ZEROS).astype(np.uint8)}
    return parts, parts["weight"].astype("f8") * spread(2.0 ** (ZEROS - 7))


def nvfp4(**more):
    table = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    scale = scales(OUT, IN // 16, dtype=E4M3)
    parts = dict(weight=words(CODES).view("u1"), weight_scale=scale, weight_scale_2=np.float32(0.3))
    value = table[CODES] * spread(scale) * np.float32(0.3) * more.get("pre_quant_scale", 1)
    return parts | dict(input_scale=np.float32(2), **more), value


def int8():
    parts = dict(weight=(CODES - 8).astype("i1"), SCB=127 * scales(OUT))
    return parts, (CODES - 8) * spread(scales(OUT))


def compressed(layout="pack-quantized", weights=None, **more):
    weights = weights or dict(num_bits=4, type="int", strategy="group", group_size=32)
    groups = {"group_0": dict(targets=["Linear"], weights=weights, input_activations=None)}
    return dict(quant_method="compressed-tensors", format=layout, config_groups=groups) | more


def rotation(*places):
    return {
        "config_groups": {"R": {"type": "hadamard", "apply": [{"location": p} for p in places]}}
    }


FP8 = dict(num_bits=8, type="float")
DENSE = dict(format="dense", global_sparsity=0.143, sparsity_structure="unstructured")
BLOCK = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
GPTQ = dict(bits=4, group_size=32, damp_percent=0.01, desc_act=False, sym=True)
ROUND = dict(quant_method="auto-round", bits=4, group_size=32, sym=False, data_type="int")
ROUND |= dict(extra_config={"lm_head": {"bits": 16, "data_type": "float"}})
OPT = dict(quant_method="modelopt", producer={"name": "modelopt"})
INVERSE = fp8(1, 2, name="weight_scale_inv")
BLOCKS = {
    "Qwen3-FP8": (BLOCK | dict(fmt="e4m3"), INVERSE),
    "MiniMax-M2": (BLOCK | dict(fmt="float8_e4m3fn"), INVERSE),
    "DeepSeek-V4-FP8": (BLOCK | dict(fmt="e4m3", scale_fmt="ue8m0"), INVERSE),
    "fp8, transformers' default block": (dict(quant_method="fp8"), INVERSE),
    "fp8 by channel": (BLOCK | dict(weight_block_size=None), fp8(OUT, 1)),
    "fp8, e5m2": (dict(quant_method="fp8", fmt="e5m2"), fp8(dtype=ml_dtypes.float8_e5m2)),
    "fbgemm": (dict(quant_method="fbgemm_fp8", activation_scale_ub=1200.0), fp8(OUT, 1)),
    "mxfp8": (dict(quant_method="mxfp8"), mxfp8("weight_scale_inv")),
    "Qwen3-32B static": (dict(quant_algo="FP8", kv_cache_scheme="FP8"), fp8(input_scale=scales())),
    "GLM-5.1-NVFP4": (OPT | dict(quant_algo="NVFP4", kv_cache_scheme=FP8), nvfp4()),
    "NVFP4 with AWQ": (OPT | dict(quant_algo="NVFP4_AWQ"), nvfp4(pre_quant_scale=scales(IN))),
    "modelopt by channel": (OPT | dict(quant_algo="FP8_PER_CHANNEL_PER_TOKEN"), fp8(OUT)),
    "modelopt in blocks": (OPT | dict(quant_algo="FP8_PB_WO"), fp8(1, 1, 2, 1)),
    "MiniMax-M3-NVFP4": (
        OPT | dict(quant_algo="MIXED_PRECISION", quantized_layers={"mlp": {"quant_algo": "MXFP8"}}),
        mxfp8(),
    ),
    "dense sparsity": (compressed(sparsity_config=DENSE), packed()),
    "empty notes": (compressed(sparsity_config={}, transform_config={}), packed()),
    "SpinQuant R1": (compressed(transform_config=rotation("weight_input")), packed()),
    "underscore": (compressed(quant_method="compressed_tensors"), packed()),
    "unfilled g_idx": (compressed(), packed(weight_g_idx=np.full(IN, -1, "i4"))),
    "mixed": (compressed("mixed-precision"), packed()),
    "fp8 zero points": (
        compressed("naive-quantized", FP8),
        fp8(1, weight_zero_point=np.zeros(1, E4M3)),
    ),
    "block in words": (
        compressed("float-quantized", FP8 | dict(strategy="block", block_structure="128x128")),
        fp8(1, 2),
    ),
    "llm-compressor's mxfp8": (compressed("mxfp8-quantized", FP8 | dict(group_size=32)), mxfp8()),
    "GPTQ, unnamed": (GPTQ, gptq(1, True)),
    "GPTQ, a float layer": (GPTQ | dict(dynamic={"+:.*up_proj": {"bits": 16}}), gptq(1, True)),
    "AutoRound": (ROUND | dict(sym=True, packing_format="auto_round:auto_gptq"), gptq(1, True)),
    "AutoRound, asymmetric": (ROUND | dict(packing_format="auto_round"), gptq(2, False)),
    "AutoRound as AWQ": (ROUND | dict(packing_format="auto_round:auto_awq"), awq()),
    "AutoRound, early": (
        ROUND | dict(quant_method="intel/auto-round", backend="auto_round:gptq:exllamav2"),
        gptq(1, False),
    ),
    **{
        f"AutoRound, with {key}": (
            ROUND | dict(bits=2, extra_config={key: {"bits": 4}}),
            gptq(1, False),
        )
        for key in ("mlp.down_proj", "down_proj", ".*down")
    },
    "AWQ for ExLlama": (dict(quant_method="awq", group_size=32, version="exllama"), awq()),
    "bitsandbytes": (dict(quant_method="bitsandbytes", _load_in_8bit=True), int8()),
}


def read(folder, config, layer, **files):
    parts = {f"mlp.down_proj.{name}": np.array(part, order="C") for name, part in layer[0].items()}
    save_file(parts, folder / "model.safetensors")
    for name, fields in (files | {"config": config}).items():
        (folder / f"{name}.json").write_text(json.dumps(fields))
    return jquant.load(folder)["mlp.down_proj.weight"]


def check(found, layer):
    np.testing.assert_allclose(jquant.dequantize(found), layer[1], rtol=3e-7)


@pytest.mark.filterwarnings("ignore:.*activations")
@pytest.mark.parametrize("name", BLOCKS)
def test_a_real_block(name, tmp_path):
    block, layer = BLOCKS[name]
    check(read(tmp_path, {"quantization_config": block}, layer), layer)


NESTED = {"quantization_config": compressed(quant_method="sparseml"), "sparsity_config": DENSE}


@pytest.mark.parametrize(
    ("config", "files", "layer"),
    [
        ({"compression_config": compressed(sparsity_config=DENSE)}, {}, packed()),
        ({"compression_config": NESTED}, {}, packed()),
        ({"text_config": {"quantization_config": compressed()}}, {}, packed()),
        ({}, {"quant_config": dict(w_bit=4, q_group_size=32, version="GEMM")}, awq()),
        ({}, {"quantize_config": dict(quant_method="awq", bits=4, group_size=32)}, awq()),
        ({}, {"hf_quant_config": {"quantization": {"quant_algo": "FP8"}}}, fp8()),
    ],
)
def test_a_block_in_another_place(config, files, layer, tmp_path):
    check(read(tmp_path, config, layer, **files), layer)
    assert "compress" not in json.dumps(Checkpoint(tmp_path).config)


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"quantization_config": {}}, {}),
        ({"compression_config": {"sparsity_config": DENSE}}, {}),
        (
            {"quantization_config": dict(quant_method="compressed-tensors", sparsity_config=DENSE)},
            {},
        ),
        ({}, {"quantize_config": dict(per_channel=True, reduce_range=True)}),  # Transformers.js
        ({}, {"quant_config": dict(bits=8)}),
    ],
)
def test_a_float_model_with_notes_on_compression(config, files, tmp_path):
    found = read(tmp_path, config, ({"weight": FLOATS},), **files)
    np.testing.assert_array_equal(found, FLOATS)


@pytest.mark.parametrize(
    ("block", "layer", "words"),
    [
        (compressed(transform_config=rotation("weight_input", "input")), packed(), "rotations"),
        (compressed("float-quantized", FP8), fp8(weight_zero_point=scales()), "with zero points"),
        (ROUND | dict(spinquant_config={"r4": True}), gptq(1, False), "spinquant_config"),
        (ROUND | dict(data_type="mx_fp"), gptq(1, False), "data_type 'mx_fp'"),
        (ROUND | dict(packing_format="auto_round:mlx"), gptq(1, False), "'auto_round:mlx'"),
        (OPT | dict(quant_algo="W4A8_AWQ"), nvfp4(), "'W4A8_AWQ', only FP8"),
        (OPT | dict(quant_algo="FP8"), fp8(pre_quant_scale=scales(IN)), "no place for .*pre_quant"),
    ],
)
def test_what_would_change_the_result_is_refused(block, layer, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        read(tmp_path, {"quantization_config": block}, layer)


@pytest.mark.parametrize("symmetric", [True, False])
def test_uncompressed_floats_are_rounded_as_compressed_tensors_rounds_them(symmetric, tmp_path):
    weights = dict(num_bits=4, type="int", strategy="group", group_size=32, symmetric=symmetric)
    parts = dict(weight=FLOATS, weight_scale=scales(*ZEROS.shape) / 4)
    parts["weight_zero_point"] = ((ZEROS - 8) * (not symmetric)).astype("i1")
    expected = fake_quantize(*map(torch.tensor, parts.values()), QuantizationArgs(**weights))
    write_folder(
        tmp_path, {f"layer.{k}": v for k, v in parts.items()}, compressed("dense", weights)
    )
    np.testing.assert_array_equal(weight(tmp_path), expected)


@pytest.mark.parametrize(
    ("activation", "layer"), [("act", "c_proj"), ("act", "fc_out"), ("gelu_impl", "dense_4h_to_h")]
)
def test_awqs_activation_scales_divide_the_next_layers_inputs(activation, layer, tmp_path):
    (parts, value), divisors = awq(), scales(IN, dtype="f2")
    tensors = {f"mlp.{layer}.{name}": part for name, part in parts.items()}
    block = dict(quant_method="awq", bits=4, group_size=32)
    write_folder(tmp_path, tensors | {f"mlp.{activation}.scales": divisors}, block)
    (found,) = jquant.load(tmp_path).values()
    product = jquant.matmul(FLOATS, found.T, precision="exact")
    np.testing.assert_allclose(product, FLOATS.astype("f8") / divisors @ value.T, atol=1e-3)

    write_folder(tmp_path, tensors | {f"mlp.{activation}.scales": 0 * divisors}, block)
    with pytest.raises(ValueError, match=rf"{activation}\.scales' holds zero"):
        jquant.load(tmp_path)
