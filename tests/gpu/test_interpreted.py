"""The kernels in the interpreter, with race detection on, against float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.array.ops.gpu import kernel
from pallas_kernels import matmul
from pallas_kernels.tiles import Strips, Tiles
from tests.gpu import cases
from tests.gpu.interpreter import AMPERE, HOPPER
from tests.reference import normal, random_weight, relative_error

pytestmark = pytest.mark.kernels

# Types and kernels take turns among the cases, starting by the version of jax. CI runs two.
TURN = jax.__version_info__[1]


@pytest.mark.parametrize(("number", "name"), list(enumerate(cases.FORMATS)))
def test_every_code(number, name):
    dtype, card = cases.DTYPES[(number + TURN) % 2], (HOPPER, AMPERE)[number // 2 % 2]
    assert cases.worst_weight(name, dtype, Tiles(256, 128), card, steps=2) <= 1


@pytest.mark.parametrize(("number", "name"), list(enumerate(cases.GRIDS)))
def test_every_kind_of_grid(number, name):
    sizes, rows = (Strips(16, 32, 4), 16) if (number + TURN) % 2 else (Tiles(256, 128), None)
    dtype = cases.DTYPES[(number // 2 + TURN) % 2]
    assert cases.worst_weight(name, dtype, sizes, HOPPER, rows, steps=2) <= 1


@pytest.mark.parametrize(
    ("shape", "rows", "tiles", "card"),
    [
        ((1, 1), 1, Strips(8, 16, 4), HOPPER),
        ((2100, 33), 11, Strips(16, 64, 8, 2), AMPERE),
        ((1000, 100), 17, Tiles(16, 64, 2, 2, ahead=2), HOPPER),
        ((2, 3, 600, 7), 2, Tiles(16, 128, 1, 1, 2), AMPERE),
    ],
)
def test_any_shape(shape, rows, tiles, card):
    q, w = random_weight("int4-g64", *shape)
    x = jnp.asarray(normal(*shape[:-2], rows, shape[-2]), jnp.bfloat16)
    y = kernel.product(x, q, tiles, card)
    assert y.dtype == x.dtype
    assert relative_error(y, np.float64(x) @ w) < 2**-8
    assert relative_error(y, jquant.matmul(x, q.astype(x.dtype), implementation="xla")) < 2**-10


@pytest.mark.parametrize(
    ("scheme", "dtype", "sizes"),
    [
        ("int2", jnp.float16, [65504, 60000, 1e-3]),
        ("fp8_e5m2", jnp.float16, [65504, 0.05, 1e-3]),
        ("fp4", jnp.bfloat16, [1e30, 1, 1e-30]),
    ],
)
def test_tiny_and_huge_groups(scheme, dtype, sizes):
    w = jnp.asarray(np.linspace(-1, 1, 32)[:, None] * sizes, dtype)
    q = jquant.quantize(w, scheme)
    got = kernel.product(jnp.eye(32, dtype=dtype), q, Tiles(32, 64), HOPPER)
    np.testing.assert_allclose(
        np.float64(got) / sizes, np.float64(jquant.dequantize(q)) / sizes, atol=2**-9
    )


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_a_nan_scale_spoils_its_own_output_only(scheme):
    q, _ = random_weight(scheme, 64, 3)
    q = dataclasses.replace(q, scale=q.scale.at[0, 1].set(jnp.nan))
    y = kernel.product(jnp.ones((1, 64), jnp.bfloat16), q, Strips(8, 16, 4), HOPPER)
    assert np.isnan(y).tolist() == [[False, True, False]]


@pytest.mark.parametrize("sizes", [Strips(8, 16, 4), Tiles(16, 64, 1, 2)])
def test_sums_are_float32(sizes):
    q = jquant.quantize(jnp.ones((512, 1), jnp.float16), "int4")
    x = jnp.repeat(jnp.asarray([[1000, -999]], jnp.float16), 256, axis=1)
    assert kernel.product(x, q, sizes, HOPPER).item() == 256


@pytest.mark.filterwarnings("ignore:.*CPU kernels")
@pytest.mark.parametrize("name", cases.WHOLE)
def test_whole_ops(name, as_a_card):
    assert cases.WHOLE[name](HOPPER) <= 1
    assert as_a_card


def test_attention_has_no_race_where_no_head_shares_its_keys():
    assert cases.attention(AMPERE, heads=1, kv_heads=1, depth=64, slots=16, slot=3) <= 1


def test_a_residual_sum_and_its_norm():
    from pallas_kernels.norm import add_and_normalize

    x, branch, scale = jnp.asarray(normal(3, 2, 384), jnp.bfloat16)
    total, normed = add_and_normalize(x, branch, scale[0], 0.5, HOPPER)
    want = np.float64(x) + np.float64(branch)
    np.testing.assert_allclose(np.float64(total), want, rtol=2**-8)
    want *= np.float64(scale[0]) / np.sqrt(np.mean(want**2, -1, keepdims=True) + 0.5)
    np.testing.assert_allclose(np.float64(normed), want, rtol=2**-8)


def test_the_race_detector_sees_these_kernels(monkeypatch, capsys):
    """Without the wait, a tile of x is read while it is being copied."""
    monkeypatch.setattr(matmul._Ring, "wait", lambda self, step: self.buffers.at[0])
    q, _ = random_weight("int2", 100, 3)
    try:
        kernel.product(jnp.ones((1, 100), jnp.bfloat16), q, Tiles(16, 64), AMPERE).tolist()
        report = capsys.readouterr().out
    except Exception as error:
        report = str(error)
    assert "RACE DETECTED" in report
