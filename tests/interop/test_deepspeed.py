"""Against the outputs of DeepSpeed's own code; see tests/vectors/deepspeed."""

import json
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import jquant
from jquant.interop import deepspeed
from tests.reference import normal, read_codes, relative_error

VECTORS = Path(__file__).parents[1] / "vectors" / "deepspeed"
FP_INFO, INT_INFO = (json.loads((VECTORS / f"{name}.json").read_text()) for name in ("fp", "int"))
FP, INT, MODEL = (load_file(VECTORS / f"{name}.safetensors") for name in ("fp", "int", "int_model"))
FP_CASES = [(case, name) for case, info in FP_INFO["cases"].items() for name in info["formats"]]
INT_CASES = [
    (case, bits, dim)
    for case, info in INT_INFO["cases"].items()
    for bits in info["num_bits"]
    for dim in info["group_dims"]
]
CONFIG = INT_INFO["model"]["ds_config"]


def settings(name, group_size):
    info = FP_INFO["formats"][name]
    return dict(bits=info["q_bits"], group_size=group_size, mantissa_bits=info["mantissa_bits"])


def assert_same_bits(got, want):
    assert got.dtype == want.dtype
    got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got)[got == 0], np.signbit(want)[want == 0])


def assert_near(got, want, tolerance=2e-3):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    peak = np.abs(np.nan_to_num(want)).max(-1, keepdims=True) + 1e-30
    np.testing.assert_allclose(got / peak, want / peak, rtol=0, atol=tolerance)


def state_dict(prefix):
    return {key.removeprefix(prefix): t for key, t in MODEL.items() if key.startswith(prefix)}


@pytest.mark.parametrize(("case", "name"), FP_CASES)
@pytest.mark.parametrize("dialect", ["current", "legacy"])
def test_fp_bytes_are_deepspeeds(case, name, dialect):
    x, want = FP[f"{case}/x"], FP[f"{case}/{name}/{dialect}/packed"]
    options = settings(name, FP_INFO["cases"][case]["group_size"])
    got = deepspeed.to_fp_bytes(x, **options, legacy=dialect == "legacy")
    np.testing.assert_array_equal(got[:, -4:], want[:, -4:])

    bits, size = options["bits"], options["group_size"]
    codes, wanted = (read_codes(data[:, :-4], bits, size) for data in (got, want))
    least_normal, magnitude = 2 ** options["mantissa_bits"], 2 ** (bits - 1) - 1
    if dialect == "current":
        # Upstream turns a value that rounds up to the least normal number into zero.
        defect = (codes & magnitude == least_normal) & (wanted & magnitude == 0)
        assert defect.any() if case == "gap_e2m1" else defect.mean() <= 1e-3 * (bits == 4)
    else:
        # Upstream turns zero into 2, and at 12 bits damages the next code too.
        peak = np.fmax.reduce(np.abs(x.astype(np.float32)).reshape(codes.shape), 1, keepdims=True)
        defect = ((x == 0).reshape(codes.shape) & (peak != 0)) | (peak == np.inf)
        defect |= np.roll(defect, 1, axis=1) & (bits == 12)
    np.testing.assert_array_equal(codes[~defect], wanted[~defect])


@pytest.mark.parametrize(("case", "name"), FP_CASES)
def test_fp_bytes_decode_as_in_deepspeed(case, name):
    options = settings(name, FP_INFO["cases"][case]["group_size"])
    for dialect in ["current"] if case == "nonfinite" else ["current", "legacy"]:
        want = FP[f"{case}/{name}/{dialect}/out"]
        data = FP[f"{case}/{name}/{dialect}/packed"]
        q = deepspeed.from_fp_bytes(data, want.shape, **options)
        assert_same_bits(jquant.dequantize(q, want.dtype), want)


@pytest.mark.parametrize("name", FP_INFO["formats"])
def test_every_code_and_selected_experts(name):
    want = FP[f"codes/{name}/current/out_bfloat16"].reshape(1, -1)
    q = deepspeed.from_fp_bytes(FP[f"codes/{name}/packed"], want.shape, **settings(name, want.size))
    assert_same_bits(jquant.dequantize(q, want.dtype), want)
    data = FP[f"select/{name}/current/packed"]
    experts = deepspeed.from_fp_bytes(data, (4, 4, 64), **settings(name, 128))
    taken = jquant.take(experts, FP["select/indices"], dtype=want.dtype)
    assert_same_bits(taken, FP[f"select/{name}/current/selected"])


@pytest.mark.parametrize("case", ["normal", "straddle"])
@pytest.mark.parametrize("name", ["e3m2", "e4m3", "e4m7"])
def test_an_fp_config_gives_deepspeeds_weights(case, name):
    bits, group_size, _ = settings(name, FP_INFO["cases"][case]["group_size"]).values()
    config, tree = {"bits": bits, "group_size": group_size}, {"fc": {"kernel": FP[f"{case}/x"].T}}
    packed = jquant.quantize_tree(tree, config)
    assert_same_bits(jquant.dequantize(packed["fc"]["kernel"]).T, FP[f"{case}/{name}/current/out"])
    assert jquant.quantize_tree(packed, config)["fc"]["kernel"] is packed["fc"]["kernel"]


def test_fp_weights_pack_under_jit_and_use_the_fused_kernel():
    w, x = normal(2, 96, 32), normal(2, 3, 96, seed=1)
    scheme = jquant.QuantConfig.from_dict({"bits": 8}).scheme_for("fc")
    q = jax.jit(jax.vmap(lambda w: jquant.quantize(w, scheme)))(w)
    data = deepspeed.to_fp_bytes(w.swapaxes(1, 2), 8)
    want = jquant.dequantize(deepspeed.from_fp_bytes(data, (2, 32, 96), 8).T)
    np.testing.assert_array_equal(jquant.dequantize(q), want)
    assert relative_error(x @ q, x @ np.asarray(want)) < 1e-6


def test_a_config_packs_shapes_that_deepspeed_refuses_and_names_bad_weights():
    w = normal(33, 7) / 10 + 5
    config = {"weight_quantization": {"post_init_quant": {"fc": dict(group_size=16, **INT8)}}}
    for each, error in [({"bits": 12}, 3e-3), (config, 1e-4)]:
        q = jquant.quantize_tree({"fc": {"kernel": w}}, each)["fc"]["kernel"]
        assert relative_error(jquant.dequantize(q), w) < error
        with pytest.raises(ValueError, match=r"fc: .* holds nan at \[0, 0\]"):
            jquant.quantize_tree({"fc": {"kernel": w * np.nan}}, each)


INT8 = dict(num_bits=8, group_dim=1, symmetric=False)


@pytest.mark.parametrize(("case", "bits", "dim"), INT_CASES)
def test_flat_parameters_are_deepspeeds(case, bits, dim):
    x, group_size = INT[f"{case}/x"], INT_INFO["cases"][case]["group_size"]
    want = INT[f"{case}/b{bits}_d{dim}/compat"]
    got = deepspeed.to_flat_param(x, bits, group_size, dim)
    words = x.size * bits // (8 * x.itemsize)
    assert got[:words].tobytes() == want[:words].tobytes()
    assert_same_bits(got[words:], want[words:])

    q = deepspeed.from_flat_param(want, x.shape, bits, group_size, dim)
    assert q.dtype == x.dtype
    # Upstream rounds twice. bfloat16 has three bits fewer than float16.
    tolerance = 2e-3 * (8 if x.dtype == ml_dtypes.bfloat16 else 1)
    assert_near(jquant.dequantize(q), INT[f"{case}/b{bits}_d{dim}/out"], tolerance)


def test_a_config_keeps_the_groups_that_float16_loses_upstream():
    x = INT["edge/x"]
    config = {"weight_quantization": {"quantized_initialization": dict(group_size=16, **INT8)}}
    q = jquant.quantize_tree({"table": {"embedding": x}}, config)["table"]["embedding"]
    x = x.astype(np.float64)
    step = np.ptp(x, axis=1, keepdims=True) / 255
    assert not (np.abs(INT["edge/b8_d1/out"] - x) <= step)[2:5].all()
    assert (np.abs(jquant.dequantize(q, np.float32) - x) <= step).all()


@pytest.mark.parametrize("config_names_the_head", [True, False])
def test_a_whole_state_dict_loads(config_names_the_head):
    keys = CONFIG["weight_quantization"]["post_init_quant"]
    keys = {key: value for key, value in keys.items() if config_names_the_head or key != "head"}
    config = {"weight_quantization": {"post_init_quant": keys}}
    loaded = deepspeed.load_state_dict(state_dict("quant/"), config, state_dict("float/"))
    assert loaded["head.weight"] is loaded["embed.weight"]
    for name, want in state_dict("dequant/").items():
        assert_near(jquant.dequantize(loaded.pop(name)), want)
    assert sorted(loaded) == ["fc1.bias", "proj.bias", "proj.weight"]
    for name, tensor in loaded.items():
        np.testing.assert_array_equal(tensor, MODEL[f"float/{name}"])


def test_an_integer_config_gives_deepspeeds_weights():
    floats = state_dict("float/")
    tree = {name: {"kernel": floats[f"{name}.weight"].T} for name in ("fc1", "fc2", "proj", "head")}
    tree["embed"] = {"embedding": floats["embed.weight"]}
    packed = jquant.quantize_tree(tree, CONFIG)
    assert packed.pop("proj")["kernel"] is tree["proj"]["kernel"]
    for name, layer in packed.items():
        q = layer["embedding"] if name == "embed" else layer["kernel"].T
        assert_near(jquant.dequantize(q), MODEL[f"dequant/{name}.weight"])


def test_torch_tensors_are_read_bit_for_bit():
    torch = pytest.importorskip("torch")
    x = torch.tensor(INT["bf16/x"].astype(np.float32), requires_grad=True).bfloat16()
    assert deepspeed.to_flat_param(x, 4, 16, 1).tobytes() == INT["bf16/b4_d1/compat"].tobytes()


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        ("to_fp_bytes", (normal(8, 64), 5), r"'bits' is 5, but must be one of \[4, 6, 8, 12\]"),
        ("to_fp_bytes", (normal(8, 60), 8), r"divides the size of \(8, 60\), not 512"),
        ("to_fp_bytes", (np.zeros((8, 64), np.int8), 8), "not int8"),
        ("from_fp_bytes", (np.zeros((1, 516), np.uint8), (8, 64), 6), r"takes uint8\[1, 388\]"),
        ("to_flat_param", (normal(8, 64), 4, 48, 1), "48 must divide axis 1"),
        ("to_flat_param", (normal(8, 64), 4, 8, -1), "'group_dim' is -1"),
        ("to_flat_param", (normal(8, 6), 4, 8, 0), "must be a multiple of 8"),
        ("from_flat_param", (normal(10), (8, 64), 4, 64, 1), r"takes \(80,\)"),
        ("load_state_dict", (state_dict("quant/"), CONFIG, {}), "`shapes` lacks it"),
        ("load_state_dict", (state_dict("quant/"), "int4", state_dict("float/")), "does not pack"),
    ],
)
def test_bad_input(function, args, message):
    with pytest.raises(ValueError, match=message):
        getattr(deepspeed, function)(*args)
