"""Operators that make arrays, or move their elements in a way that no data decides."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.arrays import numpy_dtype

# torch ends a slice that has no end at int64's largest value, which `graph` narrows.
_NO_END = 2**31 - 1


def _expand(x: Array, size: Sequence[Any], implicit: bool = False) -> Array:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [m if n == -1 else n for m, n in zip(own, size, strict=True)])


def _squeeze(x: Array, dims: int | Sequence[int]) -> Array:
    dims = [dims] if isinstance(dims, int) else dims
    return x.squeeze([dim for dim in dims if x.ndim and x.shape[dim] == 1])


def _cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    """torch passes over empty vectors, whatever the others' rank."""
    return jnp.concatenate([x for x in tensors if x.shape != (0,)] or tensors, dim)


def _split(x: Array, sizes: Sequence[Any], dim: int = 0) -> Sequence[Array]:
    return lax.split(x, sizes, dim % x.ndim)


def along(x: Array, dim: int, index: Any) -> tuple:
    """What indexes one axis."""
    return *[slice(None)] * (dim % x.ndim), index


def _cut(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> tuple:
    return along(
        x, dim, slice(start, None if isinstance(end, int) and end >= _NO_END else end, step)
    )


def _pad(x: Array, pad: Sequence[Any], value: Any = 0) -> Array:
    margins = [(low, high, 0) for low, high in zip(pad[-2::-2], pad[::-2], strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(margins)) + margins)


def strided_positions(size: Sequence[Any], stride: Sequence[Any], offset: Any) -> Array:
    """Where in its storage each element of a view lies."""
    steps = (lax.broadcasted_iota(int, size, axis) * step for axis, step in enumerate(stride))
    return sum(steps, jnp.full(size, offset, int))


def _as_strided(x: Array, size: Sequence[Any], stride: Sequence[Any], offset: Any = None) -> Array:
    return x.ravel()[strided_positions(size, stride, offset or 0)]


def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    dim, count = dim % x.ndim, (x.shape[dim] - size) // step + 1
    return jnp.moveaxis(x.take(strided_positions([count, size], [step, 1], 0), dim), dim + 1, -1)


def _reinterpreted(x: Array, dtype: Any) -> Array:
    """The bits of 64-bit types are gone once JAX has narrowed them."""
    own = numpy_dtype(dtype)
    if jax.dtypes.canonicalize_dtype(own) != own:
        raise ValueError(f"JAX has no {own} unless jax_enable_x64 is set.")
    return x.view(own)


def _arange(start: Any, end: Any, step: Any = 1) -> Array:
    if any(isinstance(each, jax.Array) for each in (start, end, step)):
        raise ValueError("the length of its range depends on the data. Take it from a shape.")
    return jnp.arange(start, end, step)


OPS: dict[str, Callable[..., Any]] = {
    "alias clone _to_copy": lambda x: x,
    "copy": lambda x, source, non_blocking=False: jnp.broadcast_to(source, x.shape),
    "view": jnp.reshape,
    "view.dtype": _reinterpreted,
    "unfold": _unfold,
    "permute": jnp.transpose,
    "expand": _expand,
    "unsqueeze": jnp.expand_dims,
    "squeeze.dim squeeze.dims": _squeeze,
    "repeat": jnp.tile,
    "flip": jnp.flip,
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: jnp.diagonal(x, offset, dim1, dim2),
    "cat": _cat,
    "split_with_sizes": _split,
    "select.int": lambda x, dim, index: x[along(x, dim, index)],
    "slice.Tensor": lambda x, *cut: x[_cut(x, *cut)],
    "slice_scatter": lambda x, source, *cut: x.at[_cut(x, *cut)].set(source.astype(x.dtype)),
    "constant_pad_nd": _pad,
    "as_strided": _as_strided,
    "arange.start_step": _arange,
    "scalar_tensor": jnp.asarray,
    "full": jnp.full,
    "full_like": lambda x, value: jnp.full(x.shape, value),
    "empty.memory_format empty_strided empty_permuted": lambda size, *order: jnp.zeros(size),
    "sym_size.int": lambda x, dim: x.shape[dim],
    "sym_numel": jnp.size,
    "_local_scalar_dense": lambda x: x.reshape(()),
}
