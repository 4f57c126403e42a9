"""Lets a scanned layer use its packed weight where it lies in the stack.

`scan` copies each step's slice of what it scans, which at one row costs more than the product.
So it is given an index to scan, while the stack reaches its body as a constant of the loop.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jquant.array import QuantArray, check
from jquant.array.ops.decode import dequantize
from jquant.array.ops.matmul import matmul


@dataclasses.dataclass(frozen=True, eq=False)
class _Closure:
    """Hides a stack from transformations, as a static value."""

    stack: QuantArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Member:
    """The members of a stack that `index` names."""

    index: jax.Array
    closure: _Closure = dataclasses.field(metadata={"static": True})


Stored = QuantArray | Member
# What code may ask of a parameter that it takes for a float array, and that must then be decoded.
ARRAY_METHODS = ("T", "astype", "reshape", "swapaxes", "transpose")


def hoist(q: QuantArray, rank: int) -> Member:
    """The same weight, with its first `rank` axes as an index."""
    check(q)
    index = jnp.arange(math.prod(q.shape[:rank])).reshape(q.shape[:rank])
    return Member(index, _Closure(_merged(q, rank)))


def select(weight: Stored) -> QuantArray:
    if isinstance(weight, QuantArray):
        return weight
    return jax.tree.map(lambda part: part[weight.index], weight.closure.stack)


def abstract(weight: Stored) -> QuantArray:
    """What `select` would give, to ask about its shape and type."""
    return weight if isinstance(weight, QuantArray) else jax.eval_shape(select, weight)


def decode(weight: Stored, shape: tuple[int, ...], dtype: Any = None) -> jax.Array:
    return dequantize(select(weight), dtype).reshape(shape)


def product(x: jax.Array, weight: Stored, *, transposed: bool, **options: Any) -> jax.Array:
    """x [..., rows, in] times the weight [..., in, out] or its transpose, in x's type."""
    q = weight if isinstance(weight, QuantArray) else weight.closure.stack
    q = (q.T if transposed else q).astype(x.dtype)
    if isinstance(weight, QuantArray):
        return matmul(x, q, **options)
    index, own = weight.index, q.shape[1:-2]
    if own:
        index = index * math.prod(own) + jnp.arange(math.prod(own)).reshape(*own, 1)
        x = jnp.broadcast_to(x, (*own, *x.shape[-2:]))
    return matmul(x, _merged(q, q.ndim - 2), index=index, **options)


def _merged(q: QuantArray, rank: int) -> QuantArray:
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[rank:]), q)
