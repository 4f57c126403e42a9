"""A residual sum and its RMS norm, in one launch where XLA takes two."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.grid import block_index, launch
from pallas_kernels.threads import THREADS, Ref
from pallas_kernels.tiles import Card


@jax.jit(static_argnames=("epsilon", "card"))
def add_and_normalize(
    x: jax.Array, branch: jax.Array, scale: jax.Array, epsilon: float, card: Card
) -> tuple[jax.Array, jax.Array]:
    """`x + branch` [rows, features], and its norm. The features are a multiple of 128."""
    run = math.gcd(x.shape[1] // THREADS, 8)
    tiling = plgpu.Tiling(((THREADS * run,), (32 * run,), (run,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def rms_norm(x: Ref, branch: Ref, scale: Ref, total: Ref, normalized: Ref) -> None:
        (row,) = block_index(x.shape[:1])
        a, b, factors = (
            plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)
            for ref in (x.at[row], branch.at[row], scale)
        )
        wide = a + b
        inverse = lax.rsqrt((wide * wide).sum() / wide.size + epsilon)
        total[row] = wide.astype(x.dtype)
        normalized[row] = (wide * inverse * factors).astype(x.dtype)

    out = [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2
    return launch(rms_norm, x.shape[:1], 1, out, [], card)(x, branch, scale)
