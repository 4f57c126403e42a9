"""Double quantization: 8-bit scales, as multiples of a float32 factor that many of them share."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jquant.array import QuantArray, matrix_size
from jquant.formats.scheme import Scheme, tile_sizes


@functools.partial(jax.jit, static_argnames="scheme")
def shrink_scales(q: QuantArray, scheme: Scheme) -> QuantArray:
    """The same codes, with up to `scheme.double_quant` neighbouring scales to a factor."""
    sides, size = tile_sizes(q.scheme.tile, *matrix_size(q)), q.scale.shape[-2:]
    # Neighbours along the groups come first: they belong to one channel, and are most alike.
    first = int(sides[0] < sides[1])
    along = min(scheme.double_quant, size[first])
    # Paddle's blocks run on into the next rows. Ours stop, as fused channels differ widely.
    across = min(scheme.double_quant // along, size[1 - first]) if scheme.method == "paddle" else 1
    block = (across, along) if first else (along, across)
    # Only the search gives negative scales.
    parts: dict[str, Any] = _shrink(
        "scale", q.scale, block, signed=scheme.method in (None, "search")
    )
    if q.offset is not None:
        parts |= _shrink("offset", q.offset, block, signed=True)
    spec = q.spec._replace(outer_tile=(sides[0] * block[0], sides[1] * block[1]))
    return dataclasses.replace(q, spec=spec, **parts)


def _shrink(
    name: str, grid: jax.Array, block: tuple[int, int], signed: bool
) -> dict[str, jax.Array]:
    dtype, grid = jnp.int8 if signed else jnp.uint8, grid.astype(jnp.float32)
    window = (*[1] * (grid.ndim - 2), *block)
    padding = [(0, -size % side) for size, side in zip(grid.shape, window, strict=True)]
    # One peak for each block of the grid: [..., in tiles / block[0], out tiles / block[1]].
    peak = jax.lax.reduce_window(jnp.abs(grid), 0.0, jax.lax.max, window, window, padding)
    factor = peak / jnp.iinfo(dtype).max
    spread = factor.repeat(block[0], -2).repeat(block[1], -1)[..., : grid.shape[-2], :]
    steps = jnp.rint(grid / jnp.where(spread == 0, 1, spread)[..., : grid.shape[-1]])
    return {name: steps.astype(dtype), f"outer_{name}": factor}
