"""One test body for each back end that runs here."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.cpu import library
from tests.reference import NATIVE, VARIANTS, normal, random_weight, relative_error

needs_core = pytest.mark.skipif(
    library.unsupported_reason() is not None, reason=str(library.unsupported_reason())
)


@pytest.fixture(params=["xla", pytest.param("cpu", marks=needs_core)])
def matmul(request):
    return functools.partial(jquant.matmul, implementation=request.param)


def assert_close(got, want):
    assert relative_error(got, want) < 2e-6


@pytest.mark.parametrize(("scheme", "parts"), [*((name, {}) for name in NATIVE), *VARIANTS])
def test_every_format(matmul, scheme, parts):
    q, w = random_weight(scheme, 100, 21, **parts)
    assert_close(matmul(normal(3, 100), q), normal(3, 100) @ w)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_types(matmul, dtype):
    q, w = random_weight("int4", 128, 24)
    x = jnp.asarray(normal(3, 128), dtype)
    y = matmul(x, q.astype(dtype))
    assert y.dtype == dtype
    assert relative_error(y, np.asarray(x, np.float64) @ w) < jnp.finfo(dtype).eps
    assert matmul(x, q).dtype == jnp.float32


def test_sums_do_not_overflow_float16(matmul):
    w = np.repeat([[100.0], [-100.0]], 64, axis=0).astype(np.float16)
    x = np.repeat([1000.0, 999.0], 64).astype(np.float16)
    y = matmul(x, jquant.quantize(w, "nf4", method="minmax"))
    np.testing.assert_array_equal(y, [6400])


@pytest.mark.parametrize("lead", [(), (0,), (1,), (2,), (17,), (513,), (2, 1, 3), (2, 0, 3)])
def test_empty_and_odd_batches(matmul, lead):
    q, w = random_weight("int4", 40, 9)
    x = normal(*lead, 40)
    y = matmul(x, q)
    assert y.shape == (*lead, 9)
    np.testing.assert_allclose(y, x @ w, atol=1e-5)


@pytest.mark.parametrize(
    ("lead", "stack"),
    [((), (3,)), ((2,), (3,)), ((3, 2), (3,)), ((4, 1, 2), (3,)), ((3, 2), (2, 1))],
)
def test_stacks_broadcast(matmul, lead, stack):
    q, w = random_weight("int4-asym", *stack, 40, 9, order=True)
    assert_close(matmul(normal(*lead, 40), q), normal(*lead, 40) @ w)


def test_members_share_one_x_under_any_vmap(matmul):
    (q, w), x = random_weight("int4", 2, 3, 40, 9), normal(2, 5, 40)
    first = jax.tree.map(lambda part: part[0], q)
    assert_close(matmul(x[:1], first), x[:1] @ w[0])
    assert_close(jax.vmap(matmul, (0, None))(x, q), x[:, None, None] @ w)
    assert_close(jax.vmap(matmul)(x, q), x[:, None] @ w)


@needs_core
def test_x_is_not_copied_for_each_member():
    q = jax.eval_shape(lambda: jquant.quantize(jnp.ones((16, 512, 16)), "int4"))
    x = jnp.ones((1, 8, 512))
    assert jax.jit(jquant.matmul).lower(x, q).compile().memory_analysis().temp_size_in_bytes == 0


def test_strided_inputs(matmul):
    q, w = random_weight("int8", 40, 9)
    for x in normal(6, 40)[::2], normal(40, 3).T:
        assert_close(matmul(x, q), x @ w)


def test_vmap_scan_and_remat(matmul):
    (q, w), x = random_weight("nf4", 3, 48, 48), normal(3, 2, 48)
    first = jax.tree.map(lambda part: part[0], q)
    assert_close(jax.vmap(matmul)(x, q), x @ w)
    assert_close(jax.vmap(matmul, (1, None), 1)(x, first), x @ w[0])
    assert_close(jax.vmap(matmul, (None, 0))(x[0], q), x[0] @ w)
    y, _ = jax.lax.scan(jax.checkpoint(lambda h, layer: (matmul(h, layer), None)), x, q)
    assert_close(y, x @ w[0] @ w[1] @ w[2])


def test_derivatives_of_activations(matmul):
    (q, w), x = random_weight("int4", 48, 20), normal(3, 2, 48)

    def loss(x):
        return jnp.sum(jax.vmap(lambda row: jax.checkpoint(matmul)(row, q))(x) ** 2)

    assert_close(jax.jit(jax.grad(loss))(x), 2 * x @ w @ w.T)
    assert_close(jax.jvp(lambda x: matmul(x, q), (x,), (2 * x,))[1], 2 * x @ w)
    assert_close(jax.hessian(lambda v: jnp.sum(matmul(v, q) ** 2))(x[0, 0]), 2 * w @ w.T)


def test_derivatives_of_scales(matmul):
    (q, w), x = random_weight("int4-channel", 48, 20, scale=np.float32), normal(2, 48)
    gradient = jax.grad(lambda q: matmul(x, q).sum(), allow_int=True)(q)
    assert_close(gradient.scale, (x @ w).sum(0) / np.asarray(q.scale, np.float64))


@pytest.mark.parametrize("index", [2, -1, [1, 0, 1], [[3], [0]], [[0, 3, 1], [1, 1, -4]]])
def test_gathered_product(matmul, index):
    (q, w), x = random_weight("int4", 4, 48, 20, order=True), normal(2, 3, 48)
    chosen = w[np.broadcast_to(index, (2, 3))]
    product = functools.partial(matmul, q=q, index=jnp.array(index))
    assert_close(product(x), np.einsum("abk,abkn->abn", x, chosen))
    assert_close(jax.grad(lambda x: product(x).sum())(x), chosen.sum(-1))


def test_gathered_product_under_vmap_and_out_of_range(matmul):
    (q, w), x = random_weight("int8", 4, 48, 20), normal(3, 2, 48)
    y = jax.vmap(lambda x, index: matmul(x, q, index=index))(x, jnp.array([3, 4, 0]))
    assert_close(y[::2], x[::2] @ w[[3, 0]])
    assert np.isnan(y[1]).all()


def test_operator_and_lax_precision():
    (q, w), x = random_weight("int4", 48, 20), normal(2, 48)
    for y in x @ q, jnp.asarray(x) @ q, jquant.matmul(x, q, precision=jax.lax.Precision.DEFAULT):
        assert_close(y, x @ w)


@needs_core
def test_one_row_needs_no_large_temporary_and_a_backward_pass_keeps_none():
    q = jax.eval_shape(lambda: jquant.quantize(jnp.ones((4096, 4096)), "int4"))
    x = jax.ShapeDtypeStruct((1, 4096), jnp.float32)
    memory = jax.jit(jquant.matmul).lower(x, q).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1e6
    kept = jax.eval_shape(lambda x, q: jax.vjp(lambda x: jquant.matmul(x, q), x)[1], x, q)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept)) < 1.1 * q.nbytes


@pytest.mark.parametrize(("scheme", "turn", "cause"), [("int4-g24", 0, "24"), ("int4", 1, "axis")])
def test_auto_falls_back_and_says_so_once(scheme, turn, cause):
    (q, w), x = random_weight(scheme, 48, 48), normal(2, 48)
    q, w = (q.T, w.T) if turn else (q, w)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        assert_close(jquant.matmul(x, q), x @ w)
        jquant.matmul(x[0], q)
    assert [cause in str(notice.message) for notice in notices] == [True]
    with pytest.raises(ValueError, match=cause):
        jquant.matmul(x, q, implementation="cpu")


def test_without_the_core_products_run_in_xla(monkeypatch):
    monkeypatch.setattr(library, "_open", library._open.__wrapped__)
    monkeypatch.setattr(library, "_find", lambda: None)
    (q, w), x = random_weight("int4", 48, 20), normal(2, 48)
    with pytest.warns(jquant.FallbackWarning, match="installed without its CPU kernels"):
        assert_close(jquant.matmul(x, q), x @ w)


@pytest.mark.parametrize(("implementation", "count"), [("auto", 1), ("xla", 0)])
def test_a_tpu_says_once_that_it_decodes_whole_weights(monkeypatch, implementation, count):
    weights = [random_weight(scheme, 48, 20) for scheme in ("int4", "nf4")]
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        for q, w in weights:
            y = jquant.matmul(normal(2, 48), q, implementation=implementation)
            assert_close(y, normal(2, 48) @ w)
    assert [notice.category for notice in notices] == [jquant.FallbackWarning] * count
    for notice in notices:
        assert re.search("'tpu'.*whole weight.*jquant.dequantize", str(notice.message))


@needs_core
def test_lowering_for_another_platform():
    (q, _), x = random_weight("int4", 48, 20), normal(2, 48)

    def lower(implementation, platform):
        product = jax.jit(functools.partial(jquant.matmul, implementation=implementation))
        return product.trace(x, q).lower(lowering_platforms=(platform,)).as_text()

    assert "jquant_matmul" in lower("auto", "cpu")
    assert "jquant_matmul" not in lower("auto", "tpu")
    with pytest.raises(ValueError, match="runs only on the platform 'cpu'"):
        lower("cpu", "tpu")


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (normal(2, 47), {}, r"\(2, 47\) and \(48, 20\)"),
        (normal(2, 48), {"precision": "fastest"}, "Did you mean 'fast'"),
        (normal(2, 48), {"implementation": "XLA"}, "Unknown implementation 'XLA'"),
        (normal(2, 48), {"index": 0}, "must be a stack"),
        (normal(2, 48).astype(np.complex64), {}, "not complex64"),
    ],
)
def test_bad_arguments(x, options, message):
    with pytest.raises(ValueError, match=message):
        jquant.matmul(x, random_weight("int4", 48, 20)[0], **options)
