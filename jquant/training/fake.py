"""`fake_quantize`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jquant.array.sharding.placement import all_gather
from jquant.config.training import check_width, width
from jquant.training.grids import Form, Rounded, round_to_grid
from jquant.utils.forks import check_not_forked
from jquant.utils.values import positive


def fake_quantize(
    x: ArrayLike,
    bits: ArrayLike,
    groups: int = 1,
    symmetric: bool = True,
    key: jax.Array | None = None,
    *,
    later: bool = False,
) -> jax.Array:
    """Rounds `x` to `2**bits` levels, as DeepSpeed 0.6.5's MoQ does.

    The arithmetic is float32, and the derivative is that of `x` itself.

    Args:
        x: A float array of any shape.
        bits: From 1 to 24. It may be traced.
        groups: How many pieces the flattened `x` is cut into, each with its own range.
        symmetric: Whether a range is centred on zero, or spans the group's extremes.
        key: A `jax.random` key makes the rounding stochastic.
        later: The form of later releases: an asymmetric grid holds zero, 2 bits are ternary, and
            1 bit is binary.

    Returns:
        The rounded values, with `x`'s shape and type.
    """
    check_not_forked()
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"fake_quantize takes floats, not {x.dtype}. Convert with astype.")
    if isinstance(bits, jax.core.Tracer):
        narrow = symmetric and key is None
    else:
        bits = width("bits", bits.item() if hasattr(bits, "item") else bits)
        check_width(bits, symmetric, key is not None, later)
        narrow = bits < 3
    form = Form(positive("groups", groups), symmetric, later, later and narrow)
    return passing_through(x, rounded(lax.stop_gradient(x), bits, form, key).values.astype(x.dtype))


@functools.partial(jax.jit, static_argnames="form")
def rounded(x: jax.Array, bits: ArrayLike, form: Form, key: jax.Array | None) -> Rounded:
    noise = None if key is None else jax.random.uniform(key, x.shape, jnp.float32)
    whole = all_gather(x).astype(jnp.float32)
    return round_to_grid(jnp, whole, jnp.asarray(bits, jnp.int32), form, noise)


@jax.custom_jvp
def passing_through(x: jax.Array, value: jax.Array) -> jax.Array:
    """Exactly `value`, with the derivative of `x`, and split over a mesh as that is."""
    return value + jnp.zeros_like(x)


passing_through.defjvp(lambda primals, tangents: (passing_through(*primals), tangents[0]))
