"""The gathered product: each row of x names the member of a stack that it multiplies."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jquant.array.ops import cpu
from jquant.array.ops.decode import resolve_indices
from jquant.array.ops.gpu import binding
from jquant.array.ops.rules import Plan, differentiable, planned_matmul
from jquant.array.quant_array import QuantArray
from jquant.array.sharding import ops as over_mesh
from jquant.array.sharding.placement import is_sharded


def check_index(x: jax.Array, q: QuantArray, index: jax.Array) -> None:
    rows = x.shape[:-1]
    if q.ndim != 3 or index.ndim > len(rows) or jnp.broadcast_shapes(index.shape, rows) != rows:
        raise ValueError(
            f"With an index, the weight must be a stack [members, in, out] and the index must "
            f"broadcast to x.shape[:-1]; got {q.shape}, {index.shape} and {x.shape}."
        )


def gathered_matmul(x: jax.Array, q: QuantArray, index: jax.Array, plan: Plan) -> jax.Array:
    if is_sharded(q, x, index):
        return _over_mesh(x, q, index, plan)
    return _gathered_matmul(x, q, resolve_indices(index, q.shape[0]), plan)


@functools.partial(jax.jit, static_argnames="plan")
def _over_mesh(x: jax.Array, q: QuantArray, index: jax.Array, plan: Plan) -> jax.Array:
    def product(x: jax.Array, q: QuantArray, index: jax.Array) -> jax.Array:
        return _gathered_matmul(x, q, index, plan.for_shards((q,)))

    return over_mesh.gathered_matmul(product, resolve_indices, x, q, index)


@functools.partial(jax.jit, static_argnames="plan")
def _gathered_matmul(x: jax.Array, q: QuantArray, index: jax.Array, plan: Plan) -> jax.Array:
    flat = x.astype(plan.dtype).reshape(-1, x.shape[-1])
    if index.ndim:
        index = jnp.broadcast_to(index, x.shape[:-1]).ravel()
    product = functools.partial(_by_slices, plan=plan)
    if plan.backends and x.size:
        kernel = functools.partial(_kernel, plan=plan)
        product = differentiable(_batchable(kernel, product), product)
    return product(flat, q, index).reshape(*x.shape[:-1], q.shape[-1])


def _by_slices(x: jax.Array, q: QuantArray, index: jax.Array, plan: Plan) -> jax.Array:
    """The definition, which copies a packed member for each row, or for each member if fewer."""

    def product(x: jax.Array, members: jax.Array) -> jax.Array:
        return planned_matmul(x, (jax.tree.map(lambda part: part[members], q),), plan)[0]

    return _by_members(product, x, q, index)


def _by_members(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    q: QuantArray,
    index: jax.Array,
) -> jax.Array:
    """`product` multiplies x [*stack, rows, in] by the members [*stack] that it is given."""

    def add_member(member: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(index[:, None] == member, product(x, member), y)

    if index.ndim == 0:
        y = product(x, jnp.maximum(index, 0))
    elif len(x) <= q.shape[0]:
        # Few rows: each is a product of its own, [rows, 1, in] by [rows, in, out].
        y = product(x[:, None], jnp.maximum(index, 0))[:, 0]
    else:
        # Inside `shard_map`, the zeros must vary over the same axes as the products do.
        blank = jnp.zeros_like(add_member(jnp.int32(0), jnp.zeros((), x.dtype)))
        y = lax.fori_loop(0, q.shape[0], add_member, blank)
    return jnp.where(index[..., None] >= 0, y, jnp.nan)


def _kernel(x: jax.Array, q: QuantArray, index: jax.Array, plan: Plan) -> jax.Array:
    """These back ends read the named members out of the whole stack. Any other gets copies."""
    offered = {"cpu": ("cpu", _on_cpu), "pallas": ("cuda", _on_gpu)}
    kernels = dict(offered[name] for name in plan.backends if name in offered)
    kernels["default"] = _by_slices
    branches = {name: functools.partial(kernel, plan=plan) for name, kernel in kernels.items()}
    return lax.platform_dependent(x, q, index, **branches)


def _on_cpu(x: jax.Array, q: QuantArray, index: jax.Array, plan: Plan) -> jax.Array:
    if q.order is not None:
        x = jnp.take_along_axis(x, jnp.atleast_2d(q.order[index]), axis=-1)
    return cpu.gathered_matmul(x, q, jnp.broadcast_to(index, len(x)), plan.fast)


def _on_gpu(x: jax.Array, q: QuantArray, index: jax.Array, plan: Plan) -> jax.Array:
    def product(x: jax.Array, members: jax.Array) -> jax.Array:
        if q.order is not None:
            x = jnp.take_along_axis(x, q.order[members][..., None, :], axis=-1)
        stored = dataclasses.replace(q, order=None)
        return binding.matmul(x, (stored,), plan.fall_back, members.astype(jnp.int32))[0]

    return _by_members(product, x, q, index)


def _batchable(kernel: Any, definition: Any) -> Any:
    """Under `vmap`, mapped activations and indices become more rows."""
    product = jax.custom_batching.custom_vmap(lambda x, q, index: kernel(x, q, index))

    @product.def_vmap
    def rule(size: int, mapped: list[Any], x: jax.Array, q: QuantArray, index: jax.Array) -> tuple:
        if size == 0 or any(jax.tree.leaves(mapped[1])):
            axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(mapped))
            return jax.vmap(definition, axes)(x, q, index), True
        x = jnp.broadcast_to(x, (size, *x.shape[-2:]))
        index = jnp.broadcast_to(index.reshape(size, -1) if mapped[2] else index, x.shape[:2])
        return product(x.reshape(-1, x.shape[-1]), q, index.ravel()).reshape(*index.shape, -1), True

    return product
