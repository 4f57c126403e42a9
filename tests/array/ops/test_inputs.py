"""Products with a weight that has an inputs part."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import jquant
from jquant.array import to_plain
from jquant.array.ops.rounding import rotated, to_codes
from jquant.array.quant_array import without_inputs
from jquant.formats.activations import Activations
from jquant.formats.plain import PlainTensor
from tests.inputs_reference import CASES, W, X, config_of, expected, hadamard, packed, scheme_of


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("case", CASES)
def test_products_and_weights_survive_saving(case, tmp_path):
    jquant.save(tmp_path, {"kernel": packed(case)})
    q, (want, weight) = jquant.load(tmp_path)["kernel"], expected(case)
    assert_close(X @ q, want)
    assert_close(jquant.matmul(X, q, implementation="xla"), want)
    assert_close(jquant.dequantize(q), weight)


def test_take_transpose_and_pieces():
    q, (want, weight) = packed("all"), expected("all")
    for axis in 0, 1:
        assert_close(jquant.take(q, [37, 2], axis), weight.take([37, 2], axis))
    assert_close(jquant.matmul(want, q.T, implementation="xla"), want @ weight.T)
    left, right = jquant.split(q, [16])
    assert_close(X @ jquant.concatenate([right, left]), np.roll(want, -16, -1))
    with pytest.raises(ValueError, match="8 is inside one"):
        jquant.split(q, [8], axis=0)
    with pytest.raises(ValueError, match="differ in their input_scale"):
        jquant.concatenate([q, packed("all", W[::-1])])


def test_members_of_a_stack_have_their_own():
    stack = jax.tree.map(lambda *parts: jnp.stack(parts), packed("all"), packed("all", 3 * W[::-1]))
    want = np.stack([expected("all")[0], expected("all", w=3 * W[::-1])[0]])
    assert_close(X @ stack, want[[0, 1], [0, 1]])
    assert_close(jquant.matmul(X, stack, index=np.array([[1], [0]])), want[[1, 0], [0, 1]])
    pair = jquant.quantize(np.stack([W, W]), scheme_of(CASES["tensor"]))
    assert_close(X @ pair, np.stack([expected("tensor", x)[0] for x in X]))


def test_odd_inputs():
    q, want = packed("token"), expected("token")[0]
    assert_close(X[0, 0] @ q, want[0, 0])
    assert (X[:0] @ q).shape == (0, 5, 40)
    assert not (0 * X @ q).any()
    assert np.isnan(np.where(X == 9, np.nan, X) @ q).any(-1).sum() == 1
    half = np.float16(X) @ q.astype(jnp.float16)
    assert half.dtype == jnp.float16
    np.testing.assert_allclose(half, expected("token", np.float16(X))[0], rtol=1e-3, atol=1e-3)


def test_the_int8_kernel_takes_the_codes_as_they_are(each_instruction_set):
    """Only one block of 32 has a code of 127, so rounding again would change the rest."""
    rng = np.random.default_rng(0)
    x, w = rng.integers(-50, 50, X.shape), rng.integers(-127, 128, W.shape)
    x[..., 0] = w[0] = 127
    config = {"weight_quantize_algo": "weight_only_int8"}
    scheme = jquant.QuantConfig.from_dict(config).scheme_for("fc")
    q = jquant.quantize(np.float32(w), dataclasses.replace(scheme, activations=Activations("int8")))
    assert "fast = true" in jax.jit(jquant.matmul).lower(X, q).as_text()
    for isa in each_instruction_set():
        np.testing.assert_array_equal(np.float32(x) @ q, x @ w, err_msg=isa)


@pytest.mark.parametrize("side", [2, 4, 32])
def test_the_core_rotates_inputs_itself(side, each_instruction_set):
    q = jquant.quantize(W, scheme_of({"hadamard": side}))
    weight = hadamard(side, len(W)) @ np.float64(jquant.dequantize(without_inputs(q)))
    assert ("dot_general" in jax.jit(jquant.matmul).lower(X, q).as_text()) == (side == 2)
    stack, index = jax.tree.map(lambda part: jnp.stack([part] * 2), q), np.array([[1], [0]])
    for _ in each_instruction_set():
        assert_close(X @ q, X @ weight)
        assert_close(jquant.matmul(X, stack, index=index), X @ weight)
    assert_close(jax.grad(lambda x: (x @ q).sum())(X), np.broadcast_to(weight.sum(1), X.shape))


def test_derivatives_pass_straight_through():
    q, weight = packed("all"), expected("all")[1]
    assert_close(jax.grad(lambda x: (x @ q).sum())(X), np.broadcast_to(weight.sum(1), X.shape))


@pytest.mark.parametrize(
    ("format", "rounding", "want"),
    [
        ("int8", "ties-to-even", [0, -2, 2, 17, -19, 127, -127]),
        ("int8", "ties-away", [1, -2, 3, 17, -19, 127, -127]),
        ("fp8", "ties-to-even", [0.5, -1.5, 2.5, 16, -20, 448, -448]),
        ("fp8", "ties-away", [0.5, -1.5, 2.5, 18, -20, 448, -448]),
    ],
)
def test_ties_and_saturation(format, rounding, want):
    how, x = (
        Activations(format, rounding=rounding),
        np.float32([0.5, -1.5, 2.5, 17, -19, 470, -1e9]),
    )
    np.testing.assert_array_equal(to_codes(x, jnp.float32(how.top), how)[0], want)


def test_fp8_is_e4m3():
    x = np.arange(0x5F00, dtype=np.uint16).view(np.float16).astype(np.float32)
    codes = to_codes(x, jnp.float32(448), Activations("fp8"))[0]
    np.testing.assert_array_equal(codes, x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32))


def test_paddles_rotated_codes():
    file = Path(__file__).parents[2] / "vectors/paddle/qat_linear.safetensors"
    vectors, how = safetensors.numpy.load_file(file), Activations("int8", full_range=True)
    np.testing.assert_array_equal(rotated(np.eye(32), 32), vectors["hadamard32"])
    peaks = vectors["a8w8linear.had.x_scale_used"][:, None, None] * how.top
    codes = to_codes(rotated(vectors["x"], 32), peaks, how)[0]
    np.testing.assert_array_equal(codes, vectors["a8w8linear.had.x_codes"])


def test_a_config_takes_effect_in_a_tree_but_not_in_its_embeddings():
    tree = {"fc": {"kernel": W}, "table": {"embedding": W.T}}
    tree = jquant.quantize_tree(tree, config_of(CASES["llm.int8"]))
    assert_close(X @ tree["fc"]["kernel"], expected("llm.int8")[0])
    assert jquant.summary(tree).count("inputs int8 per token, outliers over 6 in float") == 1


def test_a_packed_weight_takes_on_only_a_dynamic_rounding():
    tree = jquant.quantize_tree({"fc": {"kernel": W}}, "int8-channel")
    assert_close(
        X @ jquant.quantize_tree(tree, config_of("int8"))["fc"]["kernel"], expected("token")[0]
    )
    with pytest.raises(ValueError, match="fc: it is packed already"):
        jquant.quantize_tree(tree, config_of(CASES["hadamard"]))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_of(CASES["avg"]), "fc: .*calibrate=.*--calibrate"),
        (config_of({"smooth": 0.8}), "smoothed.*--calibrate"),
        ({"weight_quantize_algo": "a8w8"}, "--calibrate"),
        (config_of({"hadamard": 64}), "do not divide the layer's 96 inputs.* 32"),
        (config_of({"hadamard": 24}), "power of two"),
        (config_of("int4"), "rule 1: activations: Unknown format"),
        (config_of({"fromat": "int8"}), "Did you mean 'format'"),
        (config_of({}), "does nothing"),
        (config_of({"format": "int8", "scale": "avg", "group": 32}), "group=32 needs"),
        (config_of({"format": "int8", "threshold": -1}), "from 0 up"),
        ({"rules": [config_of("int8")["rules"][0] | {"match": "table"}]}, "only embeddings"),
    ],
)
def test_refusals(config, message):
    with pytest.raises(ValueError, match=message):
        jquant.quantize_tree({"fc": {"kernel": W}, "table": {"embedding": W}}, config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_peak": None}, "'input_peak' is missing"),
        ({"output_shift": None}, "'output_shift' is missing"),
        ({"input_peak": np.float32([[np.nan]])}, "holds NaN"),
        ({"input_scale": np.ones((1, 95), np.float32)}, r"needs \[1, 96\]"),
        ({"activations": {"format": "int8", "newer": 1}}, "upgrade"),
        ({"activations": {"format": "int8"}}, "no static activations"),
        ({"activations": {"hadamard": "16"}}, "'hadamard' is '16'"),
    ],
)
def test_damaged_files(change, message):
    arrays = to_plain(packed("all")).to_arrays()
    if "activations" in change:
        spec = json.dumps(json.loads(arrays["spec"].tobytes()) | change)
        change = {"spec": np.frombuffer(spec.encode(), np.uint8)}
    with pytest.raises(ValueError, match=message):
        PlainTensor.from_arrays(
            {k: part for k, part in (arrays | change).items() if part is not None}
        )
