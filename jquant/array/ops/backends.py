"""The back ends of `matmul`, and the choice between them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jquant.array.ops import cpu
from jquant.array.ops.definition import xla_matmul
from jquant.array.ops.gpu import binding, support
from jquant.array.quant_array import QuantArray
from jquant.array.sharding import auto_axes
from jquant.utils.errors import notice_once

Weights = tuple[QuantArray, ...]


class Backend(NamedTuple):
    """A fused kernel.

    Attributes:
        platform: Where it runs, as `lax.platform_dependent` names it.
        unsupported_reason: (weight, activations' type, fast) to why it cannot serve them, or None.
        matmul: (x [*stack, rows, in], weights [*stack, in, out], fast, whether XLA may stand in)
            to each product, in x's type. No weight is transposed or has an `order`, and there is
            at least one row. An x of just [rows, in] multiplies every member.
        unavailable: Why it can serve no weight at all, or None.
    """

    platform: str
    unsupported_reason: Callable[[QuantArray, jnp.dtype, bool], str | None]
    matmul: Callable[[jax.Array, Weights, bool, bool], list[jax.Array]]
    unavailable: Callable[[], str | None] = lambda: None


def _cpu_matmul(x: jax.Array, weights: Weights, fast: bool, _: bool) -> list[jax.Array]:
    if not auto_axes.has_auto_axes(x, weights[0]):
        return cpu.matmul(x, weights, fast)
    x = for_each_member(x, weights[0])
    return [auto_axes.product(lambda x, q: cpu.matmul(x, (q,), fast)[0], x, q) for q in weights]


def _gpu_matmul(x: jax.Array, weights: Weights, _: bool, fall_back: bool) -> list[jax.Array]:
    return binding.matmul(for_each_member(x, weights[0]), weights, fall_back)


def for_each_member(x: jax.Array, q: QuantArray) -> jax.Array:
    """x as [*stack, rows, in], if it has one matrix for the whole stack."""
    return jnp.broadcast_to(x, (*q.shape[:-2], *x.shape[-2:]))


BACKENDS = {
    "cpu": Backend("cpu", lambda q, dtype, _: cpu.unsupported_reason(q, dtype), _cpu_matmul),
    "pallas": Backend("cuda", support.unsupported_reason, _gpu_matmul, support.unavailable),
}
IMPLEMENTATIONS = ("auto", "xla", *BACKENDS)


def unsupported_reason(name: str, q: QuantArray, dtype: jnp.dtype, fast: bool) -> str | None:
    """Why the named back end cannot compute `x @ q`, or None if it can."""
    if q.spec.transposed:
        return (
            "the product contracts the axis that is not grouped; quantize with `axis` set to the "
            "contracted axis"
        )
    return BACKENDS[name].unavailable() or BACKENDS[name].unsupported_reason(q, dtype, fast)


def choose(implementation: str, q: QuantArray, dtype: jnp.dtype, fast: bool) -> tuple[str, ...]:
    """The back ends to offer, at most one a platform. With "auto", XLA serves the rest."""
    if implementation == "xla":
        return ()
    if implementation != "auto":
        if reason := unsupported_reason(implementation, q, dtype, fast):
            raise ValueError(
                f"implementation={implementation!r} cannot multiply by {q!r}: {reason}. "
                "implementation='auto' falls back to XLA."
            )
        return (implementation,)
    if all(backend.platform != default_platform() for backend in BACKENDS.values()):
        notice_once(
            f"jquant has no kernel for the platform {default_platform()!r}, so each product "
            "decodes its whole weight, which takes time and memory. If the float weights fit, "
            "decode them once with jquant.dequantize. implementation='xla' silences this."
        )
    reasons = {name: unsupported_reason(name, q, dtype, fast) for name in BACKENDS}
    for name, reason in reasons.items():
        if reason and BACKENDS[name].platform == default_platform():
            by = "" if reason == BACKENDS[name].unavailable() else f" by {q.scheme}"
            notice_once(f"jquant multiplies{by} in XLA, which is slower: {reason}.")
    return tuple(name for name, reason in reasons.items() if reason is None)


def default_platform() -> str:
    backend = jax.default_backend()
    return "cuda" if backend == "gpu" else backend


def run(
    x: jax.Array, weights: Weights, names: tuple[str, ...], fall_back: bool, fast: bool
) -> list[jax.Array]:
    """Runs whichever of the back ends suits the platform being lowered for."""

    def branch(backend: Backend) -> Callable[[jax.Array, Weights], list[jax.Array]]:
        return lambda x, weights: backend.matmul(x, weights, fast, fall_back)

    def default(x: jax.Array, weights: Weights) -> list[jax.Array]:
        x = x if fall_back else _refusal.bind(x, name=names[0])
        return [xla_matmul(x, q) for q in weights]

    branches = {BACKENDS[name].platform: branch(BACKENDS[name]) for name in names}
    return lax.platform_dependent(x, weights, default=default, **branches)


def _refuse(*_: Any, name: str) -> Any:
    raise ValueError(
        f"implementation={name!r} runs only on the platform {BACKENDS[name].platform!r}, and this "
        "program is for another. implementation='auto' serves every platform."
    )


# Raises only if its branch is lowered or run; tracing cannot know the platform.
_refusal = Primitive("jquant_refusal")
_refusal.def_abstract_eval(lambda x, name: x)
_refusal.def_impl(_refuse)
mlir.register_lowering(_refusal, _refuse)
