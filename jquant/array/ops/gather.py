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
from jquant.array.ops.definition import float32_matmul, map_members
from jquant.array.ops.gpu import binding, support
from jquant.array.ops.rules import Plan, differentiable, planned_matmul
from jquant.array.quant_array import QuantArray
from jquant.array.sharding import ops as over_mesh
from jquant.array.sharding.placement import is_sharded

# Rows in a tile: at most what one block of the GPU's kernel takes, and a guess where an export
# leaves the number of rows open.
_GPU_HEIGHT, _SYMBOLIC_HEIGHT = 128, 16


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
    product = definition = functools.partial(_by_slices, plan=plan)
    if plan.backends and x.size != 0:
        product = differentiable(_batchable(plan), definition)
    return product(flat, q, index).reshape(*x.shape[:-1], q.shape[-1])


def _by_slices(x: jax.Array, q: QuantArray, index: jax.Array, plan: Plan) -> jax.Array:
    """The definition, which copies and multiplies one packed member at a time."""
    product = functools.partial(planned_matmul, plan=plan._replace(most_members=None))
    members = _most_members(q, plan)
    return _by_tiles(lambda x, at: map_members(product, x, (q,), at)[0], x, members, index)


def float_gathered(x: jax.Array, w: jax.Array, index: jax.Array) -> jax.Array:
    """The same product of x [rows, in] and a float stack. An index of -1 gives NaN.

    On a CPU, XLA's `ragged_dot` would multiply every row by every member.
    """

    def product(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
        rows, member = tile
        idle = jnp.zeros_like(rows, shape=(rows.shape[0], w.shape[-1]))
        return lax.cond(
            member >= 0, lambda: float32_matmul(rows, w[member]).astype(x.dtype), lambda: idle
        )

    return _by_tiles(lambda *tiles: lax.map(product, tiles), x, w.shape[0], index)


def _by_tiles(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    members: int,
    index: jax.Array,
    tallest: int | None = None,
) -> jax.Array:
    """Sorts the rows into tiles that each name one member, so that one product serves them all.

    `product` multiplies x [*tiles, rows, in] by members [*tiles], and may skip those that are -1.
    """
    rows = x.shape[0]
    if index.ndim == 0:
        y = product(x, index)
    elif support.is_symbolic((rows, members)):
        y = _in_tiles(product, x, index, members, _SYMBOLIC_HEIGHT)
    elif rows <= members:
        # Each row is a tile. One that names no member must not reach the weight's gradient.
        y = product(jnp.where(index[:, None] >= 0, x, 0)[:, None], index)[:, 0]
    else:
        height = 1 << ((rows - 1) // members).bit_length()  # Holds a member's even share.
        y = _in_tiles(product, x, index, members, min(height, tallest or height))
    return jnp.where(index[..., None] >= 0, y, jnp.nan)


def _most_members(q: QuantArray, plan: Plan) -> int:
    members = q.shape[0]
    if plan.most_members is None or support.is_symbolic((members, plan.most_members)):
        return members
    return min(members, max(plan.most_members, 1))


def _in_tiles(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    index: jax.Array,
    members: int,
    height: int,
) -> jax.Array:
    """Each member's last tile is padded, and the tiles that are left over name no member."""
    rows = jnp.arange(x.shape[0], dtype=jnp.int32)
    count = (x.shape[0] + members * (height - 1)) // height
    named, order = lax.sort((index, rows), num_keys=1)
    place = (rows - lax.cummax(jnp.where(named != jnp.roll(named, 1), rows, 0))) % height
    tile = jnp.where(named < 0, count, jnp.cumsum((place == 0) & (named >= 0)) - 1)
    sources = jnp.full((count, height), x.shape[0]).at[tile, place].set(order, mode="drop")
    tiles = x.at[sources].get(mode="fill", fill_value=0)
    y = product(tiles, jnp.full(count, -1, jnp.int32).at[tile].set(named, mode="drop"))
    slots = jnp.zeros_like(tile).at[order].set(tile * height + place)
    return y.reshape(-1, y.shape[-1]).at[slots].get(mode="fill", fill_value=0)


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
    return cpu.gathered_matmul(x, q, jnp.broadcast_to(index, x.shape[0]), plan.fast)


def _on_gpu(x: jax.Array, q: QuantArray, index: jax.Array, plan: Plan) -> jax.Array:
    def product(x: jax.Array, members: jax.Array) -> jax.Array:
        if q.order is not None:
            x = jnp.take_along_axis(x, q.order[members][..., None, :], axis=-1)
        stored = dataclasses.replace(q, order=None)
        return binding.matmul(x, (stored,), plan.fall_back, members.astype(jnp.int32))[0]

    return _by_tiles(product, x, _most_members(q, plan), index, _GPU_HEIGHT)


def _batchable(plan: Plan) -> Any:
    """Under `vmap`, mapped activations and indices become more rows."""
    product = jax.custom_batching.custom_vmap(lambda x, q, index: _kernel(x, q, index, plan))

    @product.def_vmap
    def rule(size: int, mapped: list[Any], x: jax.Array, q: QuantArray, index: jax.Array) -> tuple:
        if size == 0 or any(jax.tree.leaves(mapped[1])):
            axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(mapped))
            return jax.vmap(functools.partial(_by_slices, plan=plan), axes)(x, q, index), True
        x = jnp.broadcast_to(x, (size, *x.shape[-2:]))
        index = jnp.broadcast_to(index.reshape(size, -1) if mapped[2] else index, x.shape[:2])
        most = plan.most_members
        most = most * size if most is not None and mapped[2] else most
        y = _batchable(plan._replace(most_members=most))(
            x.reshape(-1, x.shape[-1]), q, index.ravel()
        )
        return y.reshape(*index.shape, -1), True

    return product
