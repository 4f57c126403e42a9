"""The product in XLA, which every back end must equal."""

import jax
import jax.numpy as jnp

from jquant.array.ops.decode import dequantize
from jquant.array.quant_array import QuantArray


def xla_matmul(x: jax.Array, q: QuantArray) -> jax.Array:
    product = jnp.matmul(
        x, dequantize(q, x.dtype), precision="highest", preferred_element_type=jnp.float32
    )
    return product.astype(x.dtype)
