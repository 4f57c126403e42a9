"""The low-rank term that `jquant.training.with_adapters` adds to a packed weight.

An op runs on the frozen weight, and a function here adds the term to its result.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jquant.array.quant_array import QuantArray, matrix_size


def frozen(q: QuantArray) -> QuantArray:
    """The weight without its adapter."""
    return q if q.adapter is None else dataclasses.replace(q, adapter=None)


def add_product(
    y: jax.Array, x: jax.Array, q: QuantArray, index: ArrayLike | None = None
) -> jax.Array:
    """Completes `matmul(x, q, index=index)`."""
    if q.adapter is None:
        return y

    def term(left: jax.Array, right: jax.Array, x: jax.Array, index: Any) -> jax.Array:
        if index is None and (x.ndim > 1 or q.ndim == 2):
            return x @ left @ right
        if index is not None:
            left, right = (jnp.take(factor, jnp.asarray(index), axis=0) for factor in (left, right))
        return jnp.einsum("...i,...ir,...ro->...o", x, left, right)

    return y + _split_as(y, term, *_factors(q), x, index).astype(y.dtype)


def add_values(
    values: jax.Array, q: QuantArray, indices: ArrayLike | None = None, axis: int = 0
) -> jax.Array:
    """Completes `dequantize(q)`, or `take(q, indices, axis)`."""
    if q.adapter is None:
        return values

    def term(left: jax.Array, right: jax.Array, indices: Any) -> jax.Array:
        if indices is not None:
            flat, at = jnp.ravel(jnp.asarray(indices)), axis % q.ndim
            left = left if at == q.ndim - 1 else jnp.take(left, flat, at)
            right = right if at == q.ndim - 2 else jnp.take(right, flat, at)
        return (left @ right).reshape(values.shape)

    return (values + _split_as(values, term, *_factors(q), indices)).astype(values.dtype)


def concatenate(weights: list[QuantArray], axis: int) -> tuple[jax.Array, jax.Array] | None:
    """The adapter of weights that are joined: -2 is along their inputs, and -1 their outputs."""
    if all(q.adapter is None for q in weights):
        return None
    pairs = [q.adapter or _of_no_rank(q) for q in weights]
    ranks = [down.shape[-1] for down, _ in pairs]
    # Pieces of one matrix each get ranks of their own. Members of a stack never meet.
    starts = [sum(ranks[:at]) if axis >= -2 else 0 for at in range(len(ranks))]
    total = sum(ranks) if axis >= -2 else max(ranks)
    downs, ups = [], []
    for (down, up), start, rank in zip(pairs, starts, ranks, strict=True):
        margins = [(0, 0)] * (down.ndim - 1) + [(start, total - start - rank)]
        downs.append(jnp.pad(down, margins))
        ups.append(jnp.pad(up.mT, margins).mT)
    down = functools.reduce(jnp.add, downs) if axis == -1 else jnp.concatenate(downs, axis)
    return down, functools.reduce(jnp.add, ups) if axis == -2 else jnp.concatenate(ups, axis)


def _of_no_rank(q: QuantArray) -> tuple[jax.Array, jax.Array]:
    stack, (inputs, outputs) = q.shape[:-2], matrix_size(q)
    return jnp.zeros((*stack, inputs, 0), q.dtype), jnp.zeros((*stack, 0, outputs), q.dtype)


def _factors(q: QuantArray) -> tuple[jax.Array, jax.Array]:
    """Two matrices whose product has the weight's shape."""
    assert q.adapter is not None
    down, up = q.adapter
    return (up.mT, down.mT) if q.spec.transposed else (down, up)


def _split_as(like: jax.Array, term: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """`term(*args)`. Explicit axes have no rule for factors that are split along their stack."""
    if not any(jax.typeof(args[0]).sharding.spec[:-2]):
        return term(*args)
    sharding = jax.typeof(like).sharding
    return jax.jit(jax.sharding.auto_axes(term, out_sharding=sharding))(*args)
