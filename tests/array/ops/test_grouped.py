"""The grouped product, against a loop over float64 weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.array.ops.grouped import grouped_matmul
from tests.array.ops.test_matmul import assert_close, needs_core
from tests.carried_reference import carrying
from tests.reference import normal, random_weight, relative_error


@pytest.fixture(params=["xla", pytest.param("cpu", marks=needs_core)])
def grouped(request):
    return functools.partial(grouped_matmul, implementation=request.param)


def row_weights(w, sizes, rows):
    """The matrix that each row meets: [rows, in, out]."""
    chosen = np.repeat(w, sizes, axis=0)[:rows]
    return np.pad(chosen, [(0, rows - len(chosen)), (0, 0), (0, 0)])


def expected(x, w, sizes):
    return np.einsum("ri,rio->ro", x, row_weights(w, sizes, len(x)))


def test_groups_of_any_size(grouped):
    (q, w), x = random_weight("int4-asym", 4, 72, 20, order=True), normal(21, 72)
    for sizes in [9, 1, 10, 1], [0, 21, 0, 0], [3, 0, 0, 5], [0, 0, 0, 0], [20, 0, 7, 2]:
        y = grouped(x, q, np.array(sizes))
        np.testing.assert_allclose(y, expected(x, w, sizes), atol=2e-5)
        np.testing.assert_allclose(y, jax.lax.ragged_dot(x, w, np.array(sizes)), atol=2e-5)
    assert grouped(x[:0], q, np.zeros(4, int)).shape == (0, 20)
    assert not grouped(x, q, np.zeros(0, int)).any()


@pytest.mark.parametrize("sizes", [[1, 0, 1, 1], [7, 3, 2, 6]])
def test_members_may_repeat_or_be_out_of_range(grouped, sizes):
    (q, w), x = random_weight("nf4", 30, 64, 20), normal(sum(sizes) + 1, 64)
    members = np.array([29, 2, 30, 29])
    y = jax.jit(grouped)(x, q, np.array(sizes), members)
    with_nan = np.concatenate([w, w[:1] * np.nan])
    np.testing.assert_allclose(y, expected(x, with_nan[members], sizes), atol=2e-5)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, 0)])
def test_vmap(grouped, axes):
    q, w = random_weight("int4", 6, 40, 9)
    args = normal(2, 7, 40), np.array([[5, 1], [2, 5]]), np.array([[4, 0], [1, 5]])
    product = jax.vmap(lambda x, sizes, members: grouped(x, q, sizes, members), axes)
    ys = product(*(a if axis == 0 else a[0] for a, axis in zip(args, axes, strict=True)))
    for at, y in enumerate(ys):
        x, sizes, members = (a[at * (axis == 0)] for a, axis in zip(args, axes, strict=True))
        assert_close(y, expected(x, w[members], sizes))


@pytest.mark.parametrize("sizes", [[5, 0, 2], [1, 0, 1]])
def test_derivatives_ignore_what_unused_rows_hold(grouped, sizes):
    q, w = random_weight("int4-channel", 3, 48, 20, scale=np.float32)
    x, sizes = normal(sum(sizes) + 1, 48), np.array(sizes)
    gradient = jax.grad(lambda x, q: grouped(x, q, sizes).sum(), (0, 1), allow_int=True)
    of_x, of_q = jax.jit(gradient)(jnp.asarray(x).at[-1].set(jnp.nan), q)
    assert_close(of_x, row_weights(w, sizes, len(x)).sum(-1))
    sums = np.stack([part.sum(0) for part in np.split(expected(x, w, sizes), sizes.cumsum()[:2])])
    assert_close(of_q.scale[:, 0], sums / np.asarray(q.scale[:, 0], np.float64))


@needs_core
def test_all_that_a_weight_carries():
    q, _, product = carrying("order zero scale shift hadamard static adapter", 4)
    x, members = normal(7, 64, seed=9), np.array([3, 1])
    y = grouped_matmul(x, q, np.array([2, 4]), members)
    assert relative_error(y[:6], product(x)[members.repeat([2, 4]), range(6)]) < 1e-5
    assert not y[6].any()


@needs_core
def test_an_export_for_any_number_of_rows():
    (q, w), x, sizes = random_weight("int4", 3, 64, 16), normal(6, 64), np.int32([1, 0, 4])
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 64"), x.dtype)
    data = jquant.serving.export(jax.jit(grouped_matmul))(like, q, sizes).serialize()
    assert_close(jquant.serving.deserialize(data).call(x, q, sizes), expected(x, w, sizes))


@needs_core
def test_it_is_one_call_that_copies_no_member():
    q = jax.eval_shape(lambda: jquant.quantize(jnp.ones((8, 1024, 1024)), "int4"))
    x, sizes = jnp.ones((16, 1024)), jnp.full(8, 2)
    compiled = jax.jit(grouped_matmul).lower(x, q, sizes).compile()
    assert compiled.as_text().count("custom_call_target") == 1
    assert compiled.memory_analysis().temp_size_in_bytes < q.nbytes / 8 / 2


def test_bad_arguments(grouped):
    (q, _), x = random_weight("int4", 2, 64, 16), normal(4, 64)
    with pytest.raises(ValueError, match=r"got \(4, 64\), \(2, 64, 16\), \(2,\) and \(3,\)"):
        grouped(x, q, [1, 3], [0, 1, 1])
    with pytest.raises(ValueError, match="Group sizes must be integers, not float32"):
        grouped(x, q, [1.0, 3.0])
