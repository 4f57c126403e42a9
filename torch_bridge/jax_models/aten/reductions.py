"""Operators along axes: sums, sorts, norms and transforms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.jax_models.aten.shapes import along

_FFT_NORMS = "backward", "ortho", "forward"


def widened(x: Array) -> Array:
    """torch computes in float32 on 16-bit floats."""
    return x.astype(jnp.float32) if x.dtype in (jnp.bfloat16, jnp.float16) else x


def _running(function: Callable[..., Array]) -> Callable[..., Array]:
    def accumulate(x: Array, dim: int) -> Array:
        wide = widened(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(int)
        return function(wide, dim) if x.ndim else wide

    return accumulate


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, dim: Any = None, keepdim: bool = False, **options: Any) -> Array:
        axis = dim if x.ndim and dim != [] else None
        return function(widened(x), axis=axis, keepdims=keepdim, **options)

    return reduce


def _with_index(function: Callable[..., Array], where: Callable[..., Array]) -> Any:
    return lambda *args: (_reduction(function)(*args), _reduction(where)(*args))


def _var(x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Array:
    return _reduction(jnp.var)(x, dim, keepdim, ddof=1 if correction is None else correction)


def _vector_norm(x: Array, ord: Any = 2, *axes: Any) -> Array:
    return _reduction(functools.partial(jnp.linalg.vector_norm, ord=ord))(x, *axes)


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple:
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _topk(x: Array, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if largest:
        return lax.top_k(x, k, axis=dim)
    return [each[along(x, dim, slice(k))] for each in _sort(x, dim)]


def _histc(x: Array, bins: int = 100, low: float = 0, high: float = 0) -> Array:
    x = x.ravel().astype(float)
    start, end = (x.min(), x.max()) if low == high else (low, high)
    start, end = start - (start == end), end + (start == end)
    places = ((x - start) * bins / (end - start)).astype(int).clip(0, bins - 1)
    return jnp.zeros(bins).at[places].add((x >= start) & (x <= end))


def _search(edges: Array, x: Array, right: bool = False, out_int32: bool = False) -> Array:
    return jnp.searchsorted(edges, x, "right" if right else "left")


def _standardized(x: Array, axes: Sequence[int], eps: float) -> tuple[Array, Array, Array]:
    x = widened(x)
    mean = x.mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(x - mean).mean(axes, keepdims=True) + eps)
    return (x - mean) * scale, mean, scale


def _affine(x: Array, weight: Array | None, bias: Array | None, after: int = 0) -> Array:
    """x has `after` axes behind those of the weight."""
    x = x if weight is None else x * weight.reshape(weight.shape + (1,) * after)
    return x if bias is None else x + bias.reshape(bias.shape + (1,) * after)


def _layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple:
    y, *moments = _standardized(x, tuple(range(-len(shape), 0)), eps)
    return _affine(y, weight, bias), *moments


def _group_norm(x: Array, weight: Any, bias: Any, *rest: Any) -> tuple:
    batch, _, _, groups, eps = rest
    y, mean, scale = _standardized(x.reshape(batch, groups, -1), [2], eps)
    return _affine(y.reshape(x.shape), weight, bias, x.ndim - 2), mean[..., 0], scale[..., 0]


def _batch_norm(x: Array, weight: Any, bias: Any, mean: Array, var: Array, *rest: Any) -> tuple:
    y = _affine(widened(x), None, -mean, x.ndim - 2)
    y = _affine(y, lax.rsqrt(widened(var) + rest[-1]), None, x.ndim - 2)
    return _affine(y, weight, bias, x.ndim - 2), jnp.zeros(0), jnp.zeros(0)


def _batch_norm_no_stats(x: Array, weight: Any, bias: Any, *rest: Any) -> tuple:
    y, mean, scale = _standardized(x, (0, *range(2, x.ndim)), rest[-1])
    return _affine(y, weight, bias, x.ndim - 2), mean.ravel(), scale.ravel()


def _cdist(x: Array, y: Array, p: float, compute_mode: Any = None) -> Array:
    return _vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1)


def _fft_r2c(x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    transform = jnp.fft.rfftn if onesided else jnp.fft.fftn
    return transform(x, axes=dims, norm=_FFT_NORMS[normalization])


def _fft_c2r(x: Array, dims: Sequence[int], normalization: int, last: int) -> Array:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), last]
    return jnp.fft.irfftn(x, sizes, dims, _FFT_NORMS[2 - normalization])


def _fft_c2c(x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    y = jnp.fft.fftn(x, axes=dims) if forward else jnp.fft.ifftn(x, axes=dims, norm="forward")
    return y / math.prod(x.shape[dim] for dim in dims) ** (normalization / 2)


OPS: dict[str, Callable[..., Any]] = {
    "sum.dim_IntList": _reduction(jnp.sum),
    "mean mean.dim": _reduction(jnp.mean),
    "prod prod.dim_int": _reduction(jnp.prod),
    "any any.dim": _reduction(jnp.any),
    "any.dims": lambda x, dim=None, keepdim=False: x.any(dim, keepdims=keepdim),
    "max amax": _reduction(jnp.max),
    "min amin": _reduction(jnp.min),
    "argmax": _reduction(jnp.argmax),
    "argmin": _reduction(jnp.argmin),
    "max.dim": _with_index(jnp.max, jnp.argmax),
    "min.dim": _with_index(jnp.min, jnp.argmin),
    "var.correction": _var,
    "var_mean.correction": lambda x, dim=None, correction=None, keepdim=False: (
        _var(x, dim, correction, keepdim),
        _reduction(jnp.mean)(x, dim, keepdim),
    ),
    "linalg_vector_norm": _vector_norm,
    "cumsum": _running(jnp.cumsum),
    "cumprod": _running(jnp.cumprod),
    "sort sort.stable": _sort,
    "topk": _topk,
    "histc": _histc,
    "bucketize.Tensor": lambda x, edges, **options: _search(edges, x, **options),
    "_softmax": lambda x, dim, half_to_float: jax.nn.softmax(widened(x), dim),
    "_log_softmax": lambda x, dim, half_to_float: jax.nn.log_softmax(widened(x), dim),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_native_batch_norm_legit.no_stats": _batch_norm_no_stats,
    "_cdist_forward": _cdist,
    "_pdist_forward": lambda x, p=2: _cdist(x, x, p)[jnp.triu_indices(len(x), 1)],
    "_fft_r2c": _fft_r2c,
    "_fft_c2r": _fft_c2r,
    "_fft_c2c": _fft_c2c,
}
