"""Small steps of a language model, each as one launch on a GPU, where XLA would take several."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jquant.array.ops.gpu import primitive, support
from jquant.array.ops.gpu.primitive import Function
from jquant.utils.errors import notice_once


def fused(definition: Function, kernel: Function) -> Callable[..., Any]:
    """The kernel where it can run. Elsewhere, and under `vmap` and `grad`, the definition."""
    op = primitive.Op(definition, functools.partial(_choose, definition, kernel))
    branches = dict(cuda=lambda *args: primitive.call(op, *args), default=definition)
    single = jax.custom_batching.custom_vmap(
        lambda *args: lax.platform_dependent(*args, **branches)
    )

    @single.def_vmap
    def _(size: int, mapped: list[Any], *args: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(mapped))
        results = jax.vmap(definition, axes)(*args)
        return results, jax.tree.map(lambda _: True, results)

    function = jax.custom_jvp(lambda *args: single(*args))
    function.defjvp(functools.partial(jax.jvp, definition))
    return function


def _choose(definition: Function, kernel: Function, reason: str | None, *types: Any) -> Function:
    if reason:
        return definition  # The products say why.
    from jquant.array.ops.gpu import selfcheck

    if support.can_run() and (failure := selfcheck.mismatch(kernel, definition, *types)):
        name = getattr(kernel, "func", kernel).__name__
        notice_once(
            f"jquant runs {name} in XLA, which is slower: {support.failure_message(failure)}."
        )
        return definition
    return kernel


def attends(queries: jax.Array, keys: jax.Array) -> bool:
    """Whether `attend` serves these queries [batch, tokens, heads, depth]."""
    if support.is_symbolic((*queries.shape, *keys.shape)):
        return False
    return keys.shape[2] >= 16 and queries.shape[1] == 1 and queries.shape[3] in (64, 128)


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: Any, cache: Any, scoring: Any
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """`jquant.models.network.attention.attend`, for one token and a cache of floats."""
    from pallas_kernels import attention

    new = jnp.concatenate([queries, keys, values], axis=2)[:, 0]
    allowed, slots = mask.allowed[:, 0], mask.slots[:, 0]
    mixed, *held = attention.attend(new, *cache, allowed, slots, support.card(), *scoring)
    return mixed.reshape(len(new), 1, -1), tuple(held)


def normalizes(x: jax.Array) -> bool:
    """Whether `add_and_normalize` serves x, whose features its threads must share out and hold."""
    return x.shape[-1] % 128 == 0 and x.shape[-1] <= 8192


def add_and_normalize(
    x: jax.Array, branch: jax.Array, scale: jax.Array, epsilon: float
) -> list[jax.Array]:
    from pallas_kernels import norm

    rows = (each.reshape(-1, len(scale)) for each in (x, branch))
    results = norm.add_and_normalize(*rows, scale, epsilon, support.card())
    return [each.reshape(x.shape) for each in results]
