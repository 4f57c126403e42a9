"""The grouped product, as `lax.ragged_dot` has it: consecutive rows share a member of a stack.

It is the gathered product with an index in runs, so both have the same kernels and rules.
"""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jquant.array.ops.decode import resolve_indices
from jquant.array.ops.gather import float_gathered
from jquant.array.ops.matmul import Precision, indexed_matmul, plan_for
from jquant.array.ops.rules import Plan
from jquant.array.quant_array import QuantArray, has_inputs
from jquant.array.sharding.placement import all_gather
from jquant.utils.forks import check_not_forked


def grouped_matmul(
    x: ArrayLike,
    q: QuantArray,
    group_sizes: ArrayLike,
    members: ArrayLike | None = None,
    *,
    implementation: str = "auto",
    precision: Precision = "exact",
) -> jax.Array:
    """`lax.ragged_dot(x, dequantize(q)[members], group_sizes)`, reading only the members in use.

    Args:
        x: Activations [rows, in], one group after another.
        q: A stack [stack, in, out].
        group_sizes: Integers [groups]: how many rows each has. Rows past their sum give zeros.
        members: Integers [groups]: the member that each group multiplies; by default, its own
            number. One out of range gives NaN.
        implementation: As in `matmul`.
        precision: As in `matmul`.
    """
    check_not_forked()
    x, sizes = jnp.asarray(x), jnp.asarray(group_sizes)
    plan = plan_for(x, q, implementation, precision)
    members = jnp.arange(sizes.size) if members is None else jnp.asarray(members)
    if (x.ndim, q.ndim, sizes.ndim) != (2, 3, 1) or members.shape != sizes.shape:
        raise ValueError(
            "A grouped product takes x [rows, in], a stack [stack, in, out], and group sizes and "
            f"members [groups]; got {x.shape}, {q.shape}, {sizes.shape} and {members.shape}."
        )
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise ValueError(f"Group sizes must be integers, not {sizes.dtype}.")
    return _grouped_matmul(x, q, sizes, members, plan._replace(most_members=len(sizes)))


def float_grouped(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    """`lax.ragged_dot` of floats, in which each row meets only its own member."""
    groups = _groups(x.shape[0], sizes)
    used = groups < len(sizes)
    return jnp.where(used[:, None], float_gathered(x, w, jnp.where(used, groups, -1)), 0)


def _groups(rows: int, sizes: jax.Array) -> jax.Array:
    """The group of each row. Those past the last get the number after it."""
    return (jnp.arange(rows)[:, None] >= jnp.cumsum(sizes, dtype=jnp.int32)).sum(-1)


@functools.partial(jax.jit, static_argnames="plan")
def _grouped_matmul(
    x: jax.Array, q: QuantArray, sizes: jax.Array, members: jax.Array, plan: Plan
) -> jax.Array:
    groups, stack = _groups(x.shape[0], all_gather(sizes)), q.shape[0]
    # Rows past the last group name no member, so no weight is read for them.
    found = jnp.append(resolve_indices(all_gather(members), stack), -1)[groups]
    used = (groups < len(sizes))[:, None]
    if has_inputs(q) or q.adapter is not None:
        # What those rows hold must reach neither a dynamic scale nor a gradient.
        x = jnp.where(used, x, 0)
    y = indexed_matmul(x, q, jnp.where(found < 0, stack, found), plan)
    return jnp.where(used, y, 0)
