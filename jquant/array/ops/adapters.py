"""The low-rank term that `jquant.training.with_adapters` adds to a packed weight.

An op runs on the frozen weight, and a function here adds the term to its result.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jquant.array.quant_array import QuantArray


def frozen(q: QuantArray) -> QuantArray:
    """The weight without its adapter."""
    return q if q.adapter is None else dataclasses.replace(q, adapter=None)


def add_product(
    y: jax.Array, x: jax.Array, q: QuantArray, index: ArrayLike | None = None
) -> jax.Array:
    """Completes `matmul(x, q, index=index)`."""
    if q.adapter is None:
        return y
    left, right = _factors(q)
    if index is None and (x.ndim > 1 or q.ndim == 2):
        return y + (x @ left @ right).astype(y.dtype)
    if index is not None:
        left, right = (jnp.take(factor, jnp.asarray(index), axis=0) for factor in (left, right))
    return y + jnp.einsum("...i,...ir,...ro->...o", x, left, right).astype(y.dtype)


def add_values(
    values: jax.Array, q: QuantArray, indices: ArrayLike | None = None, axis: int = 0
) -> jax.Array:
    """Completes `dequantize(q)`, or `take(q, indices, axis)`."""
    if q.adapter is None:
        return values
    left, right = _factors(q)
    if indices is not None:
        flat, axis = jnp.ravel(jnp.asarray(indices)), axis % q.ndim
        left = left if axis == q.ndim - 1 else jnp.take(left, flat, axis)
        right = right if axis == q.ndim - 2 else jnp.take(right, flat, axis)
    return (values + (left @ right).reshape(values.shape)).astype(values.dtype)


def _factors(q: QuantArray) -> tuple[jax.Array, jax.Array]:
    """Two matrices whose product has the weight's shape."""
    assert q.adapter is not None
    down, up = q.adapter
    return (up.mT, down.mT) if q.spec.transposed else (down, up)
