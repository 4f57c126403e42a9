import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jquant.array.views import View
from jquant.calibration.walk import Stream, walk
from jquant.tracing.members import Weight
from jquant.tracing.program import program_of
from tests.reference import normal


def weight(w, cuts=(0, 1), axis=-2, stack=()):
    shape = [size for i, size in enumerate(w.shape) if i not in stack]
    sides = math.prod(shape[cuts[0] : cuts[1]]), math.prod(shape[cuts[1] :])
    packed = *(w.shape[i] for i in stack), *shape[: cuts[0]], *sides
    like = jax.ShapeDtypeStruct(w.shape, w.dtype)
    return Weight("w", "linear", like, lambda: w, View(w.shape, packed, axis, stack))


def seen(model, weights, x):
    """Each product, with the inputs that it gets."""
    program = program_of(model, weights, x)
    stream = Stream(program, [x])
    return [(p, stream.rows(p)[0]) for products in walk(program, [stream]) for p in products]


@pytest.mark.parametrize(
    ("equation", "x_shape", "w_shape", "view", "expected"),
    [
        ("btd,df->btf", (2, 3, 4), (4, 5), {}, lambda x: [x]),
        ("btd,fd->btf", (2, 3, 4), (5, 4), {"axis": -1}, lambda x: [x]),
        ("bdh,hdf->bf", (2, 3, 4), (4, 3, 5), {"cuts": (0, 2)}, lambda x: [x.mT.reshape(2, 1, 12)]),
        ("ebd,edf->ebf", (2, 3, 4), (2, 4, 5), {"cuts": (1, 2)}, lambda x: x[:, :, None]),
        ("bd,edf->bef", (3, 4), (2, 4, 5), {"cuts": (1, 2)}, lambda x: [x[:, None]] * 2),
        ("btf,df->btd", (2, 3, 5), (4, 5), {}, lambda x: []),
    ],
)
def test_each_matrix_gets_its_own_inputs(equation, x_shape, w_shape, view, expected):
    x = normal(*x_shape)
    found = seen(
        lambda ws, x: jnp.einsum(equation, x, ws[0]), [weight(normal(*w_shape), **view)], x
    )
    assert [product.member for product, _ in found] == list(range(len(expected(x))))
    np.testing.assert_array_equal([rows for _, rows in found], expected(x))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scan_is_walked_layer_by_layer(axis):
    def model(ws, x):
        layer = jax.checkpoint(lambda x, w: (x + jax.nn.relu(x) @ w, None))
        return jax.lax.scan(layer, x, jnp.moveaxis(ws[0], axis, 0))[0]

    x, w = normal(2, 3, 4), normal(3, 4, 4)
    found = seen(model, [weight(np.moveaxis(w, 0, axis), stack=(axis,))], x)
    assert len(found) == 3
    for member, (product, rows) in enumerate(found):
        assert (product.member, product.residual is None) == (member, False)
        np.testing.assert_allclose(rows, np.maximum(x, 0), atol=1e-4)
        x = x + np.maximum(x, 0) @ w[member]


def test_norms_are_told_from_other_sources():
    def model(ws, x):
        normed = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True)) * jnp.arange(4.0) + 1
        return normed @ ws[0], jnp.tanh(normed) @ ws[1], (normed + x) @ ws[2]

    found = seen(model, [weight(normal(4, 5))] * 3, normal(2, 3, 4))
    assert [product.after_norm for product, _ in found] == [True, False, False]


def test_only_the_live_variables_are_held():
    def model(ws, x):
        for w in ws:
            x = jnp.tanh(x @ w)
        return x

    weights, x = [weight(normal(4, 4))] * 20, normal(2, 4)
    program = program_of(model, weights, x)
    stream = Stream(program, [x])
    assert [len(stream.values) for _ in walk(program, [stream])] == [1] * 20
    assert len({step.function for step in program.steps}) == 2
