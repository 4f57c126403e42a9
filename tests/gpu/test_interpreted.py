"""The kernels in the interpreter, with race detection on, against float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.gpu import kernel
from pallas_kernels import matmul
from pallas_kernels.tiles import Card, Tiles
from tests.gpu import cases
from tests.reference import normal, random_weight, relative_error

pytestmark = pytest.mark.kernels

HOPPER, AMPERE = (Card("simulated", capability, 4, True) for capability in [(9, 0), (8, 0)])
# Which type meets which inner loop alternates with the version of jax. CI runs both.
_ORDER = (HOPPER, AMPERE) if jax.__version_info__[1] % 2 else (AMPERE, HOPPER)
CARDS = dict(zip(cases.DTYPES, _ORDER, strict=True))


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("name", cases.FORMATS)
def test_every_code(name, dtype):
    assert cases.worst_weight(name, dtype, Tiles(128, 128, 128), CARDS[dtype]) <= 1


@pytest.mark.parametrize(("number", "name"), list(enumerate(cases.GRIDS)))
def test_every_kind_of_grid(number, name):
    dtype = cases.DTYPES[(number + jax.__version_info__[1]) % 2]
    assert cases.worst_weight(name, dtype, Tiles(128, 64, 128), CARDS[dtype]) <= 1


@pytest.mark.parametrize(
    ("shape", "rows", "tiles", "card"),
    [
        ((1, 1), 1, Tiles(8, 64, 128, 4), HOPPER),
        ((1500, 65), 17, Tiles(16, 64, 256, 2), HOPPER),
        ((2, 3, 600, 7), 2, Tiles(8, 128, 128, 4), AMPERE),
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
    got = kernel.product(jnp.eye(32, dtype=dtype), q, Tiles(32, 64, 128), HOPPER)
    np.testing.assert_allclose(
        np.float64(got) / sizes, np.float64(jquant.dequantize(q)) / sizes, atol=2**-9
    )


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_a_nan_scale_spoils_its_own_output_only(scheme):
    q, _ = random_weight(scheme, 64, 3)
    q = dataclasses.replace(q, scale=q.scale.at[0, 1].set(jnp.nan))
    y = kernel.product(jnp.ones((1, 64), jnp.bfloat16), q, Tiles(8, 64, 128), HOPPER)
    assert np.isnan(y).tolist() == [[False, True, False]]


def test_sums_are_float32():
    q = jquant.quantize(jnp.ones((512, 1), jnp.float16), "int4")
    x = jnp.repeat(jnp.asarray([[1000, -999]], jnp.float16), 256, axis=1)
    assert kernel.product(x, q, Tiles(8, 64, 128, 2), HOPPER).item() == 256


def test_the_race_detector_sees_these_kernels(monkeypatch, capsys):
    """Without the wait, a tile of x is read while it is being copied."""
    monkeypatch.setattr(matmul._Copier, "wait", lambda self, step: self.buffers.at[step & 1])
    q, _ = random_weight("int2", 100, 3)
    try:
        kernel.product(jnp.ones((1, 100), jnp.bfloat16), q, Tiles(8, 64, 128), AMPERE).tolist()
        report = capsys.readouterr().out
    except Exception as error:
        report = str(error)
    assert "RACE DETECTED" in report
