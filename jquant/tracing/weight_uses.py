"""Follows a weight through slices, reshapes and transposes, to the products that it enters."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.tracing.jaxpr import Equation, type_of

_SAME_VALUES = ("convert_element_type", "copy", "name", "sharding_constraint", "stop_gradient")
_SAME_ORDER = ("reshape", "squeeze", "broadcast_in_dim")


class Places(NamedTuple):
    """Where each element of an array lies in a weight, seen as matrices [members, in, out].

    The three indices have the array's shape. They are broadcast views, which take no memory.
    """

    weight: int
    member: np.ndarray
    input: np.ndarray
    output: np.ndarray

    @classmethod
    def whole(cls, weight: int, members: int, inputs: int, outputs: int) -> "Places":
        return cls(weight, *np.broadcast_arrays(*np.ogrid[:members, :inputs, :outputs]))

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Places":
        return Places(self.weight, move(self.member), move(self.input), move(self.output))

    def values(self, matrix: Callable[[int], jax.Array]) -> jax.Array:
        """The array itself, given each member's matrix."""
        members, member = np.unique(_compact(self.member), return_inverse=True)
        matrices = [matrix(int(each)) for each in members]
        inputs, outputs = _compact(self.input), _compact(self.output)
        if self.input.shape == matrices[0].shape == (len(inputs), outputs.size):
            return matrices[0]
        return _gather(jnp.stack(matrices), member, inputs, outputs)


class Operand(NamedTuple):
    """How a product's other operand meets one of a weight's members.

    Attributes:
        axes: That operand's batch axes, and the axes that are summed.
        batch: The position along those batch axes.
        order: For each of the member's inputs, its position along the summed axes.
    """

    member: int
    axes: tuple[tuple[int, ...], tuple[int, ...]]
    batch: tuple[int, ...]
    order: np.ndarray

    def rows(self, x: jax.Array) -> jax.Array:
        """The member's inputs, as float32 [samples, rows, in]."""
        shared, summed = self.axes
        free = [axis for axis in range(x.ndim) if axis not in shared + summed]
        x = x.transpose(*shared, *free, *summed)[self.batch].astype(jnp.float32)
        x = x.reshape(x.shape[0] if free else 1, -1, len(self.order))
        return x if (np.diff(self.order) > 0).all() else x[..., self.order]


def rearranged(equation: Equation, places: Places) -> list[Places] | None:
    """The equation's results, if it only moves the elements of its one operand."""
    name, params, result = equation.primitive.name, equation.params, type_of(equation.outvars[0])
    if len(equation.invars) > 1 or not jnp.issubdtype(result.dtype, jnp.floating):
        return None
    if name in _SAME_VALUES:
        return [places]
    if name == "transpose":
        return [places.moved(lambda index: index.transpose(params["permutation"]))]
    if name == "slice":
        strides = params["strides"] or [1] * result.ndim
        cut = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
        return [places.moved(lambda index: index[cut])]
    if name == "unstack":
        stacked = places.moved(lambda index: np.moveaxis(index, params["axis"], 0))
        return [Places(places.weight, *each) for each in zip(*stacked[1:], strict=True)]
    if name in _SAME_ORDER and (name != "reshape" or params["dimensions"] is None):
        same_size = result.size == places.input.size
        return [places.moved(lambda index: index.reshape(result.shape))] if same_size else None
    return None


def operands(equation: Equation, side: int, places: Places, size: tuple[int, int]) -> list[Operand]:
    """For each whole matrix of this size whose inputs a `dot_general` sums over."""
    summed, shared = equation.params["dimension_numbers"]
    ours = [*shared[side], *summed[side]]
    free = [axis for axis in range(places.input.ndim) if axis not in ours]
    places = places.moved(lambda index: index.transpose(*shared[side], *free, *summed[side]))
    axes, found = (tuple(shared[1 - side]), tuple(summed[1 - side])), []
    for batch in np.ndindex(places.input.shape[: len(shared[side])]):
        along_inputs, along_outputs = (*batch, *[0] * len(free)), (*batch, ..., *[0] * len(axes[1]))
        inputs = places.input[along_inputs].ravel()
        members = np.unique(places.member[along_outputs])
        whole = places.output[along_outputs].size == len(members) * size[1]
        if whole and len(np.unique(inputs)) == len(inputs) == size[0]:
            found += [Operand(int(each), axes, batch, np.argsort(inputs)) for each in members]
    return found


def _compact(index: np.ndarray) -> np.ndarray:
    """A broadcast view, without the repeats."""
    return index[tuple(slice(None if stride else 1) for stride in index.strides)]


@jax.jit
def _gather(stack: jax.Array, *indices: np.ndarray) -> jax.Array:
    return stack.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
