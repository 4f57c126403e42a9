"""Each way to use a weight gives the float function's results on the decoded weight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jquant
from tests.reference import normal, relative_error
from tests.twins import decodes, packed_slices, twin

SCHEME = {"rules": [{"match": "matrix", "scheme": "int4", "method": "minmax"}]}
X, IDS = normal(2, 3, 32), np.array([[3, 0, 2], [1, 1, 0]])


def convert(fn, shape, *args, config=SCHEME):
    floats = {"matrix": jnp.asarray(np.random.default_rng(1).normal(0, 0.2, shape), jnp.float32)}

    def model(params, *args):
        return fn(params["matrix"], *args)

    packed_model, packed = jquant.quantize_function(model, floats, config, *args)
    return model, twin(floats, packed), packed_model, packed


def check_fused(fn, shape, packed_shape, axis, *args):
    model, floats, packed_model, packed = convert(fn, shape, *args)
    q = packed["matrix"]
    assert (q.shape, -1 if q.spec.transposed else -2) == (packed_shape, axis)
    got, want = jax.jit(packed_model)(packed, *args), jax.jit(model)(floats, *args)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert relative_error(got, want) < (3e-6 if got.dtype == np.float32 else 2e-2)
    assert "not fused" not in jquant.summary(packed)
    assert not decodes(packed_model, packed, *args)
    return packed_model, packed


def einsum(equation):
    return lambda w, x: jnp.einsum(equation, x, w)


def bfloat16(w, x):
    return x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16).T


def split_heads(w, x):
    return jnp.einsum("btd,dnh->bnth", x, w.reshape(32, 3, 16))


def by_head(w, x):
    return jnp.einsum("bnd,ndh->bnh", x, w.reshape(3, 32, 16))


PRODUCTS = {
    "plain": (lambda w, x: x @ w, (32, 48), (32, 48), -2),
    "left": (lambda w, x: w @ x[0, 0], (48, 32), (48, 32), -1),
    "cast": (bfloat16, (48, 32), (48, 32), -1),
    "scaled": (lambda w, x: x @ checkpoint_name(x[0, 0, 0] * w / 3, "w"), (32, 5), (32, 5), -2),
    "one output": (lambda w, x: x @ w, (32, 1), (32, 1), -2),
    "split heads": (split_heads, (32, 48), (32, 48), -2),
    "split into a stack": (by_head, (96, 16), (3, 32, 16), -2),
    "inputs reversed": (einsum("btd,tdf->fb"), (3, 32, 16), (96, 16), -2),
    "inputs in the middle": (einsum("btd,kndh->kbtnh"), (2, 3, 32, 16), (2, 3, 32, 16), -2),
    "inputs apart": (einsum("btd,tfd->bf"), (3, 16, 32), (3, 16, 32), -1),
    "two output axes": (einsum("btd,nfd->bntf"), (2, 16, 32), (32, 32), -1),
    "batched": (lambda w, x: x @ w, (2, 32, 16), (2, 32, 16), -2),
    "repeated": (lambda w, x: x @ jnp.broadcast_to(w, (2, 32, 16)), (32, 16), (32, 16), -2),
}


@pytest.mark.parametrize("case", PRODUCTS.values(), ids=PRODUCTS)
def test_products(case):
    check_fused(*case, X)


def step(x, w):
    return jnp.tanh(x @ w), x.sum()


def in_while(w, x):
    def body(carry):
        i, x, w = carry
        return i + 1, step(x, w[i])[0], w

    return lax.while_loop(
        lambda carry: (carry[0] < 3) & (carry[1] @ w[0] < 99).all(), body, (0, x, w)
    )[1]


def unrolled(w, x):
    for layer in (*w[:2], *jnp.unstack(w), *jnp.split(w, 4)[3]):
        x, _ = step(x, layer)
    return x


def nested(w, x):
    inner = jax.checkpoint(lambda x, ws: lax.scan(jax.jit(step), x, ws, reverse=True))
    return lax.scan(inner, x, w.reshape(2, 2, 32, 32))[0]


def top_two(w, x):
    chosen = lax.top_k(x[..., :4], 2)[1]
    return jnp.einsum("btkd,btkdf->btf", jnp.einsum("btd,btkdf->btkf", x, w[chosen]), w[chosen])


def ragged(w, x):
    return lax.ragged_dot(x.reshape(6, 32), w, jnp.array([2, 0, 1, 2][: len(w)]))


def ragged_layers(w, x):
    def layer(x, experts):
        return ragged(experts, x).reshape(x.shape), None

    return lax.scan(layer, x, w.reshape(2, 2, 32, 32))[0]


def until_small(w, x):
    """Each row takes its own number of steps."""
    return lax.while_loop(lambda x: jnp.abs(x).max() > 0.1, lambda x: x @ w[1] / 2, x)


def either(w, x):
    return lax.cond(x.sum() > 0, lambda: x @ w[0], lambda: -x)


def handed_back(w, x):
    x, w = lax.scan(jax.checkpoint(lambda x, w: (step(x, w)[0], w)), x, w)
    return x @ w[0]


STACKS = {
    "mapped while": lambda w, x: jax.vmap(until_small, (None, 0))(w, x[0] * np.c_[[0, 1, 9]]),
    "mapped cond": lambda w, x: jax.vmap(either, (None, 0))(w, x.reshape(6, 32)),
    "handed back": handed_back,
    "scan": lambda w, x: lax.scan(step, x, w)[0],
    "part of a scan": lambda w, x: lax.scan(step, x, w[1:], unroll=2)[0],
    "nested": nested,
    "while": in_while,
    "cond": lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w[0], lambda: x @ w[-1]),
    "unrolled": unrolled,
    "experts by token": top_two,
    "ragged": ragged,
    "ragged in a scan": ragged_layers,
}


@pytest.mark.parametrize("fn", STACKS.values(), ids=STACKS)
def test_stacks_are_used_where_they_lie(fn):
    model, packed = check_fused(fn, (4, 32, 32), (4, 32, 32), -2, X)
    assert not packed_slices(model, packed, X)


def test_experts_with_two_matrices_each():
    def merged(w, x):
        return ragged(w.transpose(0, 3, 1, 2).reshape(4, 32, 32), x)

    check_fused(merged, (4, 2, 16, 32), (4, 32, 32), -1, X)
    side_by_side = lambda w, x: ragged(w.swapaxes(1, 2).reshape(4, 32, 32), x)  # noqa: E731
    check_fused(side_by_side, (4, 2, 32, 16), (4, 2, 32, 16), -2, X)


def test_an_axis_that_is_scanned_moves_to_the_front():
    def fn(w, x):
        return lax.scan(step, x, w.swapaxes(0, 1))[0]

    model, _, packed_model, packed = convert(fn, (32, 4, 32), X)
    floats = {"matrix": jquant.dequantize(packed["matrix"]).swapaxes(0, 1)}
    assert relative_error(packed_model(packed, X), model(floats, X)) < 3e-6
    assert not decodes(packed_model, packed, X)


def tied(w, ids):
    return (w[ids] + w[:3] + lax.dynamic_slice_in_dim(w, ids[0, 0], 3)) @ w.T


def in_scan(w, ids):
    return lax.scan(lambda _, table: (None, table[ids]), None, w)[1]


TABLES = {
    "index": (lambda w, ids: w[ids], (40, 32), (40, 32), -1),
    "one row": (lambda w, ids: w[ids[0, 0]], (40, 32), (40, 32), -1),
    "mapped": (lambda w, ids: jax.vmap(lambda i: w[i])(ids[0]), (40, 32), (40, 32), -1),
    "columns": (lambda w, ids: w[:, ids], (32, 40), (32, 40), -2),
    "three axes": (lambda w, ids: w[ids], (40, 2, 16), (40, 32), -1),
    "codebooks": (lambda w, ids: jax.vmap(lambda t, i: t[i])(w, ids), (2, 8, 32), (2, 8, 32), -1),
    "in a scan": (in_scan, (3, 8, 32), (3, 8, 32), -1),
    "tied": (tied, (40, 32), (40, 32), -1),
}


@pytest.mark.parametrize("case", TABLES.values(), ids=TABLES)
def test_tables(case):
    check_fused(*case, IDS)


@pytest.mark.parametrize(
    "look",
    [
        lambda w, ids: jnp.take(w, ids, axis=0),
        lambda w, ids: w.at[ids].get(mode="clip"),
        lambda w, ids: w.at[ids].get(mode="fill", fill_value=7),
        lambda w, ids: jnp.einsum("d,idf->if", X[0, 0], jnp.take(w, ids, axis=0)),
    ],
)
def test_indices_out_of_range_give_what_jax_gives(look):
    ids = np.array([-1, 4, 2, -9])
    model, floats, packed_model, packed = convert(look, (4, 32, 16), ids)
    np.testing.assert_allclose(packed_model(packed, ids), model(floats, ids), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "strides", "padding", "numbers", "packed_shape", "axis"),
    [
        ((2, 3, 8, 16), (2, 3), "SAME", ("NHWC", "HWIO", "NHWC"), (48, 16), -2),
        ((16, 8, 1, 1), (2, 1), ((1, 2), (0, 0)), ("NHWC", "OIHW", "NCHW"), (16, 8), -1),
        ((16, 8, 2, 2), (3, 2), "VALID", ("NHWC", "OIHW", "CHWN"), (16, 32), -1),
    ],
)
def test_convolutions_of_pixels_and_patches(shape, strides, padding, numbers, packed_shape, axis):
    def fn(w, x):
        return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=numbers)

    check_fused(fn, shape, packed_shape, axis, normal(2, 7, 5, 8))


@jax.custom_vjp
def doubled_backward(x, w):
    return x @ w


doubled_backward.defvjp(lambda x, w: (x @ w, w), lambda w, dy: (2 * dy @ w.T, None))
halved_forward = jax.custom_jvp(lambda x, w: x @ w)
halved_forward.defjvp(lambda args, ds: (args[0] @ args[1], ds[0] @ args[1] / 2))


@pytest.mark.parametrize("product", [doubled_backward, halved_forward])
def test_custom_derivatives_keep_their_rules(product):
    def fn(w, x):
        return lax.scan(lambda x, w: (jnp.sin(product(x, w)), None), x, w)[0].sum()

    check_fused(fn, (2, 32, 32), (2, 32, 32), -2, X)
    model, floats, packed_model, packed = convert(fn, (2, 32, 32), X)
    got = jax.grad(jax.jit(packed_model), 1)(packed, X)
    assert relative_error(got, jax.grad(model, 1)(floats, X)) < 1e-5


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda w, x: jnp.tanh(w).sum(), "decoded for tanh"),
        (lambda w, x: (x @ w.T).sum(), "other axes than those that it is grouped along"),
        (lambda w, x: (x @ w[:, :8]).sum(), "decoded for a product"),
        (lambda w, x: w[2:5, 3:9].sum(), "decoded for slice"),
        (lambda w, x: lax.scan(lambda w, _: (w[::-1], None), w, length=2)[0][0, 1], "for scan"),
    ],
)
def test_any_other_use_is_decoded_and_reported(other, cause):
    def fn(w, x):
        return x @ w + x[::-1] @ w + other(w, x)

    with pytest.warns(jquant.FallbackWarning, match=f"100% .* matrix is .*{cause}") as caught:
        model, floats, packed_model, packed = convert(fn, (32, 32), X)
    assert len(caught) == 1
    assert "not fused: decoded" in jquant.summary(packed)
    assert relative_error(packed_model(packed, X), model(floats, X)) < 1e-5
