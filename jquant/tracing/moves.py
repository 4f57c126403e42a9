"""The equations that only move a weight's elements, so that it can be followed through them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jquant.formats.spec import FLOAT_DTYPES
from jquant.tracing.jaxpr import Equation, type_of
from jquant.tracing.refs import WeightRef, is_ref, size_of

# A loop that picks one row of a short matrix is most likely reading its layer's bias or gain.
_MOST_LAYERS = 256

Move = Callable[..., Sequence[WeightRef | None]]


def follow(equation: Equation, operands: Sequence[Any]) -> list[WeightRef] | None:
    """The results of an equation of one weight, if they are still the weight's."""
    name = equation.primitive.name
    if name == "select_n":
        return _selected(*operands)
    swapped = name == "mul" and not is_ref(operands[0])
    ref, *others = operands[::-1] if swapped else operands
    if name not in _MOVES or any(map(is_ref, others)):
        return None
    results = _MOVES[name](equation, ref, *others)
    return None if None in results else list(filter(None, results))


def _selected(which: Any, *cases: Any) -> list[WeightRef] | None:
    """`vmap` of a `cond` chooses, for each sample, between a weight and its `stop_gradient`."""
    if not all(map(is_ref, cases)):
        return None
    last = cases[-1]
    alike = (c.index is last.index and c.axes == last.axes and c.factor is None for c in cases)
    return [last] if all(alike) else None


def _scaled(equation: Equation, ref: WeightRef, scalar: Any) -> list[WeightRef | None]:
    if np.ndim(scalar) or ref.fill is not None or not ref.is_matrix:
        return [None]
    factor = jnp.asarray(1 if ref.factor is None else ref.factor, jnp.float32)
    scalar = jnp.asarray(scalar, jnp.float32)
    return [
        ref.replace(factor=factor * scalar if equation.primitive.name == "mul" else factor / scalar)
    ]


def _same(equation: Equation, ref: WeightRef) -> list[WeightRef | None]:
    dtype = type_of(equation.outvars[0]).dtype
    return [ref.replace(dtype=dtype) if dtype in FLOAT_DTYPES else None]


def _constant(equation: Equation, ref: WeightRef) -> list[WeightRef]:
    weight, factor = lax.stop_gradient((ref.weight, ref.factor))
    return [ref.replace(weight=weight, factor=factor)]


def _reshape(equation: Equation, ref: WeightRef) -> list[WeightRef | None]:
    return [_as_result(equation, ref.transpose(equation.params["dimensions"] or _axes(ref)))]


def _squeeze(equation: Equation, ref: WeightRef) -> list[WeightRef]:
    return [without(ref, equation.params["dimensions"])]


def _broadcast(equation: Equation, ref: WeightRef) -> list[WeightRef | None]:
    shape, targets = type_of(equation.outvars[0]).shape, equation.params["broadcast_dimensions"]
    kept = {new: old for old, new in enumerate(targets) if ref.shape[old] == shape[new]}
    axes = tuple(ref.axes[kept[new]] if new in kept else () for new in range(len(shape)))
    sizes = [1 if digits else size for digits, size in zip(axes, shape, strict=True)]
    index = ref.index
    if index.size == np.prod(sizes):
        index = index.reshape(sizes)
    else:
        index = lax.broadcast_in_dim(index, sizes, targets)
    return [ref.replace(index=index, shape=shape, axes=axes)]


def _slice(equation: Equation, ref: WeightRef) -> list[WeightRef | None]:
    starts, stops, strides = map(equation.params.get, ("start_indices", "limit_indices", "strides"))
    cuts = map(slice, starts, stops, strides or itertools.repeat(1))  # type: ignore[arg-type]
    return [_sliced(ref, dict(enumerate(cuts)), type_of(equation.outvars[0]).shape)]


def _split(equation: Equation, ref: WeightRef) -> list[WeightRef | None]:
    ends = itertools.pairwise([0, *itertools.accumulate(equation.params["sizes"])])
    return [
        _sliced(ref, {equation.params["axis"]: slice(*pair)}, type_of(var).shape)
        for pair, var in zip(ends, equation.outvars, strict=True)
    ]


def _unstack(equation: Equation, ref: WeightRef) -> list[WeightRef | None]:
    axis = equation.params["axis"]
    shape = (*ref.shape[:axis], 1, *ref.shape[axis + 1 :])
    members = (_sliced(ref, {axis: slice(i, i + 1)}, shape) for i in range(ref.shape[axis]))
    return [member and without(member, [axis]) for member in members]


def _dynamic_slice(equation: Equation, ref: WeightRef, *starts: Any) -> list[WeightRef | None]:
    shape = equation.params["slice_sizes"]
    cut = [axis for axis in _axes(ref) if shape[axis] != ref.shape[axis]]
    if (picked := _picked(ref, cut)) is None:
        return [None]
    index = lax.dynamic_slice(picked.index, starts, _index_shape(picked, shape))
    by_data = [axis for axis in cut if not isinstance(equation.invars[1 + axis], Literal)]
    rows = sum((ref.axes[axis] for axis in by_data if shape[axis] == 1), ())
    is_lookup = not picked.is_matrix and (not ref.in_loop or size_of(rows) > _MOST_LAYERS)
    return [picked.replace(index=index, shape=shape, looked_up=ref.looked_up + rows * is_lookup)]


def _gather(equation: Equation, ref: WeightRef, indices: Any) -> list[WeightRef | None]:
    numbers, sizes, mode = (
        equation.params[key] for key in ("dimension_numbers", "slice_sizes", "mode")
    )
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    cut = [axis for axis in _axes(ref) if axis in dropped or sizes[axis] != ref.shape[axis]]
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP
    if (picked := _picked(ref, cut)) is None or (fills and ref.fill is not None):
        return [None]
    result = type_of(equation.outvars[0])
    kept = (digits for axis, digits in enumerate(picked.axes) if axis not in dropped)
    axes = tuple(next(kept) if axis in numbers.offset_dims else () for axis in range(result.ndim))

    def gather(index: jax.Array, indices: jax.Array) -> jax.Array:
        sides = _index_shape(picked, sizes)
        return lax.gather(index, indices, numbers, sides, mode=mode, fill_value=-1)

    # The same gather, of positions in the weight, keeps JAX's rule for every index.
    index = _on_any_mesh(gather, result, axes)(picked.index, indices)
    by_data = [axis for axis in cut if axis in numbers.start_index_map]
    looked_up = ref.looked_up + sum((ref.axes[axis] for axis in by_data), ())
    fill = str(float(equation.params["fill_value"])) if fills else ref.fill
    changes = dict(index=index, shape=result.shape, axes=axes, looked_up=looked_up, fill=fill)
    return [picked.replace(**changes)]


def without(ref: WeightRef, axes: Sequence[int]) -> WeightRef:
    """Drops axes of size 1."""
    ref = ref.pick(axes)
    shape, rest = (
        [n for a, n in enumerate(each) if a not in axes] for each in (ref.shape, ref.axes)
    )
    return ref.replace(index=ref.index.squeeze(tuple(axes)), shape=tuple(shape), axes=tuple(rest))


def _axes(ref: WeightRef) -> range:
    return range(len(ref.shape))


def _as_result(equation: Equation, ref: WeightRef) -> WeightRef | None:
    return ref.reshape(type_of(equation.outvars[0]).shape)


def _picked(ref: WeightRef, axes: Sequence[int], arange: Any = jnp.arange) -> WeightRef | None:
    """None where the index would be as large as the array, or overflow."""
    rest = size_of([digit for axis in _axes(ref) if axis not in axes for digit in ref.axes[axis]])
    fits = size_of(ref.digits + ref.picked) // rest < 2**31
    return ref.pick(axes, arange) if rest > 1 and fits else None


def _index_shape(ref: WeightRef, shape: Sequence[int]) -> list[int]:
    return [1 if digits else size for digits, size in zip(ref.axes, shape, strict=True)]


def _sliced(ref: WeightRef, cuts: dict[int, slice], shape: tuple[int, ...]) -> WeightRef | None:
    cuts = {axis: cut for axis, cut in cuts.items() if shape[axis] != ref.shape[axis]}
    if 0 in shape or (picked := _picked(ref, list(cuts), np.arange)) is None:
        return None
    index = picked.index[tuple(cuts.get(axis, slice(None)) for axis in _axes(ref))]
    return picked.replace(index=index, shape=shape)


def _on_any_mesh(function: Callable[..., Any], result: Any, axes: Sequence[Any]) -> Any:
    """On Explicit axes, a gather has to be told how its result lies."""
    mesh, spec = result.sharding.mesh, result.sharding.spec
    if not any(spec):
        return function
    kept = jax.P(*(None if digits else each for digits, each in zip(axes, spec, strict=True)))
    return jax.sharding.auto_axes(function, out_sharding=jax.NamedSharding(mesh, kept))


_MOVES: dict[str, Move] = {
    # A packed weight is used where it lies, so it passes by what would place it.
    **dict.fromkeys(("sharding_constraint", "reshard", "mesh_cast", "pvary"), _same),
    **dict.fromkeys(("convert_element_type", "copy", "name"), _same),
    "stop_gradient": _constant,
    "transpose": lambda equation, ref: [ref.transpose(equation.params["permutation"])],
    "mul": _scaled,
    "div": _scaled,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
}
