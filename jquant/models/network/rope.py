"""Rotary position embeddings."""

import jax
import jax.numpy as jnp
from jax import lax

from jquant.architectures.rope import Rope

Rotation = tuple[jax.Array, jax.Array]


def rotation_of(rope: Rope, positions: jax.Array, lengths: jax.Array) -> Rotation:
    """Cosines and sines for positions [batch, length], as [batch, length, 1, depth / 2].

    Some scalings depend on the `lengths` [batch] of the sequences.
    """
    length = lengths[:, None, None, None]
    angles = positions[..., None, None].astype(jnp.float32) * _frequencies(rope, length)

    def turn(angles: jax.Array) -> Rotation:
        return jnp.cos(angles) * rope.gain, jnp.sin(angles) * rope.gain

    # XLA would copy the sines and cosines into every layer, and compute them there again. On a
    # CPU it sees through an optimization barrier, and on a GPU a branch waits for the host.
    return lax.platform_dependent(
        angles,
        cpu=lambda a: lax.cond(length.max() > 1, turn, lambda a: turn(jnp.zeros_like(a)), a),
        default=lambda a: lax.optimization_barrier(turn(a)),
    )


def _frequencies(rope: Rope, length: jax.Array) -> jax.Array:
    short = jnp.array(rope.frequencies, jnp.float32)
    if rope.threshold is None:
        return short
    if rope.long_frequencies is not None:
        long = jnp.array(rope.long_frequencies, jnp.float32)
        return jnp.where(length > rope.threshold, long, short)
    stretch = 1 + rope.dynamic_factor * jnp.maximum(length / rope.threshold - 1, 0)
    return short * stretch ** -jnp.linspace(0, 1, len(short), dtype=jnp.float32)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Turns each head of x [batch, length, heads, depth]; feature i pairs with i + depth / 2."""
    cos, sin = rotation
    a, b, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1).astype(x.dtype)
