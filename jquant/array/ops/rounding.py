"""The arithmetic of activations: their rounding to 8 bits, and their rotation."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jquant.formats.activations import LEAST_PEAK, TOPS, Activations, hadamard_matrix

_EXPONENT = 0x7F800000


def to_codes(x: jax.Array, peak: jax.Array, how: Activations) -> tuple[jax.Array, jax.Array]:
    """Float32 codes, and the step that they count in. Derivatives pass straight through."""
    peak = jnp.maximum(lax.stop_gradient(peak), LEAST_PEAK)
    return _nearest(x * (how.top / peak), how), peak / how.top


def rounded(x: jax.Array, peak: jax.Array, how: Activations) -> jax.Array:
    return jnp.multiply(*to_codes(x, peak, how))


def rotated(x: jax.Array, side: int, axis: int = -1) -> jax.Array:
    """Each run of `side` along the axis, times the Hadamard matrix. A side of 0 is no rotation."""
    if not side:
        return x
    x = jnp.moveaxis(x, axis, -1)
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // side, side)
    turned = jnp.matmul(blocks, hadamard_matrix(side), precision="highest")
    return jnp.moveaxis(turned.reshape(x.shape), -1, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _nearest(x: jax.Array, how: Activations) -> jax.Array:
    ties = lax.RoundingMethod
    method = ties.AWAY_FROM_ZERO if how.rounding == "ties-away" else ties.TO_NEAREST_EVEN
    top = TOPS[str(how.format)]
    x = jnp.clip(x, -top - how.full_range, top)
    if how.format == "int8":
        return lax.round(x, method)
    # e4m3 has eight values from each power of two, and evenly spaced ones below 2^-6.
    power = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & _EXPONENT, x.dtype)
    gap = jnp.maximum(power, 2.0**-6) / 8
    return lax.round(x / gap, method) * gap


_nearest.defjvp(lambda how, primals, tangents: (_nearest(*primals, how), tangents[0]))
