"""RMSNorm and LayerNorm, whose result for a row does not depend on how many rows there are."""

import functools
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax


def normalize(
    x: jax.Array, params: Mapping[str, jax.Array], epsilon: float, centers: bool, offset: float = 0
) -> jax.Array:
    """Along the last axis, in float32 at least. `params` has a `scale`, and may have a `bias`."""
    y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    y = y - _mean(y) if centers else y
    scale = params["scale"].astype(y.dtype)
    y *= lax.rsqrt(_mean(y * y) + epsilon) * (scale + offset if offset else scale)
    return (y + params["bias"] if "bias" in params else y).astype(x.dtype)


def _mean(x: jax.Array) -> jax.Array:
    return ordered_sum(x)[..., None] / x.shape[-1]


def ordered_sum(x: jax.Array) -> jax.Array:
    """Along the last axis. On a CPU, XLA sums few rows in another order than many.

    A last bit that differs can flip an activation's rounding, and in the end a token. A prompt's
    answer would then depend on its neighbours in the batch.
    """
    while jax.default_backend() == "cpu" and (parts := _small_factor(x.shape[-1])):
        x = functools.reduce(operator.add, jnp.split(x, parts, -1))
    return x.sum(-1)


def _small_factor(size: int) -> int | None:
    return next((factor for factor in (8, 4, 2, 3, 5, 7, 11, 13) if size % factor == 0), None)
