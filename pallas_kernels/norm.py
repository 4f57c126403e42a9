"""A residual sum and its RMS norm, in one launch where XLA takes two."""

import math

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.grid import block_index, launch, load, store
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
        wide, factors = load(x.at[row], layout) + load(branch.at[row], layout), load(scale, layout)
        inverse = lax.rsqrt((wide * wide).sum() / wide.size + epsilon)
        store(total.at[row], wide)
        store(normalized.at[row], wide * inverse * factors)

    out = [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2
    return launch(rms_norm, x.shape[:1], 1, out, [], card)(x, branch, scale)
