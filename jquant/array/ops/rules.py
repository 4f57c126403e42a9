"""What carries a fused kernel through broadcasting, `vmap` and derivatives."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jquant.array.ops import backends
from jquant.array.ops.backends import Weights
from jquant.array.ops.definition import xla_matmul
from jquant.array.sharding import ops as over_mesh
from jquant.array.sharding.placement import is_sharded

Product = Callable[[jax.Array, Weights], list[jax.Array]]


class Plan(NamedTuple):
    """How to compute a product.

    Attributes:
        dtype: Of the activations and the result.
        backends: The fused back ends to offer.
        fall_back: Whether XLA serves the platforms that they do not.
        fast: Whether they may round the activations.
        most_members: At most how many different members of a stack an index names, if known.
    """

    dtype: jnp.dtype
    backends: tuple[str, ...]
    fall_back: bool
    fast: bool
    most_members: int | None = None

    def for_shards(self, weights: Weights) -> "Plan":
        """A shard may have smaller groups than its weight, which a kernel may not take."""
        if not self.backends:
            return self
        asked = "auto" if self.fall_back else self.backends[0]
        # The precision has had its say in `backends` already.
        served = [backends.choose(asked, q, self.dtype, fast=True) for q in weights]
        return self._replace(
            backends=tuple(n for n in self.backends if all(n in s for s in served))
        )


@functools.partial(jax.jit, static_argnames="plan")
def planned_matmul(x: jax.Array, weights: Weights, plan: Plan) -> list[jax.Array]:
    """x times each weight. If there are several, they are matrices with no `order`."""
    x = x.astype(plan.dtype)
    if any(is_sharded(q, x) for q in weights):
        return over_mesh.matmul(
            lambda x, ws: planned_matmul(x, ws, plan.for_shards(ws)), x, weights
        )
    if not plan.backends or x.size == 0 or weights[0].size == 0:
        return differentiable(_definition, _definition)(x, weights)
    kernel = _batchable(functools.partial(_run, plan=plan))
    return _broadcast(differentiable(kernel, _definition), x, weights)


def differentiable(kernel: Callable[..., Any], definition: Callable[..., Any]) -> Any:
    """Gives a kernel the derivatives of its definition, for the leaves that vary."""
    function = jax.custom_jvp(lambda *args: kernel(*args))

    def rule(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        (leaves, structure), changes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        varying = {i: d for i, d in enumerate(changes) if not isinstance(d, SymbolicZero)}

        def of_varying(values: dict[int, Any]) -> Any:
            merged = [values.get(i, leaf) for i, leaf in enumerate(leaves)]
            return definition(*jax.tree.unflatten(structure, merged))

        # The checkpoint makes a backward pass decode again, where it would keep the float weight.
        values, result = {i: leaves[i] for i in varying}, function(*primals)
        codes = next(leaf for leaf in leaves if leaf.dtype == jnp.uint32)
        in_turn = _in_turn(jax.checkpoint(of_varying), codes, result)
        return result, jax.jvp(in_turn, (values,), (varying,))[1]

    function.defjvp(rule, symbolic_zeros=True)
    return function


def _in_turn(function: Callable[[Any], Any], codes: jax.Array, like: Any) -> Callable[[Any], Any]:
    """The function, in a branch that is always taken, so that none of it can run early.

    On a CPU, XLA drops a checkpoint's barrier, and would decode every layer's weight at the start.
    """
    # Inside `shard_map`, `ones_like` varies over the same axes, as both branches must.
    always = lax.platform_dependent(_opaque_true(codes), cpu=lambda a: a, default=jnp.ones_like)
    return functools.partial(
        lax.cond, always, function, lambda _: jax.tree.map(jnp.zeros_like, like)
    )


@jax.custom_batching.custom_vmap
def _opaque_true(codes: jax.Array) -> jax.Array:
    return codes[..., :1, :1].sum() | 1 != 0


# A mapped condition would turn the branch into a select, which has no transpose here.
_opaque_true.def_vmap(lambda size, mapped, codes: (_opaque_true(codes), False))


def _definition(x: jax.Array, weights: Weights) -> list[jax.Array]:
    return [xla_matmul(x, q) for q in weights]


def _run(x: jax.Array, weights: Weights, plan: Plan) -> list[jax.Array]:
    if (order := weights[0].order) is not None:
        x = jnp.take_along_axis(backends.for_each_member(x, weights[0]), order[..., None, :], -1)
    weights = tuple(dataclasses.replace(q, order=None) for q in weights)
    return backends.run(x, weights, plan.backends, plan.fall_back, plan.fast)


def _broadcast(product: Product, x: jax.Array, weights: Weights) -> list[jax.Array]:
    """Extends a product of [rows, in] and [in, out] to `jnp.matmul`'s shapes, by `vmap`."""
    q, inner = weights[0], functools.partial(_broadcast, product)
    if q.ndim == 2:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return [y.reshape(*x.shape[:-1], y.shape[-1]) for y in product(rows, weights)]
    if x.ndim != q.ndim:
        return jax.vmap(inner, (0, None) if x.ndim > q.ndim else (None, 0))(x, weights)
    if q.shape[0] == 1:
        return jax.vmap(inner, (0, None))(x, jax.tree.map(lambda part: part[0], weights))
    if x.shape[0] == 1:
        return jax.vmap(inner, (None, 0))(x[0], weights)
    return jax.vmap(inner)(jnp.broadcast_to(x, (q.shape[0], *x.shape[1:])), weights)


def _batchable(kernel: Product) -> Product:
    """Under `vmap`, mapped activations become more rows, and a mapped weight a stack.

    x is [*stack, rows, in], or stays [rows, in] for as long as all the members share it.
    """
    product = jax.custom_batching.custom_vmap(lambda x, weights: kernel(x, weights))

    @product.def_vmap
    def rule(size: int, mapped: list[Any], x: jax.Array, weights: Weights) -> tuple[list, list]:
        def with_axis(part: jax.Array, has_axis: bool) -> jax.Array:
            return part if has_axis else jnp.broadcast_to(part, (size, *part.shape))

        *matrices, rows, inputs = x.shape[mapped[0] :]
        stack = weights[0].codes.shape[mapped[1][0].codes : -2]
        if size == 0:
            ys = [jnp.zeros((0, *stack, rows, q.shape[-1]), x.dtype) for q in weights]
        elif any(jax.tree.leaves(mapped[1])):
            weights = jax.tree.map(with_axis, weights, mapped[1])
            if mapped[0] and not matrices:
                x = jnp.expand_dims(x, range(1, 1 + len(stack)))
            x = x if x.ndim == 2 else backends.for_each_member(x, weights[0])
            ys = product(x, weights)
        else:
            # [size, *stack, rows, in] as [*stack, size * rows, in], so that one call serves all.
            ys = product(jnp.moveaxis(x, 0, -3).reshape(*matrices, size * rows, inputs), weights)
            ys = [jnp.moveaxis(y.reshape(*stack, size, rows, -1), -3, 0) for y in ys]
        return ys, [True] * len(ys)

    return product
