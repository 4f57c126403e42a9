"""Each operation on a packed weight, against all that the weight can carry."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant import training
from jquant.formats.activations import Activations
from jquant.interop import deepspeed
from tests.carried_reference import INPUTS, OUTPUTS, carrying
from tests.reference import normal, relative_error

UNROUNDED = "order zero double scale shift adapter"
ALL = f"{UNROUNDED} hadamard static"
X, IDS, MEMBERS = normal(3, INPUTS, seed=9), np.array([5, 0, -1]), np.array([1, 0, 1])


def assert_close(got, want):
    assert relative_error(got, want) < 1e-5


def results(q):
    """One program, as compiling is most of the cost."""
    first = jax.tree.map(lambda part: part[0], q)
    table, module = {"params": {"embedding": first.T}}, jquant.QuantEmbed(OUTPUTS, INPUTS)
    dense = nn.Dense(OUTPUTS, use_bias=False)
    dense, kernel = jquant.linen.quantize_model(dense, {"params": {"kernel": first}}, None, X)
    return {
        "dequantize": jquant.dequantize(q.T),
        "take": jquant.take(q, IDS, 1),
        "embed": module.apply(table, IDS),
        "transposed": X[:, :OUTPUTS] @ q.T,
        "grad": jax.grad(lambda x: (x @ first).sum())(X),
        "matmul": X @ jquant.relayout(q),
        "scan": jax.lax.map(lambda member: X @ member, q),
        "index": jquant.matmul(X, q, index=MEMBERS),
        "attend": module.apply(table, X, method="attend"),
        "converted": dense.apply(kernel, X),
    }


@pytest.mark.filterwarnings("ignore::jquant.FallbackWarning")
def test_reading_and_multiplying():
    q, w, product = carrying(ALL, 2)
    y, turned = product(X), w.swapaxes(1, 2)
    want = dict(dequantize=turned, take=w[:, IDS], embed=turned[0, IDS], matmul=y, scan=y)
    want |= dict(transposed=X[:, :OUTPUTS] @ turned, grad=np.tile(w[0].sum(1), (3, 1)))
    want |= dict(index=y[MEMBERS, range(3)], attend=y[0], converted=y[0])
    for name, got in jax.jit(results)(q).items():
        assert relative_error(got, want[name]) < 1e-5, name
    assert "plus an adapter of rank 2" in jquant.summary({"layer": q})


@pytest.mark.filterwarnings("ignore::jquant.FallbackWarning")
@pytest.mark.parametrize(("axis", "cut"), [(0, 1), (1, 16), (2, 5)])
def test_split_and_update_slice(axis, cut):
    q, w, product = carrying(ALL, 2)
    first, second = jquant.split(q, [cut], axis)
    assert_close(jquant.dequantize(second), np.split(w, [cut], axis)[1])
    if axis == 1:
        assert_close(X[:, :cut] @ first + X[:, cut:] @ second, product(X))
    else:
        assert_close(X @ jquant.update_slice(q, second, cut, axis), product(X))


@pytest.mark.filterwarnings("ignore::jquant.FallbackWarning")
@pytest.mark.parametrize(
    ("left", "right", "axis"),
    [
        ("hadamard static", ALL, 0),
        (ALL, ALL, 1),
        ("order", UNROUNDED, 2),
    ],
)
def test_weights_that_differ_join(left, right, axis, tmp_path):
    a, b = carrying(left, 2), carrying(right, 2, seed=1)
    q = jquant.concatenate([a.q, b.q], axis)
    jquant.save(tmp_path / "q", dataclasses.replace(q, adapter=None))
    q = dataclasses.replace(jquant.load(tmp_path / "q"), adapter=q.adapter)
    if axis == 1:
        assert_close(np.hstack([X, -X]) @ q, a.product(X) + b.product(-X))
    else:
        assert_close(X @ q, np.concatenate([a.product(X), b.product(X)], axis))


def test_an_order_is_undone_only_where_it_must_be_and_not_in_silence():
    a, b = carrying("order"), carrying("order", seed=1)
    _, back = jquant.split(jquant.concatenate([a.q, b.q], 0), 2, 0)
    assert jax.tree.all(jax.tree.map(np.array_equal, back, b.q))
    assert jquant.concatenate([b.q, back]).scheme == b.q.scheme
    with pytest.warns(jquant.FallbackWarning, match="undoes the order"):
        joined = jax.jit(jquant.concatenate)([a.q, b.q])
    assert_close(jquant.dequantize(joined), np.hstack([a.values, b.values]))


def test_what_no_one_weight_can_hold():
    a, b = carrying("hadamard static").q, carrying("hadamard static", seed=1).q
    for call, message in [
        (lambda: jquant.concatenate([a, b]), "their input_peak"),
        (lambda: jquant.concatenate([a, carrying("dynamic").q]), "their activations"),
        (lambda: jquant.split(a, [8], 0), "blocks of 16, and 8 is inside"),
        (lambda: deepspeed.to_fp_bytes(a, 8), "rounds its inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert np.isnan(jax.jit(lambda a, b: X @ jquant.concatenate([a, b]))(a, b)).all()


def test_deepspeeds_writers_take_a_packed_weight():
    q, w, _ = carrying("order scale hadamard adapter")
    back = deepspeed.from_fp_bytes(deepspeed.to_fp_bytes(q.T, 12, 32), q.T.shape, 12, 32)
    assert relative_error(jquant.dequantize(back), w.T) < 2**-8


def test_merging_keeps_the_order_the_rotation_and_the_size():
    """Groups differ so much in size that any other order would lose the small ones."""
    stored = normal(INPUTS, 32) * np.float32([1, 1, 30, 30]).repeat(16)[:, None]
    scheme = jquant.Scheme("int8", (16, 1), double_quant=2)
    order = carrying("order").q.order
    q = dataclasses.replace(jquant.quantize(stored, scheme), order=order)
    zeros = {"a": dict(down=jnp.zeros((INPUTS, 1)), up=jnp.zeros((1, 32)))}
    merged = training.merge_adapters({"a": q}, zeros)["a"]
    assert merged.nbytes == q.nbytes
    assert relative_error(jquant.dequantize(merged)[order[:16]], stored[:16]) < 0.02

    q, w, _ = carrying("order scale hadamard")
    zeros["a"]["up"] = jnp.zeros((1, OUTPUTS))
    scheme = jquant.Scheme("int8", (16, 1), activations=q.spec.activations)
    merged = training.merge_adapters({"a": q}, zeros, scheme=scheme)["a"]
    assert relative_error(jquant.dequantize(merged), w) < 0.01


def test_a_layer_applies_the_rounding_that_it_declares():
    layer = jquant.QuantDense(
        OUTPUTS, False, scheme=jquant.Scheme("int4", (16, 1), activations=Activations("int8"))
    )
    got = layer.apply({"params": {"kernel": carrying("").q}}, X)
    assert_close(got, carrying("dynamic").product(X))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_xla_multiplies_16_bit_rows_that_were_taken_from_a_table(dtype):
    """They reach the product as a transposition, which XLA would fold into it."""
    q, w, _ = carrying("")

    def logits(q):
        return jquant.matmul(jquant.take(q.T, IDS[None]), q, implementation="xla")

    got = jax.jit(logits)(q.astype(dtype))
    assert got.dtype == dtype
    assert relative_error(got, w.T[IDS[None]] @ w) < 2 * jnp.finfo(dtype).eps
