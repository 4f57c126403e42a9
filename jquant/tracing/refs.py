"""A weight as a traced function sees it: cast, transposed, reshaped and indexed, but not read."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jquant.array.views import Shape, View


class Digit(NamedTuple):
    """A factor of one of the weight's axes: position p along that is `p // stride % size` here."""

    axis: int
    stride: int
    size: int


# From the most significant to the least.
Digits = tuple[Digit, ...]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["weight", "index", "factor"],
    meta_fields=["shape", "dtype", "axes", "picked", "looked_up", "fill", "in_loop", "unplaced"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class WeightRef:
    """An array whose elements are all elements of one weight, and where to find each.

    Each digit of the weight either runs along an axis of this array, or is `picked`, as the layer
    is by a `scan` and the rows are by a gather. For `stack[ids]`, with a stack [8, 64, 32] and ids
    [3], `axes` is `((), (Digit(1, 1, 64),), (Digit(2, 1, 32),))`, and `index` is ids as [3, 1, 1].

    Attributes:
        weight: Whatever stands for the weight itself.
        index: The picked digits' values, as one number. Its size is 1 along axes that have digits.
            It is a NumPy array for as long as it is known while tracing.
        factor: A scalar that the weight has been multiplied by, if any.
        axes: The digits that run along each axis.
        looked_up: The picked digits that data chose, and not a loop or a constant.
        fill: What the array holds where `index` is negative, if that can be. It is text, since NaN
            would not equal itself.
        in_loop: Whether it has entered the body of a loop.
        unplaced: Whether the jaxpr's types leave out how the weight is split over a mesh.
    """

    weight: Any
    index: Any
    shape: Shape
    dtype: np.dtype
    axes: tuple[Digits, ...]
    factor: Any = None
    picked: Digits = ()
    looked_up: Digits = ()
    fill: Any = None
    in_loop: bool = False
    unplaced: bool = False

    @classmethod
    def whole(cls, weight: Any, shape: Shape, dtype: np.dtype) -> "WeightRef":
        axes = tuple((Digit(axis, 1, size),) for axis, size in enumerate(shape))
        return cls(weight, np.zeros([1] * len(shape), np.int32), shape, dtype, axes)

    @classmethod
    def through(cls, view: View, weight: Any, dtype: np.dtype) -> "WeightRef | None":
        """The float parameter, in digits of the packed weight's axes."""
        moved = [view.shape[axis] for axis in view.order]
        ref = cls.whole(weight, view.packed_shape, dtype).reshape(moved)
        return ref and ref.transpose(np.argsort(view.order).tolist())

    @property
    def digits(self) -> Digits:
        """Those that run along the axes."""
        return sum(self.axes, ())

    @property
    def is_matrix(self) -> bool:
        """Whether two or more axes are the weight's own; else it holds only rows of it."""
        return sum(map(bool, self.axes)) >= 2

    def replace(self, **changes: Any) -> "WeightRef":
        return dataclasses.replace(self, **changes)

    def transpose(self, order: Sequence[int]) -> "WeightRef":
        shape, axes = (tuple(each[axis] for axis in order) for each in (self.shape, self.axes))
        return self.replace(index=self.index.transpose(tuple(order)), shape=shape, axes=axes)

    def reshape(self, shape: Sequence[int]) -> "WeightRef | None":
        """None, unless every new axis is made of the old ones' factors."""
        factors = _factors(self)
        groups = [_take(factors, size) for size in shape]
        axes = [_digits_among(group) for group in groups if group is not None]
        if len(axes) < len(shape) or None in axes:
            return None
        sizes = [1 if digits else size for digits, size in zip(axes, shape, strict=True)]
        return self.replace(index=self.index.reshape(sizes), shape=tuple(shape), axes=tuple(axes))

    def pick(self, axes: Sequence[int], arange: Any = np.arange) -> "WeightRef":
        """The same array, with `index` counting along these axes, so that they can be indexed."""
        index, picked = self.index, self.picked
        for axis in filter(self.axes.__getitem__, axes):
            along = [-1 if other == axis else 1 for other in range(len(self.shape))]
            size = self.shape[axis]
            # A negative index stays negative.
            index = index * size + arange(size, dtype=np.int32).reshape(along)
            picked += self.axes[axis]
        rest = tuple(() if axis in axes else digits for axis, digits in enumerate(self.axes))
        return self.replace(index=index, axes=rest, picked=picked)

    def coordinate(self, digit: Digit) -> Any:
        """The value of a picked digit, in the shape of `index`."""
        if len(self.picked) == 1 and self.fill is None:
            return self.index
        after = self.picked[self.picked.index(digit) + 1 :]
        return self.index // size_of(after) % digit.size


def is_ref(value: object) -> bool:
    return isinstance(value, WeightRef)


def size_of(digits: Sequence[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def in_order(digits: Sequence[Digit]) -> Digits:
    """As they lie in the weight."""
    return tuple(sorted(digits, key=lambda digit: (digit.axis, -digit.stride, -digit.size)))


# Stands among digits for a stretch of `index`.
_INDEX = -1


def _factors(ref: WeightRef) -> list[Digit]:
    """Of all the axes in turn. Those that continue each other are joined, to be cut anew."""
    factors: list[Digit] = []
    for digits, size in zip(ref.axes, ref.shape, strict=True):
        for new in digits or ([] if size == 1 else [Digit(_INDEX, 1, size)]):
            last = factors[-1] if factors else None
            joins = last and (new.axis == _INDEX or last.stride == new.stride * new.size)
            if last and joins and last.axis == new.axis:
                new = new._replace(size=factors.pop().size * new.size)
            factors.append(new)
    return factors


def _take(factors: list[Digit], size: int) -> Digits | None:
    """Removes the first factors, which make an axis of this size. The last may have to be cut."""
    if size == 1:
        return (factors.pop(0),) if factors and factors[0].size == 1 else ()
    taken: Digits = ()
    while size != 1 and factors and size != 0:
        first = factors.pop(0)
        if first.size != size and first.size % size == 0:
            factors.insert(0, rest := first._replace(size=first.size // size))
            first = Digit(first.axis, rest.stride * rest.size, size)
        if size % first.size != 0:
            return None
        taken, size = (*taken, first), size // first.size
    return taken if size == 1 else None


def _digits_among(factors: Digits) -> Any:
    """An axis is either the weight's own or indexed. One that would be both gives None."""
    if all(factor.axis != _INDEX for factor in factors):
        return factors
    return () if all(factor.axis == _INDEX or factor.size == 1 for factor in factors) else None
