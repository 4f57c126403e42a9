"""Operators that read or write where an array says. A lookup that is out of range gives NaN."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

_UPDATES = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}


def from_zero(index: Array) -> Array:
    """Only torch's `x[index]` counts from the end. Elsewhere a negative index is out of range."""
    return jnp.where(index < 0, jnp.iinfo(index.dtype).max, index)


def _key(indices: Sequence[Array | None]) -> tuple:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    values = values.astype(x.dtype)
    *before, mask = indices
    if mask is None or mask.dtype != bool:
        places = x.at[_key(indices)]
        return places.add(values) if accumulate else places.set(values)
    if any(index is not None for index in before) or (before and values.size > 1):
        raise ValueError("it assigns by a mask and by other indices at once. Use torch.where.")
    rest = x.ndim - len(before) - mask.ndim
    if values.ndim > rest and values.shape[-rest - 1] > 1:  # One for each place that is set.
        values = _spread(values.reshape(values.shape[-rest - 1 :]), mask)
    mask = mask.reshape(*mask.shape, *[1] * rest)
    return jnp.where(mask, x + values if accumulate else values, x).reshape(x.shape)


def _spread(values: Array, mask: Array) -> Array:
    """At each true place, the next of the values."""
    return values[(mask.cumsum() - 1).clip(0).reshape(mask.shape)]


def _masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    return jnp.where(mask, _spread(source.ravel(), mask), x) if source.size else x


def _places(dim: int, index: Array) -> tuple[Array, ...]:
    """torch does not broadcast `index`, which may be shorter than the array along any axis."""
    places = list(jnp.ix_(*map(jnp.arange, index.shape)))
    places[dim] = from_zero(index)
    return tuple(places)


def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    """torch takes a tensor of no axes for a vector of one."""
    places = _places(dim, jnp.atleast_1d(index))
    return jnp.atleast_1d(x).at[places].get(mode="fill").reshape(index.shape)


def _scatter(
    x: Array, dim: int, index: Array, source: Any, reduce: str = "set", include_self: bool = True
) -> Array:
    source, places = jnp.asarray(source, x.dtype), _places(dim, index)
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    if not include_self:
        # Any one of a place's new values is neutral to their least and their greatest.
        x = x.at[places].set({"sum": 0, "mean": 0, "prod": 1}.get(reduce, source))
    y = getattr(x.at[places], _UPDATES.get(reduce, reduce))(source)
    if reduce != "mean":
        return y
    counts = jnp.full_like(x, include_self).at[places].add(1).clip(1)
    return y / counts if jnp.issubdtype(x.dtype, jnp.inexact) else y // counts


def _embedding_bag(
    weight: Array,
    ids: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Array, None, None, None]:
    """The other results serve only torch's backward pass."""
    ids = from_zero(ids)
    count, rows = offsets.shape[0] - include_last_offset, jnp.take(weight, ids, 0)
    rows = rows if weights is None else rows * weights[:, None]
    bags = (jnp.arange(ids.shape[0])[:, None] >= offsets).sum(1) - 1
    bags = jnp.where(ids == padding_idx, count, bags)  # Updates past the end are dropped.
    index, empty = jnp.broadcast_to(bags[:, None], rows.shape), jnp.zeros((count, rows.shape[1]))
    return _scatter(empty, 0, index, rows, ("sum", "mean", "amax")[mode], False), None, None, None


OPS: dict[str, Callable[..., Any]] = {
    "embedding": lambda weight, ids, *training: jnp.take(weight, from_zero(ids), 0),
    "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
    "index_select": lambda x, dim, index: jnp.take(x, from_zero(index).ravel(), dim),
    "index.Tensor": lambda x, indices: x.at[_key(indices)].get(mode="fill"),
    "gather": _gather,
    "index_put": _index_put,
    "masked_scatter": _masked_scatter,
    "scatter.src scatter.value scatter_reduce.two": _scatter,
    "scatter_add": lambda *args: _scatter(*args, reduce="sum"),  # type: ignore[misc]
}
