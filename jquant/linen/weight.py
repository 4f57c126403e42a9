"""The box around a packed weight, while a converted model runs."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jquant.linen.intercept import Box
from jquant.transform import contraction, flax_layers, stacks
from jquant.transform.stacks import Member, Stored
from jquant.utils.errors import notice_once


class Plan(NamedTuple):
    """All that is static about a weight.

    Attributes:
        shape: The float parameter's shape.
        stack: Its axes that `scan` or `vmap` take away. The packed weight has them in front.
        fused: Whether only fused layers were seen to use it.
    """

    name: str
    shape: tuple[int, ...]
    stack: tuple[int, ...]
    fused: bool
    options: contraction.Options


@struct.dataclass
class Weight(Box):
    """Inside a transformation, the value is an index with the float parameter's own axes."""

    value: Stored
    plan: Plan = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.plan.shape

    @property
    def dtype(self) -> Any:
        return stacks.abstract(self.value).dtype

    def unbox(self) -> jax.Array:
        name, shape, stack, fused, _ = self.plan
        if fused:
            notice_once(f"jquant decodes all of {name} here, which is slower than its layer is.")
        sizes = [shape[axis] for axis in stack] + [n for a, n in enumerate(shape) if a not in stack]
        return jnp.moveaxis(stacks.decode(self._stored(), tuple(sizes)), range(len(stack)), stack)

    def einsum(self, equation: str, x: jax.Array, dtype: Any) -> jax.Array:
        return contraction.einsum(equation, x, self._stored(), self.shape, dtype, self.plan.options)

    def embed(self, ids: jax.Array, dtype: Any) -> jax.Array:
        return flax_layers.embed(stacks.select(self._stored()), ids, dtype)

    def remove_axis(self, index: int, params: dict[Any, Any]) -> "Weight":
        name, shape, stack, *_ = self.plan
        if (index := index % len(shape)) not in stack:
            raise ValueError(
                f"{name} is mapped along axis {index}, as it was not in the example call. Give "
                "quantize_model the same method and arguments."
            )
        member = self.value
        if not isinstance(member, Member):
            member = stacks.hoist(member, len(stack))
            sizes = [size if axis in stack else 1 for axis, size in enumerate(shape)]
            member = dataclasses.replace(member, index=member.index.reshape(sizes))
        rest = tuple(axis - (axis > index) for axis in stack if axis != index)
        return Weight(
            member, self.plan._replace(shape=shape[:index] + shape[index + 1 :], stack=rest)
        )

    def _stored(self) -> Stored:
        if not isinstance(self.value, Member):
            return self.value
        index = self.value.index.reshape([self.shape[axis] for axis in self.plan.stack])
        return dataclasses.replace(self.value, index=index)
