"""Operators on the last axes of [batch, channels, ...], for any number of them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.jax_models.aten.reductions import widened

Sizes = Sequence[Any]
# torch's numbers for `grid_sample`'s modes, and for its paddings.
_NEAREST, _BICUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2


def _each(sizes: Sizes | int, rank: int) -> list[Any]:
    """One size stands for all axes."""
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * rank if len(sizes) == 1 else sizes


def _convolution(x: Array, w: Array, bias: Array | None, *options: Any) -> Array:
    stride, padding, dilation, transposed, extra, groups = options
    rank = w.ndim - 2
    stride, padding, dilation, extra = (_each(n, rank) for n in (stride, padding, dilation, extra))
    convolve = functools.partial(
        lax.conv_general_dilated, rhs_dilation=dilation, feature_group_count=groups
    )
    if transposed:
        window = w.shape[2:]
        w = (
            w.reshape(groups, -1, *w.shape[1:])
            .swapaxes(1, 2)
            .reshape(-1, len(w) // groups, *window)
        )
        lows = [d * (n - 1) - p for d, n, p in zip(dilation, window, padding, strict=True)]
        margins = [(low, low + more) for low, more in zip(lows, extra, strict=True)]
        y = convolve(x, jnp.flip(w, range(2, w.ndim)), [1] * rank, margins, stride)
    else:
        y = convolve(x, w, stride, [(p, p) for p in padding])
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _windows(x: Array, rank: int, ceil_mode: bool, kernel: Sizes, *sizes: Any) -> dict[str, Any]:
    """The keywords of `lax.reduce_window`. `sizes` are the stride, the padding and the dilation."""
    kernel, stride, padding, dilation = (
        _each(each, rank) for each in (kernel, sizes[0] or kernel, *sizes[1:])
    )
    lead, margins = x.ndim - rank, []
    for n, k, s, p, d in zip(x.shape[lead:], kernel, stride, padding, dilation, strict=True):
        # A last window may hang over the end, if it starts before the padding there.
        over = -(n + 2 * p - d * (k - 1) - 1) % s if ceil_mode else 0
        margins.append((p, p + over if p + over <= d * (k - 1) else p))
    return dict(
        window_dimensions=[1] * lead + kernel,
        window_strides=[1] * lead + stride,
        window_dilation=[1] * lead + dilation,
        padding=[(0, 0)] * lead + margins,
    )


def _max_pool(
    rank: int,
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    def first_greatest(a: tuple, b: tuple) -> tuple:
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])

    x, windows = x.astype(float), _windows(x, rank, ceil_mode, kernel, stride, padding, dilation)
    places = lax.broadcasted_iota(int, lax.collapse(x, -rank).shape, x.ndim - rank).reshape(x.shape)
    pair = lax.stop_gradient(x), places
    _, indices = lax.reduce_window(pair, (-jnp.inf, 2**31 - 1), first_greatest, **windows)
    return lax.reduce_window(x, -jnp.inf, lax.max, **windows), indices


def _avg_pool(
    rank: int,
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Array:
    windows = _windows(x, rank, ceil_mode, kernel, stride, padding, 1)
    sums = lax.reduce_window(widened(x), 0.0, lax.add, **windows)
    ones = jnp.ones((1,) * (x.ndim - rank) + x.shape[-rank:])
    if count_include_pad:
        ones = jnp.pad(ones, [(low, low) for low, _ in windows["padding"]], constant_values=1)
        windows["padding"] = [(0, high - low) for low, high in windows["padding"]]
    return sums / (divisor or lax.reduce_window(ones, 0.0, lax.add, **windows))


def _adaptive_avg_pool(x: Array, size: Sizes) -> Array:
    for axis, count in enumerate(size, x.ndim - len(size)):
        length = x.shape[axis]
        at, window = jnp.arange(length)[:, None], jnp.arange(count)
        inside = ((at + 1) * count > window * length) & (at * count < (window + 1) * length)
        means = jnp.tensordot(x, inside / inside.sum(0), (axis, 0), precision="highest")
        x = jnp.moveaxis(means, -1, axis)
    return x


def _resized(x: Array, size: Sizes | None, factors: Any, resize: Callable[..., Array]) -> Array:
    """`resize` takes x, an axis, its new length, and the old pixels to one new."""
    for at, axis in enumerate((2, 3)):
        if size is not None:
            x = resize(x, axis, size[at], jnp.divide(x.shape[axis], size[at]))
        else:
            factor = int(factors[at]) if factors[at].is_integer() else factors[at]
            length = x.shape[axis] * factor
            length = int(length) if isinstance(length, float) else length
            x = x if length == x.shape[axis] else resize(x, axis, length, 1 / factor)
    return x


def _nearest(x: Array, size: Sizes | None, factors: Any) -> Array:
    def resize(x: Array, axis: int, length: Any, step: Any) -> Array:
        step = 0.5 if length == 2 * x.shape[axis] else step  # Whatever factor led to it.
        return x.take((jnp.arange(length) * step).astype(int), axis, mode="clip")

    return _resized(x, size, factors, resize)


def _bilinear(x: Array, size: Sizes | None, align_corners: bool, factors: Any) -> Array:
    def resize(x: Array, axis: int, length: Any, step: Any) -> Array:
        if align_corners:
            at = jnp.arange(length) * jnp.divide(x.shape[axis] - 1, jnp.maximum(length - 1, 1))
        else:
            at = ((jnp.arange(length) + 0.5) * step - 0.5).clip(0)
        low, high = (x.take(at.astype(int) + i, axis, mode="clip") for i in (0, 1))
        return low + (high - low) * (at % 1).reshape(-1, *[1] * (3 - axis))

    return _resized(widened(x), size, factors, resize)


def _grid_sampler(x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    rows, columns = (
        _taps(widened(grid[..., 1 - axis]), x.shape[2 + axis], mode, padding, align_corners)
        for axis in (0, 1)
    )
    batch, y = jnp.arange(x.shape[0])[:, None, None], jnp.zeros(())
    for (row, first), (column, second) in itertools.product(rows, columns):
        y += x[batch, :, row, column] * (first * second)[..., None]
    return jnp.moveaxis(y, -1, 1)


def _taps(grid: Array, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple]:
    """The pixels that each sample reads along one axis, and their weights."""
    edge, span = (0, size - 1) if align_corners else (-0.5, size)

    def padded(at: Array) -> Array:
        if padding == _REFLECTION:
            at = edge + span - jnp.abs((at - edge) % (2 * span or 1) - span)
        return at if padding == _ZEROS else at.clip(0, size - 1)

    at = edge + (grid + 1) / 2 * span
    at = at if mode == _BICUBIC else padded(at)
    if mode == _NEAREST:
        taps = [(at.round(), jnp.ones_like(at))]
    else:
        kernel, reach = (_cubic, 2) if mode == _BICUBIC else (lambda gap: 1 - gap, 1)
        pixels = (jnp.floor(at) + step for step in range(1 - reach, 1 + reach))
        taps = [(padded(pixel), kernel(jnp.abs(at - pixel))) for pixel in pixels]
    return [(p.clip(0, size - 1).astype(int), w * ((p >= 0) & (p < size))) for p, w in taps]


def _cubic(gap: Array) -> Array:
    """Keys's kernel, with a = -3/4."""
    return jnp.where(gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2)


OPS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "max_pool2d_with_indices": functools.partial(_max_pool, 2),
    "max_pool3d_with_indices": functools.partial(_max_pool, 3),
    "avg_pool2d": functools.partial(_avg_pool, 2),
    "avg_pool3d": functools.partial(_avg_pool, 3),
    "_adaptive_avg_pool2d _adaptive_avg_pool3d": _adaptive_avg_pool,
    "grid_sampler_2d": _grid_sampler,
    "upsample_nearest2d.vec": _nearest,
    "upsample_bilinear2d.vec": _bilinear,
}
