"""From a float weight to a `QuantArray`."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jquant.array import QuantArray, float_dtype, is_packed
from jquant.array.ops.codes import encode, limits
from jquant.array.sharding.placement import sharding_of
from jquant.array.sharding.quantizing import quantize_shards
from jquant.formats.layout import LAYOUTS, PANEL
from jquant.formats.scheme import FOREIGN_METHODS, Scheme, grid_shape, stored, tile_sizes
from jquant.formats.spec import Spec, padding_for
from jquant.quantizer import double
from jquant.quantizer.foreign import methods
from jquant.quantizer.inputs import quantize_with_inputs
from jquant.quantizer.scales import Tiles, choose_range
from jquant.utils.forks import check_not_forked

# Weights fitted at a time. This bounds the temporaries, and keeps the search in cache.
_CHUNK_SIZE = 2**15


def quantize(
    w: ArrayLike,
    scheme: str | Scheme,
    *,
    axis: int = -2,
    method: str | None = None,
    rounding: str | None = None,
    key: jax.Array | None = None,
) -> QuantArray:
    """Packs a weight. Works under `jit` and `vmap`.

    Args:
        w: A float matrix [in, out], or a stack [..., in, out] of them.
        scheme: A `Scheme`, or text for `Scheme.parse`, such as `"int4-g32"`.
        axis: The axis that groups run along, and that `matmul` should contract: one of the last
            two. Pass -1 for an embedding table, or for a torch weight [out, in].
        method: `"search"`, the default, tries several ranges for each group and keeps the one of
            least error. `"minmax"` spans each group's extremes, and is the default for stochastic
            rounding, which it keeps unbiased.
        rounding: `"ties-to-even"` (the default), `"ties-away"` or `"stochastic"`. Like `method`,
            it replaces what a `Scheme` says.
        key: A `jax.random` key, for stochastic rounding.

    Returns:
        A `QuantArray` of `w`'s shape, which decodes to `w`'s type, or to float32 from float64.

    Raises:
        ValueError: If `w` holds NaN or infinity. Under `jit`, that group decodes as NaN instead.

    Examples:
        >>> q = jquant.quantize(jnp.eye(64), "int8")
        >>> q
        QuantArray(int8-g32-sym, float32[64, 64])
        >>> 8 * q.nbytes / q.size  # Bits a weight, with the scales.
        8.5
    """
    check_not_forked()
    scheme = Scheme.parse(scheme)
    scheme = dataclasses.replace(
        scheme,
        method=scheme.method if method is None else method,
        rounding=scheme.rounding if rounding is None else rounding,
    )
    if scheme.rounding == "stochastic" and key is None:
        raise ValueError("Stochastic rounding needs a key: pass key=jax.random.key(0).")
    w = _as_weight(w, axis)
    transposed = axis % w.ndim == w.ndim - 1
    if sharding := sharding_of(w):
        pack = functools.partial(quantize, scheme=scheme, axis=axis, key=key)
        return quantize_shards(pack, w, scheme, transposed, sharding)
    if scheme.activations is not None:
        return quantize_with_inputs(w, scheme, transposed, functools.partial(quantize, key=key))
    if scheme.method in FOREIGN_METHODS:
        return _finished(methods.quantize(w, scheme, transposed), w, scheme)
    return _finished(_quantize(w, key, scheme, transposed), w, scheme)


def quantize_weighted(w: jax.Array, scheme: Scheme, importance: jax.Array) -> QuantArray:
    """Packs a matrix [in, out], given how much the error of each input counts."""
    return _finished(_quantize(w, None, scheme, False, importance), w, scheme)


def _finished(q: QuantArray, w: jax.Array, scheme: Scheme) -> QuantArray:
    if not isinstance(q.scale, jax.core.Tracer) and _has_nan(q.scale):
        _refuse_non_finite(np.asarray(w, np.float32))
    return double.shrink_scales(q, scheme) if scheme.double_quant else q


def _as_weight(w: ArrayLike, axis: int) -> jax.Array:
    if is_packed(w):
        raise ValueError(
            f"{w!r} is packed already. Keep it as it is, or start from the float weight."
        )
    if isinstance(w, Mapping) or callable(w):
        raise ValueError(
            f"`quantize` packs one array, not a {type(w).__name__}. For a model, use "
            "`quantize_function` or a `quantize_model`; for a tree of weights, `quantize_tree`."
        )
    w = jnp.asarray(w)
    if w.ndim < 2 or w.size == 0:
        raise ValueError(f"A weight needs two or more axes and some values, not shape {w.shape}.")
    if axis not in (-2, -1, w.ndim - 2, w.ndim - 1):
        raise ValueError(
            f"axis={axis} is not one of the last two axes of shape {w.shape}. Leading axes are "
            "stacks; move the axis to be grouped with jnp.moveaxis."
        )
    return w.astype(jnp.float32 if w.dtype == jnp.float64 else float_dtype(w.dtype))


def _has_nan(scale: jax.Array) -> bool:
    return any(np.isnan(np.asarray(shard.data)).any() for shard in scale.addressable_shards)


def _refuse_non_finite(w: np.ndarray) -> None:
    first = tuple(np.argwhere(~np.isfinite(w))[0].tolist())
    raise ValueError(
        f"The weight of shape {w.shape} holds {w[first]} at {list(first)}. NaN and infinity "
        "cannot be quantized: repair the weight, or leave it in float, by a rule of "
        '"scheme": null.'
    )


@functools.partial(jax.jit, static_argnames=("scheme", "transposed"))
def _quantize(
    w: jax.Array,
    key: jax.Array | None,
    scheme: Scheme,
    transposed: bool,
    importance: jax.Array | None = None,
) -> QuantArray:
    if w.ndim > 2:
        keys = None if key is None else jax.random.split(key, len(w))
        return lax.map(lambda pair: _quantize(*pair, scheme, transposed), (w, keys))
    w = lax.stop_gradient(w)
    inputs, outputs = w.shape[::-1] if transposed else w.shape
    spec = Spec(stored(scheme), w.dtype, transposed, (inputs, outputs))
    outer = _outer_scale(w, scheme) if scheme.row.two_level else None
    width, out_axis = chunk_width(scheme, inputs, outputs), 0 if transposed else 1

    def fit(start: jax.Array | int, width: int) -> dict[str, jax.Array]:
        chunk = lax.dynamic_slice_in_dim(w, start, width, out_axis).astype(jnp.float32)
        chunk = chunk if outer is None else chunk / outer
        chunk_key = None if key is None else jax.random.fold_in(key, start)
        return _quantize_chunk(chunk.T if transposed else chunk, scheme, chunk_key, importance)

    chunks = lax.map(lambda start: fit(start, width), jnp.arange(0, outputs - width + 1, width))
    # Each part goes from [chunks, down, across] to [down, chunks * across]. Chunks hold whole
    # panels and tiles, so they join with no repacking.
    parts = jax.tree.map(lambda part: part.swapaxes(0, 1).reshape(part.shape[1], -1), chunks)
    if rest := outputs % width:
        parts = jax.tree.map(lambda *both: jnp.hstack(both), parts, fit(outputs - rest, rest))
    return QuantArray(spec, outer_scale=outer, **parts)


def _outer_scale(w: jax.Array, scheme: Scheme) -> jax.Array:
    """The factor that brings the matrix's largest scale to the top of the scales' type."""
    peak = jnp.where(jnp.isfinite(w), jnp.abs(w), 0).max(keepdims=True).astype(jnp.float32)
    outer = peak / (limits(scheme)[1] * float(jnp.finfo(scheme.row.scale_dtype).max))
    return jnp.where(outer > 0, outer, 1)


def chunk_width(scheme: Scheme, inputs: int, outputs: int) -> int:
    """Whole tiles and panels; if possible a divisor of `outputs`, to compile only one shape."""
    unit = math.lcm(PANEL, tile_sizes(scheme.tile, inputs, outputs)[1])
    widths = range(max(_CHUNK_SIZE // inputs // unit, 1) * unit, 0, -unit)
    return min(next((width for width in widths if outputs % width == 0), widths[0]), outputs)


def _quantize_chunk(
    w: jax.Array, scheme: Scheme, key: jax.Array | None, importance: jax.Array | None
) -> dict[str, jax.Array]:
    inputs, outputs = w.shape
    # A partial tile is padded with its own weights, which keep its extremes, and count for zero.
    weights = _split_tiles(w, scheme, mode="edge")
    finite = jnp.isfinite(weights)
    counts = jnp.ones_like(w) * (1 if importance is None else importance[:, None])
    counts = _split_tiles(counts, scheme, mode="constant")
    tiles = Tiles(jnp.where(finite, weights, 0), counts, scheme, measured=importance is not None)
    fit = choose_range(tiles)

    codes = _join_tiles(encode(tiles.positions(fit), scheme, key), scheme, inputs, outputs)
    codes = jnp.pad(codes, [(0, extra) for extra in padding_for(inputs, outputs)])
    # Nothing can raise under `jit`, so a NaN scale marks the tile, for `_finished` to find.
    scale = jnp.where(finite.all(0), fit.scale, jnp.nan)
    grids = {"scale": scale} if fit.offset is None else {"scale": scale, "offset": fit.offset}
    shape, dtype = grid_shape(scheme.tile, inputs, outputs), scheme.row.scale_dtype
    grids = {name: grid.reshape(shape).astype(dtype) for name, grid in grids.items()}
    return {"codes": LAYOUTS["panels"].pack(codes, scheme.bits), **grids}


def _split_tiles(w: jax.Array, scheme: Scheme, mode: str) -> jax.Array:
    """[in, out] as [weights of a tile, tiles], a shape whose sums XLA vectorizes."""
    (rows, columns), (down, across) = (f(scheme.tile, *w.shape) for f in (tile_sizes, grid_shape))
    w = jnp.pad(w, [(0, -w.shape[0] % rows), (0, -w.shape[1] % columns)], mode)
    return w.reshape(down, rows, across, columns).transpose(1, 3, 0, 2).reshape(rows * columns, -1)


def _join_tiles(tiles: jax.Array, scheme: Scheme, *shape: int) -> jax.Array:
    (rows, columns), (down, across) = (f(scheme.tile, *shape) for f in (tile_sizes, grid_shape))
    padded = tiles.reshape(rows, columns, down, across).transpose(2, 0, 3, 1)
    return padded.reshape(down * rows, -1)[: shape[0], : shape[1]]
