"""A kernel of any rank, seen as the stack of matrices that is packed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple


class View(NamedTuple):
    """How a kernel of this shape is packed.

    Attributes:
        cuts: The axes at which the matrix's rows and its columns start.
        axis: The side of the matrix that is grouped: -2 or -1.
    """

    shape: tuple[int, ...]
    cuts: tuple[int, int]
    axis: int = -2

    def split(self, axes: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Something that has an item for each axis, as the stack's, the rows' and the columns'."""
        first, second = self.cuts
        return axes[:first], axes[first:second], axes[second:]

    @property
    def packed_shape(self) -> tuple[int, ...]:
        stack, rows, columns = self.split(self.shape)
        return *stack, math.prod(rows), math.prod(columns)
