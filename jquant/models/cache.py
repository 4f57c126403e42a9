"""The KV cache."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jquant.models.architecture import Architecture

# One layer's keys and values, each [batch, kv heads, slots, depth].
LayerCache = tuple[jax.Array, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """A fixed number of slots, which all sequences fill in step. A pytree, made to be donated.

    Attributes:
        layers: Each layer has arrays of its own, so that an update copies nothing.
        real: [batch, slots]; whether a slot holds a token, not padding or nothing yet.
        filled: How many slots are used.
    """

    layers: tuple[LayerCache, ...]
    real: jax.Array
    filled: jax.Array

    @classmethod
    def empty(cls, model: Architecture, batch: int, slots: int, dtype: DTypeLike) -> "Cache":
        shape = batch, model.kv_heads, slots, model.depth
        layers = [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(model.layers)]
        return cls(tuple(layers), jnp.zeros((batch, slots), bool), jnp.zeros((), jnp.int32))

    @property
    def slots(self) -> int:
        return self.real.shape[1]


def write(stored: jax.Array, new: jax.Array, start: jax.Array, axis: int) -> jax.Array:
    new = new.astype(stored.dtype)
    return lax.dynamic_update_slice_in_dim(stored, new, start, axis, allow_negative_indices=False)
