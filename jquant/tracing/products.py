"""The equations that multiply by a weight, in one form."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.tracing.jaxpr import Equation, type_of
from jquant.tracing.refs import WeightRef, size_of


class Contraction(NamedTuple):
    """A `dot_general` of x and a weight.

    Attributes:
        summed, batch: Each maps axes of the weight to the axes of x that they are paired with.
        order: The result's axes, as a permutation of: the batch's, x's others, the weight's others.
        group_axis: In a ragged product, the weight's axis that numbers the groups of x's rows.
        prepare: Gives x from the equation's own operand, where that is an image.
    """

    summed: dict[int, int]
    batch: dict[int, int]
    order: tuple[int, ...]
    group_axis: int | None = None
    prepare: Callable[[jax.Array], jax.Array] | None = None


def weight_side(equation: Equation, operands: Sequence[Any]) -> int | None:
    """Which operand is the weight, if the equation multiplies by one.

    Of two that could be, such as learned queries and their projection, it is the larger.
    """
    name = equation.primitive.name
    sides = (1, 0) if name == "dot_general" else (1,) if name in _FORMS else ()
    refs = [side for side in sides if isinstance(operands[side], WeightRef)]
    matrices = [side for side in refs if operands[side].is_matrix]
    return max(matrices, key=lambda side: _claim(operands[side]), default=None)


def contraction_of(equation: Equation, side: int) -> Contraction | None:
    """None for a convolution or a ragged product that is no plain product of matrices."""
    return _FORMS[equation.primitive.name](equation, side)


def _claim(ref: WeightRef) -> tuple[bool, int]:
    return not ref.looked_up, size_of(ref.digits)


def _dot(equation: Equation, side: int) -> Contraction:
    summed, batch = (
        dict(zip(pair[side], pair[1 - side], strict=True))
        for pair in equation.params["dimension_numbers"]
    )
    rank = type_of(equation.outvars[0]).ndim
    first = type_of(equation.invars[1 - side]).ndim - len(summed)  # Of the weight's other axes.
    ours, theirs = range(first, rank), range(len(batch), first)
    order = (*range(len(batch)), *ours, *theirs) if side == 0 else tuple(range(rank))
    return Contraction(summed, batch, order)


def _ragged(equation: Equation, side: int) -> Contraction | None:
    numbers = equation.params["ragged_dot_dimension_numbers"]
    (theirs, ours), (batch, _) = numbers.dot_dimension_numbers
    plain = (tuple(theirs), tuple(batch), tuple(numbers.lhs_ragged_dimensions)) == ((1,), (), (0,))
    ranks = [type_of(var).ndim for var in equation.invars]
    if not plain or ranks[::2] != [2, 1] or equation.params["group_offset"] is not None:
        return None
    order = tuple(range(type_of(equation.outvars[0]).ndim))
    return Contraction({ours[0]: 1}, {}, order, numbers.rhs_group_dimensions[0])


def _convolution(equation: Equation, side: int) -> Contraction | None:
    """Windows that do not overlap are the rows of a product: single pixels, or patches."""
    params = equation.params
    image, kernel, result = params["dimension_numbers"]
    window = [type_of(equation.invars[1]).shape[axis] for axis in kernel[2:]]
    counts = [type_of(equation.outvars[0]).shape[axis] for axis in result[2:]]
    steps = params["window_strides"]
    groups = params["feature_group_count"], params["batch_group_count"]
    dilated = math.prod((*params["lhs_dilation"], *params["rhs_dilation"], *groups)) > 1
    if dilated or any(side > step for side, step in zip(window, steps, strict=True)):
        return None

    def patches(x: jax.Array) -> jax.Array:
        """As [batch, channels, windows down, pixels down, windows across, pixels across]."""
        x = x.transpose(image)
        sides = zip(x.shape[2:], params["padding"], counts, steps, strict=True)
        margins = [(low, count * step - size - low, 0) for size, (low, _), count, step in sides]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *margins])
        x = x.reshape(*x.shape[:2], *(n for pair in zip(counts, steps, strict=True) for n in pair))
        return x[(..., *(cut for side in window for cut in (slice(None), slice(side))))]

    summed = {axis: 2 * at + 1 for at, axis in enumerate(kernel[1:])}
    # The product gives [batch, *windows, features].
    given = result[0], *result[2:], result[1]
    return Contraction(summed, {}, tuple(map(given.index, range(len(given)))), prepare=patches)


_FORMS = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged,
    "conv_general_dilated": _convolution,
}
