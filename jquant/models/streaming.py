"""Brings offloaded weights into a compiled program, each just before it is used.

A host callback delivers them. It depends on the result before it, so XLA cannot run it early, and
gives every delivery the same buffers.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.checkpoint.bitstream import aligned_empty
from jquant.models.shelf import Shelf


class Parcel(NamedTuple):
    """Parameters that are fetched together: a block's, or some rows of a table or a head.

    Attributes:
        shelf: A weak reference, as JAX keeps compiled programs after their model is gone.
        outline: The parameters' tree, of shapes and types.
    """

    shelf: weakref.ref[Shelf]
    number: int
    outline: Any

    def home(self) -> Shelf:
        if (shelf := self.shelf()) is None:
            raise ValueError(
                "These parameters are offloaded, and went with their model. Keep a reference to "
                "what load_model returned."
            )
        return shelf

    def fetch(self, after: jax.Array, in_cycle: bool = True) -> Any:
        def deliver(_: jax.Array) -> list[np.ndarray]:
            return (Shelf.stream if in_cycle else Shelf.read)(self.home(), self.number)

        self.home()
        shapes, tree = jax.tree.flatten(self.outline)
        token = lax.stop_gradient(after[(-1,) * after.ndim])
        arrays = jax.pure_callback(deliver, shapes, token, vmap_method="sequential")
        return jax.tree.unflatten(tree, arrays)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """Stands for an offloaded array in a model's parameters. To `jit` it is a constant."""

    shape: tuple[int, ...]
    dtype: np.dtype
    parcels: tuple[Parcel, ...] = dataclasses.field(repr=False)
    index: int = dataclasses.field(repr=False)

    @property
    def T(self) -> np.ndarray:  # noqa: N802
        return np.asarray(self).T

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        pieces = (parcel.home().read(parcel.number)[self.index] for parcel in self.parcels)
        whole, start = aligned_empty(self.shape, self.dtype), 0
        for piece in pieces:
            if piece.shape == self.shape:
                whole[...] = piece
                break
            axis = int(piece.shape[0] == self.shape[0])
            whole.swapaxes(0, axis)[start : start + piece.shape[axis]] = piece.swapaxes(0, axis)
            start += piece.shape[axis]
        return whole


def is_stored(node: object) -> bool:
    return isinstance(node, Stored)


def offloaded_bytes(params: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in _stored(params))


def fetched(params: Any, after: jax.Array) -> Any:
    """A block's parameters. If they are offloaded, they arrive once `after` is computed."""
    parcels = _parcels(params)
    return parcels[0].fetch(after) if parcels else params


def streamed(layer: Any, params: Any) -> Any:
    """A table or a head as it is; or, if it is offloaded, what applies it piece by piece."""
    return _Piecewise(layer, parcels) if (parcels := _parcels(params)) else layer


def _stored(params: Any) -> Iterator[Stored]:
    return filter(is_stored, jax.tree.leaves(params, is_leaf=is_stored))


def _parcels(params: Any) -> tuple[Parcel, ...]:
    return next((leaf.parcels for leaf in _stored(params)), ())


class _Piecewise(NamedTuple):
    layer: nn.Dense | nn.Embed
    parcels: tuple[Parcel, ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._look_up(x) if isinstance(self.layer, nn.Embed) else self._product(x, None)

    def attend(self, x: jax.Array) -> jax.Array:
        return self._product(x, "attend")

    def _product(self, x: jax.Array, method: str | None) -> jax.Array:
        results = [x]
        for parcel, layer, _ in self._pieces():
            results.append(layer.apply({"params": parcel.fetch(results[-1])}, x, method=method))
        return jnp.concatenate(results[1:], axis=-1)

    def _look_up(self, ids: jax.Array) -> jax.Array:
        """Fetches only the pieces that hold one of the ids. An id in none of them gives NaN."""

        def fill(parcel: Parcel, layer: Any, own: jax.Array, at: jax.Array, x: jax.Array) -> Any:
            rows = layer.apply({"params": parcel.fetch(x, in_cycle=False)}, at)
            return jnp.where(own[..., None], rows, x)

        x = jnp.full((*ids.shape, self.layer.features), jnp.nan, self.layer.dtype)
        ids = jnp.where(ids < 0, ids + self.layer.num_embeddings, ids)
        for parcel, layer, start in self._pieces():
            own = (ids >= start) & (ids < start + layer.num_embeddings)
            step = functools.partial(fill, parcel, layer, own, ids - start)
            x = lax.cond(own.any(), step, lambda x: x, x)
        return x

    def _pieces(self) -> Iterator[tuple[Parcel, Any, int]]:
        """Each with a layer of its size, and its first row."""
        embeds, start = isinstance(self.layer, nn.Embed), 0
        for parcel in self.parcels:
            (weight,) = parcel.outline.values()
            rows = weight.shape[0 if embeds else 1]
            size = {"num_embeddings" if embeds else "features": rows}
            yield parcel, self.layer.clone(parent=None, name=None, **size), start
            start += rows
