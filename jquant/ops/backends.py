"""The back ends of `matmul`, and the choice between them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.array import QuantArray
from jquant.cpu import ffi
from jquant.errors import notice_once
from jquant.ops.decode import dequantize

Weights = tuple[QuantArray, ...]


class Backend(NamedTuple):
    """A fused kernel.

    Attributes:
        platform: Where it runs, as `lax.platform_dependent` names it.
        obstacle: (weight, activations' type) to why it cannot serve them, or None if it can.
        matmul: (x [*stack, rows, in], weights [*stack, in, out], fast) to each product, in x's
            type. No weight is transposed or has an `order`, and there is at least one row.
    """

    platform: str
    obstacle: Callable[[QuantArray, jnp.dtype], str | None]
    matmul: Callable[[jax.Array, Weights, bool], list[jax.Array]]


BACKENDS = {"cpu": Backend("cpu", ffi.obstacle, ffi.matmul)}
IMPLEMENTATIONS = ("auto", "xla", *BACKENDS)


def xla_matmul(x: jax.Array, q: QuantArray) -> jax.Array:
    """The definition of the product."""
    product = jnp.matmul(
        x, dequantize(q, x.dtype), precision="highest", preferred_element_type=jnp.float32
    )
    return product.astype(x.dtype)


def obstacle(name: str, q: QuantArray, dtype: jnp.dtype) -> str | None:
    """Why the named back end cannot compute `x @ q`, or None if it can."""
    if q.spec.transposed:
        return (
            "the product contracts the axis that is not grouped; quantize with `axis` set to the "
            "contracted axis"
        )
    return BACKENDS[name].obstacle(q, dtype)


def choose(implementation: str, q: QuantArray, dtype: jnp.dtype) -> tuple[str, ...]:
    """The back ends to offer, at most one a platform. With "auto", XLA serves the rest."""
    if implementation == "xla":
        return ()
    if implementation != "auto":
        if reason := obstacle(implementation, q, dtype):
            raise ValueError(
                f"implementation={implementation!r} cannot multiply by {q!r}: {reason}. "
                "implementation='auto' falls back to XLA."
            )
        return (implementation,)
    reasons = {name: obstacle(name, q, dtype) for name in BACKENDS}
    for name, reason in reasons.items():
        if reason and BACKENDS[name].platform == default_platform():
            notice_once(f"jquant multiplies by {q.scheme} in XLA, which is slower: {reason}.")
    return tuple(name for name, reason in reasons.items() if reason is None)


def default_platform() -> str:
    backend = jax.default_backend()
    return "cuda" if backend == "gpu" else backend


def run(
    x: jax.Array, weights: Weights, names: tuple[str, ...], fall_back: bool, fast: bool
) -> list[jax.Array]:
    """Runs whichever of the back ends suits the platform being lowered for."""

    def branch(backend: Backend) -> Callable[[jax.Array, Weights], list[jax.Array]]:
        return lambda x, weights: backend.matmul(x, weights, fast)

    def default(x: jax.Array, weights: Weights) -> list[jax.Array]:
        return [xla_matmul(x, q) for q in weights]

    branches = {BACKENDS[name].platform: branch(BACKENDS[name]) for name in names}
    return lax.platform_dependent(x, weights, default=default if fall_back else None, **branches)
