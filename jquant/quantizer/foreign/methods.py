"""The methods `"deepspeed"` and `"paddle"`: those libraries' groups, scales and rounding."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import QuantArray
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme, stored, tile_sizes
from jquant.quantizer.foreign import deepspeed, flat_groups, paddle

_WITHIN_TILE = (1, 3)
Grids = dict[str, np.ndarray]


def quantize(w: jax.Array, scheme: Scheme, transposed: bool) -> QuantArray:
    """Packs `w` on the host. A group that is not finite decodes as NaN."""
    encoder = _encoder(scheme)

    def pack(w: np.ndarray) -> QuantArray:
        matrices = np.asarray(w if transposed else w.swapaxes(-1, -2))
        tensor = dataclasses.replace(_pack(matrices, scheme, encoder), transposed=transposed)
        return QuantArray(tensor.spec, **tensor.to_memory())  # type: ignore[arg-type]

    if not isinstance(w, jax.core.Tracer):
        return jax.device_put(pack(np.asarray(w)))
    like = jax.tree.map(
        lambda part: jax.ShapeDtypeStruct((*w.shape[:-2], *part.shape), part.dtype),
        pack(np.zeros(w.shape[-2:], w.dtype)),
    )
    w = jax.lax.stop_gradient(jnp.asarray(w))
    return jax.pure_callback(lambda w: pack(np.asarray(w)), like, w, vmap_method="broadcast_all")


def stored_for(scheme: Scheme, inputs: int, outputs: int) -> Scheme:
    """The scheme of the packed weight. Groups that cross rows are stored as the tiles in them."""
    run, along_inputs = _run(scheme, inputs, outputs)
    if not run:
        return stored(scheme)
    tile = flat_groups.run_tile((outputs, inputs) if along_inputs else (inputs, outputs), run)
    return Scheme(scheme.format, tile if along_inputs else tile[::-1])


def _run(scheme: Scheme, inputs: int, outputs: int) -> tuple[int, bool]:
    """The length of the groups that are cut from the flattened matrix, or 0; and their direction.

    Where they would not come out even, which both libraries refuse, each row is cut on its own.
    """
    rows, columns = scheme.tile
    flat = (scheme.method, scheme.row.kind) in [("deepspeed", "float"), ("paddle", "table")]
    if not (flat and rows and columns) or min(rows, columns) > 1:
        return 0, True
    return 0 if inputs * outputs % (rows * columns) else rows * columns, columns == 1


Encoder = Callable[[np.ndarray, Scheme], tuple[np.ndarray, Grids]]


def _pack(w: np.ndarray, scheme: Scheme, encoder: Encoder) -> PlainTensor:
    """Weights [..., out, in], each matrix on its own."""
    *stack, outputs, inputs = w.shape
    members = [_pack_matrix(w[index], scheme, encoder) for index in np.ndindex(*stack)]
    parts = jax.tree.map(lambda *each: np.reshape(each, (*stack, *each[0].shape)), *members)
    return flat_groups.plain(stored_for(scheme, inputs, outputs), dtype=w.dtype, **parts)


def _pack_matrix(w: np.ndarray, scheme: Scheme, encoder: Encoder) -> Grids:
    run, along_inputs = _run(scheme, *w.shape[::-1])
    if not run:
        tiles = flat_groups.cut(w, *tile_sizes(scheme.tile, *w.shape[::-1])[::-1])
        codes, grids = _encode(tiles, scheme, encoder)
        return {"codes": flat_groups.uncut(codes, w.shape), **grids}
    w = w if along_inputs else w.T
    codes, grids = _encode(w.reshape(-1, 1, 1, run), scheme, encoder)
    parts = {
        "codes": codes.reshape(w.shape),
        "scale": flat_groups.run_grid(grids["scale"], w.shape, run),
    }
    return {name: part if along_inputs else part.T for name, part in parts.items()}


def _encode(tiles: np.ndarray, scheme: Scheme, encoder: Encoder) -> tuple[np.ndarray, Grids]:
    finite = np.isfinite(tiles)
    codes, grids = encoder(np.where(finite, tiles, 0).astype(tiles.dtype), scheme)
    grids = {name: grid[:, 0, :, 0] for name, grid in grids.items()}
    grids["scale"][~finite.all(_WITHIN_TILE)] = math.nan
    return codes.astype(np.uint16), grids


def _encoder(scheme: Scheme) -> Encoder:
    kind, reserved = scheme.row.kind, scheme.row.reserved
    if scheme.method == "deepspeed":
        if not scheme.symmetric:
            return _deepspeed_integers
        if kind == "float" and not reserved and np.dtype(scheme.row.scale_dtype).itemsize > 1:
            return _deepspeed_floats
    elif scheme.symmetric and (kind != "float" or scheme.format in paddle.FP8_TYPES):
        return _paddle
    raise ValueError(f"The method {scheme.method!r} has no {scheme}. Use 'minmax' or 'search'.")


def _deepspeed_floats(tiles: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, Grids]:
    codes, scale = deepspeed.small_floats(tiles, scheme.row, _WITHIN_TILE)
    return codes, {"scale": scale}


def _deepspeed_integers(tiles: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, Grids]:
    codes, multiplier, low = deepspeed.integers(tiles, scheme.bits, _WITHIN_TILE)
    scale = deepspeed.step(multiplier)
    # In float16, DeepSpeed loses a group whose range or multiplier overflows.
    if (lost := (scale == 0) | np.isinf(scale)).any():
        wide = deepspeed.integers(tiles.astype(np.float32), scheme.bits, _WITHIN_TILE)
        codes = np.where(lost, wide[0], codes)
        scale = np.where(lost, deepspeed.step(wide[1]), scale)
    return codes, {"scale": scale, "offset": low}


def _paddle(tiles: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, Grids]:
    codes, scale = paddle.encode(tiles, scheme.row, _WITHIN_TILE)
    return codes, {"scale": scale}
