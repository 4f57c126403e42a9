"""The GPU's products: which weights share a launch, and whether a kernel or XLA computes them."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jquant.array.ops.definition import map_members, xla_matmul
from jquant.array.ops.gpu import primitive, support
from jquant.array.ops.rounding import rotated
from jquant.array.quant_array import QuantArray, parts, without_inputs
from jquant.utils.errors import notice_once
from pallas_kernels import tiles

Weights = Sequence[QuantArray]


def matmul(
    x: jax.Array, weights: Weights, fall_back: bool, members: jax.Array | None = None
) -> list[jax.Array]:
    """The product of x [*stack, rows, in] with each weight, as `kernel.products` has it.

    Weights that are packed alike share a launch. Float32 activations are rounded to bfloat16.
    """
    if how := weights[0].spec.activations:  # The CPU's kernel would have rotated x itself.
        x = rotated(x.astype(jnp.float32), how.hadamard).astype(x.dtype)
        weights = list(map(without_inputs, weights))
    groups: dict[Hashable, dict[int, QuantArray]] = {}
    for number, q in enumerate(weights):
        groups.setdefault(_kind(q), {})[number] = q.astype(x.dtype)
    found: dict[int, jax.Array] = {}
    for group in groups.values():
        products = primitive.call(_op(fall_back), x, list(group.values()), members)
        found.update(zip(group, products, strict=True))
    return [found[number] for number in range(len(weights))]


def _kind(q: QuantArray) -> Hashable:
    """What weights must share for one kernel to read them all."""
    return q.scheme, q.spec.outer_tile, *((name, part.dtype) for name, part in parts(q).items())


@functools.cache
def _op(fall_back: bool) -> primitive.Op:
    def choose(reason: str | None, x: Any, weights: Weights, members: Any) -> primitive.Function:
        found = reason or _kernel(x, weights, members is not None)
        if not isinstance(found, str):
            return found
        if not fall_back:
            raise ValueError(
                f"implementation='pallas' cannot multiply by {weights[0]!r}: {found}. "
                "implementation='auto' falls back to XLA."
            )
        notice_once(f"jquant multiplies in XLA, which is slower: {found}.")
        return _definition

    return primitive.Op(_definition, choose)


def _definition(x: jax.Array, weights: Weights, members: jax.Array | None) -> list[jax.Array]:
    if members is not None:
        return map_members(functools.partial(_definition, members=None), x, weights, members)
    return [xla_matmul(x, q) for q in weights]


def _kernel(x: Any, weights: Weights, indexed: bool) -> primitive.Function | str:
    """What computes the products on this card, or else why its kernel cannot be trusted."""
    from jquant.array.ops.gpu import kernel, selfcheck

    card, q = support.card(), weights[0].astype(support.narrowed(x.dtype))
    sizes = tiles.choose(kernel.problem(x.shape, weights), card)
    if sizes is None:
        return _definition
    if support.can_run() and (failure := selfcheck.failure(q, sizes, card, indexed)):
        return support.failure_message(f"for {q.scheme} and {q.dtype} {failure}")
    return lambda x, weights, members: kernel.products(
        x.astype(q.dtype), weights, sizes, card, members, x.dtype
    )
