"""Against Paddle's own outputs (tests/vectors/paddle), and its formulas where it needs CUDA."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import jquant
from jquant.array import to_plain
from jquant.interop import paddle
from tests.reference import TABLES, normal, read_codes, relative_error

VECTORS = load_file(Path(__file__).parents[1] / "vectors/paddle/weight_quantize.safetensors")
WEIGHT_ONLY = [(f"weight_only_int{bits}", group) for bits in (8, 4) for group in (-1, 64)]
QLORA = [("nf4", "nf4"), ("fp4", "bnb_fp4")]


def vector(algo, group, name):
    return VECTORS[f"{algo}.g{group}.{name}"]


def paddles_weight(algo, group):
    scale = np.atleast_2d(vector(algo, group, "scale")).astype(np.float32)
    return vector(algo, group, "codes") * scale.repeat(128 // len(scale), axis=0)


def pack(w, **config):
    return jquant.quantize_tree({"fc": {"kernel": w}}, config)["fc"]["kernel"]


def blocks(w, table, size=64):
    """Codes and scales by Paddle's definition of nf4 and fp4."""
    runs = w.reshape(-1, size)
    scale = np.abs(runs).max(1, keepdims=True)
    return np.abs((runs / scale)[..., None] - TABLES[table]).argmin(-1), scale


def as_bytes(codes):
    return (codes.reshape(-1, 2) @ [[16], [1]]).astype(np.uint8)


@pytest.mark.parametrize(("algo", "group"), WEIGHT_ONLY)
def test_a_config_gives_paddles_codes_and_scales(algo, group):
    parts = to_plain(pack(VECTORS["w"], weight_quantize_algo=algo, group_size=group)).parts
    scale, bits = np.atleast_2d(vector(algo, group, "scale")), int(algo[-1])
    np.testing.assert_array_equal(parts["scale"].T, scale, strict=True)
    # Paddle's codes for a group of zeros mean nothing; ours are zero.
    want = vector(algo, group, "codes") * (scale != 0).repeat(128 // len(scale), axis=0)
    np.testing.assert_array_equal(read_codes(parts["codes"], bits, 128).T - 2 ** (bits - 1), want)


@pytest.mark.parametrize(
    ("algo", "group", "arch"),
    [*((*case, arch) for case in WEIGHT_ONLY for arch in (70, 80)), ("llm.int8", -1, 80)],
)
def test_quant_weight_loads(algo, group, arch):
    data, scale = vector(algo, group, f"packed_sm{arch}"), vector(algo, group, "scale")
    q = paddle.from_quant_weight(data, scale, algo, arch=arch)
    np.testing.assert_array_equal(jquant.dequantize(q, np.float32), paddles_weight(algo, group))


@pytest.mark.parametrize(("algo", "table"), QLORA)
@pytest.mark.parametrize("shape", [(8, 128), (8, 32), (8, 96)])
def test_qlora_blocks_run_along_the_flattened_outputs(algo, table, shape):
    w = normal(*shape)
    codes, scale = blocks(w, table)
    want = (TABLES[table][codes] * scale).reshape(shape)
    loaded = paddle.from_quant_weight(as_bytes(codes), scale.ravel(), algo, shape=shape)
    for q in pack(w, weight_quantize_algo=algo), loaded:
        np.testing.assert_allclose(jquant.dequantize(q), want, atol=1e-6)


def test_double_quantized_scales_are_small_in_memory():
    w = normal(256, 256)
    plain = pack(w, weight_quantize_algo="nf4")
    double = pack(w, weight_quantize_algo="nf4", qlora_weight_double_quant=True)
    assert plain.nbytes == w.size // 2 + 4 * w.size // 64
    assert double.nbytes == w.size // 2 + w.size // 64 + 4 * w.size // (64 * 256)
    assert 0 < relative_error(jquant.dequantize(double), jquant.dequantize(plain)) < 4e-3


@pytest.mark.parametrize(("block", "tile"), [([16, 32], (32, 16)), ([0, 0], (40, 24))])
def test_the_block_fp8_header(block, tile):
    w = normal(40, 24)
    q = pack(
        w, quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=block
    )
    want = w.copy()
    for row, column in np.ndindex(2, 2):
        piece = want[row * tile[0] :, column * tile[1] :][: tile[0], : tile[1]]
        scale = np.abs(piece).max(initial=0) / 448
        piece[...] = (piece / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale
    np.testing.assert_array_equal(jquant.dequantize(q), want)


def test_a_state_dict_loads_with_old_names_and_double_quantized_scales():
    codes, _ = blocks(normal(4, 64), "nf4")
    state = {
        "a.quant_weight": vector("weight_only_int4", -1, "packed_sm80"),
        "a.quant_scale": vector("weight_only_int4", -1, "scale"),
        "a.bias": normal(64),
        "b.quant_weight": as_bytes(codes),
        "b.qweight_scale": np.array([255, 127, 254, 0], np.uint8),
        "b.double_weight_scale": np.array([0.5, 0.25], np.float32),
        "b.quant_sacle_offset": np.array(2, np.float32),
    }
    config = dict(
        weight_quantize_algo={"weight_only_int4": ["a"], "nf4": ["b"]},
        qlora_weight_double_quant=True,
        qlora_weight_double_quant_block_size=2,
    )
    loaded = paddle.load_state_dict(state, config, {"a.weight": (128, 64), "b.weight": (4, 64)})
    assert sorted(loaded) == ["a.bias", "a.weight", "b.weight"]
    got = jquant.dequantize(loaded["a.weight"], np.float32)
    np.testing.assert_array_equal(got, paddles_weight("weight_only_int4", -1))
    # The dynamic table's middle is 0, its end 1, and its next entries +-0.99296875.
    scale = 2 + np.array([[0.5], [0], [0.25 * 0.99296875], [-0.25 * 0.99296875]])
    want = TABLES["nf4"][codes] * scale
    np.testing.assert_allclose(jquant.dequantize(loaded["b.weight"]), want, atol=1e-6)

    with pytest.raises(ValueError, match=r"b\.weight: These 256 codes need their shape"):
        paddle.load_state_dict(state, config)
    with pytest.raises(ValueError, match=r"a\.weight: weight_scale has shape \(64,\)"):
        paddle.load_state_dict(state, {"weight_quantize_algo": "weight_only_int8"})
    del state["a.quant_scale"]
    with pytest.raises(ValueError, match=r"a\.weight: its 'weight_scale' is missing"):
        paddle.load_state_dict(state, config)
