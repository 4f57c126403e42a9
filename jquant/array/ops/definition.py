"""The product in XLA, which every back end must equal."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jquant.array.ops.decode import dequantize
from jquant.array.quant_array import QuantArray


def xla_matmul(x: jax.Array, q: QuantArray) -> jax.Array:
    return float32_matmul(x, dequantize(q, x.dtype)).astype(x.dtype)


def map_members(
    product: Callable[[jax.Array, Any], list[jax.Array]],
    x: jax.Array,
    weights: Sequence[QuantArray],
    members: jax.Array,
) -> list[jax.Array]:
    """x [*tiles, rows, in] times the members [*tiles] of some stacks, copied one at a time."""

    # The checkpoint makes a backward pass copy each again, where it would keep them all.
    @jax.checkpoint
    def of_tile(x: jax.Array, member: jax.Array) -> list[jax.Array]:
        return product(x, jax.tree.map(lambda part: part[member], weights))

    if members.ndim == 0:
        return of_tile(x, members)
    return jax.lax.map(lambda tile: of_tile(*tile), (x, members))


def float32_matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w`, summed and returned in float32."""
    if x.dtype == jnp.bfloat16:
        # XLA would fold a transposition that made x into the product, and on a CPU it has no such
        # product in bfloat16. Widening both sides serves too, but takes twice the memory.
        x = jax.lax.optimization_barrier(x)
    return jnp.matmul(x, w, precision="highest", preferred_element_type=jnp.float32)
