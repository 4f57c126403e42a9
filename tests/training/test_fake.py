import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jquant.training import fake_quantize

FOLDER = Path(__file__).parents[1] / "vectors" / "deepspeed"
VECTORS = load_file(FOLDER / "moq.safetensors")
CASES = json.loads((FOLDER / "moq.json").read_text())["fake_quant"]
X = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)


def results(case):
    """Each of DeepSpeed's results for a case, with ours. The width is traced, to compile once."""
    x, groups = VECTORS[f"fq/{case}/x"], CASES[case]["groups"]
    run = jax.jit(fake_quantize, static_argnums=(2, 3), static_argnames="later")
    for name, want in VECTORS.items():
        form, *middle, kind = name.split("/")
        if form.startswith("fq") and middle == [case] and kind != "x":
            bits = {"ternary": 2, "binary": 1}.get(kind) or int(kind.rpartition("b")[2])
            yield name, x, want, run(x, bits, groups, kind[0] != "a", later=form == "fq_later")


@pytest.mark.parametrize("case", ["g1", "grouped", "ragged", "edge"])
def test_deepspeeds_vectors(case):
    checked = list(results(case))
    assert len(checked) >= 2
    for name, x, want, got in checked:
        # DeepSpeed turns a group with no range into NaN, and means to leave it alone.
        want = np.where(np.isnan(want), x, want)
        np.testing.assert_allclose(got, want, rtol=0, atol=3e-7 * abs(x).max(), err_msg=name)


def test_float16_is_rounded_in_float32():
    for name, x, want, got in results("half"):
        assert got.dtype == np.float16
        bits = int(name.rpartition("_b")[2]) if "_b" in name else 8
        # DeepSpeed's float16 arithmetic may land on the next level. At more bits, it breaks down.
        slack = abs(x).max() * (2.0 ** (1 - bits) + np.finfo(np.float16).eps)
        np.testing.assert_allclose(got, want if bits <= 8 else x, rtol=0, atol=slack, err_msg=name)
        assert bits > 8 or np.isclose(got, want, rtol=0, atol=slack / 4).mean() > 0.9


@pytest.mark.parametrize("symmetric", [True, False])
def test_stochastic_rounding_picks_a_neighbour_without_bias(symmetric):
    x = np.clip(X, -3, 2)
    x[0, :2] = -4, 4  # Both grids are then the whole numbers from -4 to 3.
    keys = jax.random.split(jax.random.key(0), 2000)
    draws = np.array(jax.vmap(lambda key: fake_quantize(x, 3, 1, symmetric, key))(keys))[:, 1:]
    assert ((draws == np.floor(x[1:])) | (draws == np.ceil(x[1:]))).all()
    assert abs(draws.mean(0) - x[1:]).max() < 5 * 0.5 / np.sqrt(len(keys))


@pytest.mark.parametrize("symmetric", [True, False])
def test_tiny_and_huge_groups_keep_their_precision(symmetric):
    x = X * np.float32([1e-30, 1e-6, 1, 1e30, 0, 1e-40, 1, 1])[:, None]
    error = abs(fake_quantize(x, 16, 8, symmetric) - x).max(1)
    assert (error <= np.maximum(abs(x).max(1) * 2**-14.9, 1e-39)).all()


def test_the_gradient_passes_straight_through():
    np.testing.assert_array_equal(jax.grad(lambda x: (fake_quantize(x, 3) * X).sum())(X), X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(bits=0), "from 1 to 24"),
        (dict(bits=2.5), "whole number"),
        (dict(groups=0), "1 or more"),
        (dict(groups=512), "count, not a size"),
        (dict(groups=3, later=True), "divides"),
        (dict(bits=2, symmetric=False, later=True), "ternary or binary"),
        (dict(x=jnp.arange(4)), "takes floats"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        fake_quantize(**dict(x=X, bits=4) | arguments)
