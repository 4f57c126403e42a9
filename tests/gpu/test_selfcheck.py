"""The check before first use, with the interpreter standing in for a card."""

import contextlib

import jax
import jax.numpy as jnp
import pytest

import jquant
from jquant.array.ops.definition import xla_matmul
from jquant.array.ops.gpu import fusions, kernel, selfcheck, support
from pallas_kernels import decode
from pallas_kernels.tiles import Strips
from tests.gpu import cases
from tests.gpu.test_dispatch import KERNEL, X, lowered, named, weight

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore:.*CPU kernels")]


@pytest.fixture
def checks(monkeypatch):
    """Pretends that a card is present. Lists the variants that are run on it."""
    run, error = [], selfcheck._error

    def interpreted(variant, device):
        run.append(variant)
        return error(variant._replace(card=variant.card._replace(interpreted=True)), device)

    monkeypatch.setattr(support, "can_run", lambda: True)
    monkeypatch.setattr(selfcheck, "_error", interpreted)
    jax.clear_caches()
    yield run
    selfcheck._failure.cache_clear()
    jax.clear_caches()


def test_a_right_kernel_is_checked_once_and_used(checks):
    for outputs in 64, 80:
        assert KERNEL in lowered(jquant.matmul, X, weight("int8", (256, outputs)))
    assert len(checks) == 1


@pytest.mark.on_jax("newest")
def test_a_kernel_that_takes_an_index_is_checked_with_one(checks):
    def product(x, q):
        return jquant.matmul(x, q, index=1)

    assert KERNEL in lowered(product, X, weight("int8", (2, 256, 64)))
    assert [variant.indexed for variant in checks] == [True]


def test_a_kernel_with_one_wrong_value_is_not_used(checks, monkeypatch):
    table = decode._table

    def wrong(threads, words, format):
        values = format.values
        return table(threads, words, format._replace(values=(*values[:9], values[8], *values[10:])))

    monkeypatch.setattr(decode, "_table", wrong)
    with pytest.warns(jquant.FallbackWarning, match="nf4-g32-sym and bfloat16 differs from XLA"):
        assert KERNEL not in lowered(jquant.matmul, X, weight("nf4"))
    with pytest.raises(ValueError, match="differs from XLA"):
        lowered(named, X, weight("nf4"))


def test_a_kernel_that_does_not_compile_is_not_used(checks, monkeypatch):
    def broken(*_):
        raise RuntimeError("ptxas exited with code 255")

    monkeypatch.setattr(kernel, "matvec", broken)
    with pytest.warns(jquant.FallbackWarning, match="fails to compile.*ptxas exited"):
        assert KERNEL not in lowered(jquant.matmul, X, weight())


def test_nothing_is_run_when_the_card_is_absent(checks, monkeypatch):
    monkeypatch.setattr(support, "can_run", lambda: False)
    assert KERNEL in lowered(jquant.matmul, X, weight())
    assert not checks


@pytest.mark.parametrize("name", ["fp8_e5m2", "ds_fp8_e5m2", "mxfp4", "nvfp4", *cases.GRIDS])
def test_rounding_alone_raises_no_alarm(monkeypatch, name):
    """Samples stay within float16 and within the bound, when XLA plays the kernel."""
    monkeypatch.setattr(kernel, "product", lambda x, q, *_: xla_matmul(x, q))
    q = cases.shaped(name, 512, 64, "float16")
    assert selfcheck.failure(q, Strips(8, 32, 16), support.card()._replace(name="XLA")) is None


@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_small_kernel_is_used_only_if_it_agrees_with_its_definition(checks, factor):
    def doubled(x, mask):
        return [jnp.where(mask, x + x, 0) * factor]

    function = fusions.fused(lambda x, mask: [jnp.where(mask, 2 * x, 0)], doubled)
    notice = pytest.warns(jquant.FallbackWarning, match="runs doubled in XLA.*differs from XLA")
    with contextlib.nullcontext() if factor == 1 else notice:
        assert ("stablehlo.add" in lowered(function, X, X > 0)) == (factor == 1)
