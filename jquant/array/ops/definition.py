"""The product in XLA, which every back end must equal."""

import jax
import jax.numpy as jnp

from jquant.array.ops.decode import dequantize
from jquant.array.quant_array import QuantArray


def xla_matmul(x: jax.Array, q: QuantArray) -> jax.Array:
    return float32_matmul(x, dequantize(q, x.dtype)).astype(x.dtype)


def float32_matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w`, summed and returned in float32."""
    if x.dtype == jnp.bfloat16:
        # XLA would fold a transposition that made x into the product, and on a CPU it has no such
        # product in bfloat16. Widening both sides serves too, but takes twice the memory.
        x = jax.lax.optimization_barrier(x)
    return jnp.matmul(x, w, precision="highest", preferred_element_type=jnp.float32)
