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


def routed(model, w, batch, **view):
    """For each product with a route, the rows of each member that gets any."""
    program = program_of(lambda ws, batch: model(ws[0], *batch), [weight(w, **view)], batch)
    stream = Stream(program, [batch])
    for products in walk(program, [stream]):
        rows, members = stream.routed(products[0])
        own = {p.member: rows[(members == p.member).any(0)].tolist() for p in products}
        yield {member: each for member, each in own.items() if each}


def test_ragged_rows_go_to_the_experts_of_their_layer():
    def model(w, x, sizes):
        return jax.lax.scan(lambda x, ws: (jax.lax.ragged_dot(x, ws, sizes), None), x, w)[0]

    x, w = np.arange(24.0).reshape(6, 4), np.round(4 * normal(2, 3, 4, 4))
    first, second = routed(model, w, (x, np.array([2, 0, 3])), stack=(0, 1))
    assert first == {0: x[:2].tolist(), 2: x[2:5].tolist()}
    assert second == {3: (x[:2] @ w[0, 0]).tolist(), 5: (x[2:5] @ w[0, 2]).tolist()}


def test_gathered_rows_go_to_each_expert_that_their_token_chose():
    def model(w, x, chosen):
        return jnp.einsum("td,tkdf->tkf", x, jnp.take(w, chosen, axis=0))

    x, chosen = np.arange(12.0).reshape(3, 4), np.array([[0, 3], [3, 1], [9, 0]])
    (found,) = routed(model, normal(4, 4, 5), (x, chosen), stack=(0,))
    assert found == {0: x[[0, 2]].tolist(), 1: x[[1]].tolist(), 3: x[[0, 1]].tolist()}


def test_the_steps_compute_the_model():
    def model(ws, ids):
        table, stack = ws
        x = jnp.einsum("td,tdf->tf", table[ids] + table[:3], (stack * ids[0]).mT[ids])
        return x @ (stack[1] / 3) @ table.T, jnp.take(stack, ids + 2, axis=0)

    arrays, batches = [normal(5, 4), normal(3, 4, 4)], np.array([[2, 0, 1], [1, 1, 0]])
    weights = [weight(arrays[0], axis=-1), weight(arrays[1], axis=-1, stack=(0,))]
    program = program_of(model, weights, batches[0])
    stream = Stream(program, list(batches))
    for step in program.steps:
        stream.advance(step)
    for index, ids in enumerate(batches):
        for var, expected in zip(program.outputs, model(arrays, ids), strict=True):
            np.testing.assert_allclose(stream[var][index], expected, atol=1e-5)


def test_all_streams_route_as_the_first_does():
    def model(ws, x):
        chosen = (x @ ws[0]).argmax(-1)
        return chosen, x[chosen] @ ws[1]

    x, w = normal(4, 4), normal(4, 4)
    program = program_of(model, [weight(w)] * 2, x)
    streams = Stream(program, [x]), Stream(program, [x], lambda index, member: jnp.asarray(-w))
    _, rows = (streams[1].rows(product)[0] for (product,) in walk(program, streams))
    np.testing.assert_array_equal(rows[:, 0], x[(x @ w).argmax(-1)])
