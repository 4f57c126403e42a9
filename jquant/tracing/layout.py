"""Arrays whose axes are digits, which is how the axes of a weight and of its inputs are matched."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.tracing.products import Contraction
from jquant.tracing.refs import Digit, Digits, WeightRef, in_order

# Axes that are not the weight's own are written as digits of these, with their number as a stride.
_INDEXED, _ROWS = -1, -2


class Labelled(NamedTuple):
    """An array that has an axis for each digit, or can be reshaped to."""

    array: Any
    digits: Digits

    def to(self, wanted: Sequence[Digit]) -> Any:
        """With these axes, of size 1 where it has no such digit."""
        order = [self.digits.index(digit) for digit in wanted if digit in self.digits]
        array = self.array
        if order != sorted(order):
            array = array.reshape(sizes(self.digits)).transpose(order)
        return array.reshape([digit.size if digit in self.digits else 1 for digit in wanted])

    def spread(self, wanted: Sequence[Digit]) -> jax.Array:
        """As `to`, but repeated along the digits that it lacks."""
        return jnp.broadcast_to(self.to(wanted), sizes(wanted))


class Operands(NamedTuple):
    """The digits of a product with a packed weight.

    Attributes:
        x, result: Those of the other operand, and of the result before `Contraction.order`.
        rows: Those of x alone.
        members: Those of the weight's that choose a matrix, besides the `groups` of a ragged one.
        inputs, outputs: Those of each matrix.
    """

    x: Digits
    result: tuple[Digits, ...]
    rows: Digits
    members: Digits
    groups: Digits
    inputs: Digits
    outputs: Digits


def operands_of(
    ref: WeightRef, contraction: Contraction, x_shape: Sequence[int], inputs: int, outputs: int
) -> Operands | None:
    """None unless the product sums over all of the weight's axis `inputs`, and keeps `outputs`."""
    own, paired = axes_of(ref), contraction.summed | contraction.batch
    theirs = {x_axis: own[axis] for axis, x_axis in paired.items()}
    rows = [_real([Digit(_ROWS, a, n)]) for a, n in enumerate(x_shape) if a not in theirs]
    free = [own[a] for a in range(len(own)) if a not in (*paired, contraction.group_axis)]
    sides = along(ref, inputs), along(ref, outputs)
    summed = _joined(own[axis] for axis in contraction.summed)
    if not (set(sides[0]) <= set(summed) and set(sides[1]) <= set(_joined(free))):
        return None
    groups = () if contraction.group_axis is None else own[contraction.group_axis]
    members = in_order([d for d in _joined(own) if d not in (*_joined(sides), *groups)])
    unpaired = iter(rows)
    x = _joined(theirs[axis] if axis in theirs else next(unpaired) for axis in range(len(x_shape)))
    result = *(own[axis] for axis in contraction.batch), *rows, *free
    return Operands(x, result, _joined(rows), members, groups, *sides)


def axes_of(ref: WeightRef) -> list[Digits]:
    """The digits of each axis, with one that stands for it if it is indexed."""
    pairs = enumerate(zip(ref.axes, ref.shape, strict=True))
    return [_real(digits or [Digit(_INDEXED, axis, size)]) for axis, (digits, size) in pairs]


def indexed(ref: WeightRef) -> Digits:
    """Those that `ref.index` runs along."""
    return tuple(digit for digit in _joined(axes_of(ref)) if digit.axis == _INDEXED)


def along(ref: WeightRef, *axes: int) -> Digits:
    """Those of these axes of the weight, picked or not."""
    return in_order(_real(digit for digit in ref.digits + ref.picked if digit.axis in axes))


def position(ref: WeightRef, axis: int, wanted: Sequence[Digit]) -> Any:
    """Each element's place along an axis of the weight, in a shape that broadcasts to `wanted`."""
    terms = [
        Labelled(ref.coordinate(digit), indexed(ref)).to(wanted)
        if digit in ref.picked
        else Labelled(np.arange(digit.size, dtype=np.int32), (digit,)).to(wanted)
        for digit in along(ref, axis)
    ]
    return ravel(terms, sizes(along(ref, axis)))


def is_picked(ref: WeightRef, *axes: int) -> bool:
    return any(digit in ref.picked for digit in along(ref, *axes))


def array_of(ref: WeightRef, values: Labelled) -> jax.Array:
    """The array that `ref` stands for, but for its factor, given the elements that it picks."""
    array = values.spread(_joined(axes_of(ref))).reshape(ref.shape)
    return array if ref.fill is None else jnp.where(ref.index < 0, float(ref.fill), array)


def ravel(coordinates: Sequence[Any], shape: Sequence[int]) -> Any:
    """The flat index, for traced coordinates too."""
    flat = coordinates[0] if coordinates else np.int32(0)
    for coordinate, size in zip(coordinates[1:], shape[1:], strict=True):
        flat = flat * size + coordinate
    return flat


def sizes(digits: Iterable[Digit]) -> list[int]:
    return [digit.size for digit in digits]


def _real(digits: Iterable[Digit]) -> Digits:
    return tuple(digit for digit in digits if digit.size != 1)


def _joined(groups: Iterable[Digits]) -> Digits:
    return sum(groups, ())
