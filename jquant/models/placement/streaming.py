"""Brings offloaded weights into a compiled program, each just before it is used.

A host callback delivers them. It depends on the result before it, so XLA cannot run it early, and
gives every delivery the same buffers.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.array.trees import Offloaded, offloaded_leaves
from jquant.formats.bitstream import aligned_empty
from jquant.models.placement.offload_store import OffloadStore


class FetchGroup(NamedTuple):
    """Parameters that are fetched together: a block's, or some rows of a table or a head.

    Attributes:
        store: A weak reference, as JAX keeps compiled programs after their model is gone.
        outline: The parameters' tree, of shapes and types.
    """

    store: weakref.ref[OffloadStore]
    number: int
    outline: Any

    def live_store(self) -> OffloadStore:
        if (store := self.store()) is None:
            raise ValueError(
                "These parameters are offloaded, and went with their model. Keep a reference to "
                "what load_model returned."
            )
        return store

    def fetch(self, after: jax.Array, in_cycle: bool = True) -> Any:
        def deliver(_: jax.Array) -> list[np.ndarray]:
            return (OffloadStore.stream if in_cycle else OffloadStore.read)(
                self.live_store(), self.number
            )

        self.live_store()
        shapes, tree = jax.tree.flatten(self.outline)
        token = lax.stop_gradient(after[(-1,) * after.ndim])
        arrays = jax.pure_callback(deliver, shapes, token, vmap_method="sequential")
        return jax.tree.unflatten(tree, arrays)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class OffloadedArray(Offloaded):
    """Stands for an offloaded array in a model's parameters. To `jit` it is a constant."""

    shape: tuple[int, ...]
    dtype: np.dtype
    groups: tuple[FetchGroup, ...] = dataclasses.field(repr=False)
    index: int = dataclasses.field(repr=False)

    @property
    def T(self) -> np.ndarray:  # noqa: N802
        return np.asarray(self).T

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        chunks = (group.live_store().read(group.number)[self.index] for group in self.groups)
        whole, start = aligned_empty(self.shape, self.dtype), 0
        for chunk in chunks:
            if chunk.shape == self.shape:
                whole[...] = chunk
                break
            axis = int(chunk.shape[0] == self.shape[0])
            whole.swapaxes(0, axis)[start : start + chunk.shape[axis]] = chunk.swapaxes(0, axis)
            start += chunk.shape[axis]
        return whole


def fetch_block(params: Any, after: jax.Array) -> Any:
    """A block's parameters. If they are offloaded, they arrive once `after` is computed."""
    groups = _groups(params)
    return groups[0].fetch(after) if groups else params


def streamed(layer: Any, params: Any) -> Any:
    """A table or a head as it is; or, if it is offloaded, what applies it chunk by chunk."""
    return _Chunked(layer, groups) if (groups := _groups(params)) else layer


def _groups(params: Any) -> tuple[FetchGroup, ...]:
    return next((leaf.groups for leaf in offloaded_leaves(params)), ())


class _Chunked(NamedTuple):
    layer: nn.Dense | nn.Embed
    groups: tuple[FetchGroup, ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._look_up(x) if isinstance(self.layer, nn.Embed) else self._product(x, None)

    def attend(self, x: jax.Array) -> jax.Array:
        return self._product(x, "attend")

    def _product(self, x: jax.Array, method: str | None) -> jax.Array:
        results = [x]
        for group, layer, _ in self._chunks():
            results.append(layer.apply({"params": group.fetch(results[-1])}, x, method=method))
        return jnp.concatenate(results[1:], axis=-1)

    def _look_up(self, ids: jax.Array) -> jax.Array:
        """Fetches only the chunks that hold one of the ids. An id in none of them gives NaN."""

        def fill(group: FetchGroup, layer: Any, own: jax.Array, at: jax.Array, x: jax.Array) -> Any:
            rows = layer.apply({"params": group.fetch(x, in_cycle=False)}, at)
            return jnp.where(own[..., None], rows, x)

        x = jnp.full((*ids.shape, self.layer.features), jnp.nan, self.layer.dtype)
        ids = jnp.where(ids < 0, ids + self.layer.num_embeddings, ids)
        for group, layer, start in self._chunks():
            own = (ids >= start) & (ids < start + layer.num_embeddings)
            step = functools.partial(fill, group, layer, own, ids - start)
            x = lax.cond(own.any(), step, lambda x: x, x)
        return x

    def _chunks(self) -> Iterator[tuple[FetchGroup, Any, int]]:
        """Each with a layer of its size, and its first row."""
        embeds, start = isinstance(self.layer, nn.Embed), 0
        for group in self.groups:
            (weight,) = group.outline.values()
            rows = weight.shape[0 if embeds else 1]
            size = {"num_embeddings" if embeds else "features": rows}
            yield group, self.layer.clone(parent=None, name=None, **size), start
            start += rows
