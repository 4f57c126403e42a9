"""A kernel of any rank, seen as the stack of matrices that is packed."""

import bisect
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jquant.array.quant_array import QuantArray, with_spec
from jquant.formats.spec import Origin

Shape = tuple[int, ...]


class View(NamedTuple):
    """How a float weight is packed: its `stack` axes move to the front, and it is reshaped.

    Attributes:
        axis: The side of the matrices that is grouped: -2 or -1.
        stack: The axes that number its layers or experts, in ascending order.
    """

    shape: Shape
    packed_shape: Shape
    axis: int = -2
    stack: tuple[int, ...] = ()

    @classmethod
    def plain(cls, shape: Sequence[int], axis: int = -2) -> "View":
        """That of a matrix, or of a stack of them."""
        return cls(tuple(shape), tuple(shape), axis, tuple(range(len(shape) - 2)))

    @classmethod
    def of(cls, q: QuantArray, shape: Shape | None = None) -> "View":
        """That which a weight records; or else a plain reshape of `shape`, by default its own."""
        axis, origin = -1 if q.spec.transposed else -2, q.spec.origin
        if origin and math.prod(origin.shape) == q.size:
            return cls(origin.shape, q.shape, axis, origin.stack)
        return cls.plain(q.shape, axis) if shape in (None, q.shape) else cls(shape, q.shape, axis)

    @property
    def order(self) -> tuple[int, ...]:
        """The float weight's axes, as they lie in the packed one."""
        return *self.stack, *(axis for axis in range(len(self.shape)) if axis not in self.stack)

    @property
    def is_reshape(self) -> bool:
        return self.stack == tuple(range(len(self.stack)))

    @property
    def is_plain(self) -> bool:
        return self.is_reshape and self.shape == self.packed_shape

    @property
    def homes(self) -> list[int]:
        """For each float axis, the packed one in which it starts."""
        sizes = [self.shape[axis] for axis in self.order]
        starts, packed = (
            [1, *itertools.accumulate(each[:-1], operator.mul)]
            for each in (sizes, self.packed_shape)
        )
        found = [bisect.bisect_right(packed, start) - 1 for start in starts]
        return [found[self.order.index(axis)] for axis in range(len(sizes))]

    def matrices(self, weight: Any) -> jax.Array:
        """An array of the float weight's shape, in the packed one's."""
        return jnp.asarray(weight).transpose(self.order).reshape(self.packed_shape)

    def floats(self, matrices: Any) -> Any:
        """The inverse of `matrices`, for JAX's arrays and NumPy's."""
        moved = matrices.reshape([self.shape[axis] for axis in self.order])
        return moved.transpose([self.order.index(axis) for axis in range(len(self.shape))])

    def packed_names(self, names: Sequence[Any]) -> tuple[Any, ...]:
        """A sharding annotation, for the packed weight. Merged axes keep the first name."""
        if self.is_plain:
            return tuple(names)
        # An annotation may be one layer's, and so leave out the stack.
        skipped = self.stack if len(names) <= len(self.shape) - len(self.stack) else ()
        axes = [axis for axis in range(len(self.shape)) if axis not in skipped]
        named = [(self.homes[axis], name) for axis, name in zip(axes, names, strict=False) if name]
        first = dict(reversed(named))
        return tuple(map(first.get, range(len(skipped), len(self.packed_shape))))


def with_origin(q: QuantArray, view: View, not_fused: Sequence[str] = ()) -> QuantArray:
    """The weight, with a record of what its own shape does not tell."""
    origin = Origin(view.shape, view.stack, tuple(not_fused))
    return with_spec(q, origin=None if view.is_plain and not not_fused else origin)
