"""A float weight as a stack of matrices, and the rows that a product gives to each member."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array.views import Shape, View
from jquant.tracing import layout
from jquant.tracing.layout import Labelled, Operands, sizes
from jquant.tracing.products import Contraction
from jquant.tracing.refs import Digits, WeightRef, size_of


class Weight(NamedTuple):
    """One of a model's weights. It is read only when it is needed.

    Attributes:
        kind: `"linear"` or `"embedding"`.
        like: Its shape and type, as the model takes it.
        view: How it is packed.
    """

    name: str
    kind: str
    like: jax.ShapeDtypeStruct
    read: Callable[[], Any]
    view: View

    @property
    def transposed(self) -> bool:
        return self.view.axis == -1

    @property
    def size(self) -> tuple[int, int]:
        """The inputs and outputs of each matrix."""
        rows, columns = self.view.packed_shape[-2:]
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def members(self) -> int:
        return self.like.size // (self.size[0] * self.size[1])

    @property
    def sides(self) -> tuple[int, int]:
        """The packed axes of the inputs and of the outputs."""
        rows = len(self.stack_shape)
        return (rows + 1, rows) if self.transposed else (rows, rows + 1)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.view.packed_shape[:-2]

    def matrix(self, member: int) -> jax.Array:
        """Float32 [in, out]."""
        layers = [self.view.shape[axis] for axis in self.view.stack]
        layer, rest = divmod(member, self.members // math.prod(layers))
        at = dict(zip(self.view.stack, np.unravel_index(layer, layers), strict=True))
        cuts = tuple(at.get(axis, slice(None)) for axis in range(self.like.ndim))
        stack = self.read()[cuts].reshape(-1, *self.view.packed_shape[-2:])
        matrix = jnp.asarray(stack[rest], jnp.float32)
        return matrix.T if self.transposed else matrix

    def members_at(self, ref: WeightRef, wanted: Digits) -> np.ndarray:
        """The member at each place along these digits, or -1 where `ref` holds its `fill`."""
        stack = [layout.position(ref, axis, wanted) for axis in range(len(self.stack_shape))]
        is_fill = Labelled(ref.index, layout.indexed(ref)).to(wanted) < 0
        members = np.where(is_fill, -1, layout.ravel(stack, self.stack_shape))
        return np.broadcast_to(members, sizes(wanted))

    def members_in(self, ref: WeightRef) -> np.ndarray:
        return np.setdiff1d(self.members_at(ref, self._choosing(ref)), -1)

    def array(self, ref: WeightRef, matrix: Callable[[int], jax.Array]) -> jax.Array:
        """What `ref` stands for, given each member as `matrix` gives it."""
        lead = self._choosing(ref)
        members = self.members_at(ref, lead).clip(0)
        needed, places = np.unique(members, return_inverse=True)
        matrices = list(map(matrix, needed.tolist()))
        values = jnp.stack(matrices)[places] if lead else matrices[0]
        inputs, outputs = (layout.along(ref, side) for side in self.sides)
        array = layout.array_of(ref, Labelled(values, lead + inputs + outputs))
        return (array if ref.factor is None else array * ref.factor).astype(ref.dtype)

    def _choosing(self, ref: WeightRef) -> Digits:
        """The digits along which the member can change."""
        return tuple(
            d for digits in layout.axes_of(ref) for d in digits if d.axis not in self.sides
        )


class Operand(NamedTuple):
    """How to get rows from a product's other operand, x. Equal ones give the same rows.

    Attributes:
        prepare: As in `Contraction`.
        shape, order: The reshape and the transposition that give [places, rows, in], if any is
            needed. A place is a part of x that goes to members of its own, as a head's does.
        places: How many there are.
        taken: Those whose rows are wanted.
    """

    prepare: Callable[[jax.Array], jax.Array] | None
    shape: Shape
    order: tuple[int, ...]
    places: int
    taken: tuple[int, ...]
    samples: int
    inputs: int

    def rows(self, x: jax.Array) -> jax.Array:
        """Float32 [samples, rows, in]."""
        x = self.prepare(x) if self.prepare else x
        x = x.reshape(self.shape).transpose(self.order) if self.order else x
        if len(self.taken) < self.places:
            x = x.reshape(self.places, -1)[np.array(self.taken)]
        return x.reshape(self.samples, -1, self.inputs).astype(jnp.float32)


def operand_of(found: Operands, contraction: Contraction, x_shape: Shape, taken: Any) -> Operand:
    """That for the places at which `taken` is true; or with None, for all of x as one sample."""
    order = tuple(map(found.x.index, _places(found) + found.rows + found.inputs))
    move = ((), ()) if list(order) == sorted(order) else (tuple(sizes(found.x)), order)
    count, paired = size_of(_places(found)), (contraction.summed | contraction.batch).values()
    at = tuple(range(count) if taken is None else np.flatnonzero(taken).tolist())
    first = next((size for axis, size in enumerate(x_shape) if axis not in paired), 1)
    samples = 1 if taken is None else len(at) * first
    return Operand(contraction.prepare, *move, count, at, samples, size_of(found.inputs))


def members_by_place(weight: Weight, ref: WeightRef, found: Operands) -> np.ndarray:
    """[members that share a row, places, groups of a ragged product]."""
    shared = tuple(digit for digit in found.members if digit not in found.x)
    parts = shared, _places(found), found.groups
    return weight.members_at(ref, sum(parts, ())).reshape([size_of(part) for part in parts])


def members_by_row(weight: Weight, ref: WeightRef, found: Operands, *groups: Any) -> np.ndarray:
    """[members that share a row, all the rows of x]. `groups` are a ragged product's sizes."""
    members, count = members_by_place(weight, ref, found), size_of(found.rows)
    ends = np.cumsum(np.asarray(groups[0]) if groups else [count])
    # Rows past the last group go to no member.
    members = np.pad(members, [(0, 0), (0, 0), (0, 1)], constant_values=-1)
    return members[..., np.searchsorted(ends, np.arange(count), "right")].reshape(len(members), -1)


def _places(found: Operands) -> Digits:
    return tuple(digit for digit in found.members if digit in found.x)
