"""`dequantize` and `take`, in XLA."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jquant.array.ops.adapters import add_values, frozen
from jquant.array.ops.codes import decode
from jquant.array.ops.rounding import rotated
from jquant.array.quant_array import QuantArray, check, matrix_size
from jquant.array.sharding import ops as over_mesh
from jquant.array.sharding.placement import is_sharded
from jquant.formats.layout import BLOCK, LAYOUTS
from jquant.formats.scheme import tile_sizes
from jquant.utils.forks import check_not_forked

# Spreads a grid over the codes being decoded, given the sides of its tile.
Spread = Callable[[jax.Array, int, int], jax.Array]


def dequantize(q: QuantArray, dtype: DTypeLike | None = None) -> jax.Array:
    """Decodes a packed weight.

    Args:
        q: The packed weight.
        dtype: Of the result: float32, bfloat16 or float16. By default, `q.dtype`.

    Returns:
        The float weight, of `q`'s shape.

    Examples:
        >>> w = jquant.dequantize(jquant.quantize(jnp.eye(64), "int8"))
        >>> bool(jnp.allclose(w, jnp.eye(64), atol=0.01))
        True
    """
    check_not_forked()
    check(q)
    return add_values(_dequantize(frozen(q if dtype is None else q.astype(dtype))), q)


def take(
    q: QuantArray, indices: ArrayLike, axis: int = 0, *, dtype: DTypeLike | None = None
) -> jax.Array:
    """`jnp.take(dequantize(q), indices, axis)`, decoding only the rows or experts asked for.

    Args:
        q: A table [rows, features], a stack of experts [experts, in, out], or any packed weight.
        indices: Integers of any shape. A negative one counts from the end, and one out of range
            gives NaN.
        axis: The axis that `indices` counts along.
        dtype: Of the result. By default, `q.dtype`.

    Returns:
        A float array of `q`'s shape, with `axis` replaced by the shape of `indices`.

    Examples:
        >>> table = jquant.quantize(jnp.eye(64), "int8", axis=-1)
        >>> jquant.take(table, jnp.array([3, 5])).shape
        (2, 64)
    """
    check_not_forked()
    check(q)
    if axis not in range(-q.ndim, q.ndim):
        raise ValueError(f"axis={axis} is out of range for a weight of shape {q.shape}.")
    own = frozen(q if dtype is None else q.astype(dtype))
    return add_values(_take(own, jnp.asarray(indices), axis % q.ndim), q, indices, axis)


def resolve_indices(indices: jax.Array, size: int) -> jax.Array:
    """int32 indices from 0 up to `size`, and -1 for those out of range."""
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise ValueError(f"Indices must be integers, not {indices.dtype}.")
    # Taking from a range gives jnp.take's own handling of every index and index type.
    return jnp.take(jnp.arange(size, dtype=jnp.int32), indices, fill_value=-1)


@jax.jit
def _dequantize(q: QuantArray) -> jax.Array:
    if is_sharded(q):
        return over_mesh.dequantize(_dequantize, q)
    if q.ndim > 2:
        return jax.vmap(_dequantize)(q)
    inputs, outputs = matrix_size(q)
    codes = LAYOUTS[q.spec.layout].unpack(q.codes, q.scheme.bits)[:inputs, :outputs]

    def spread(grid: jax.Array, rows: int, columns: int) -> jax.Array:
        return _repeat(_repeat(grid, rows, inputs, axis=0), columns, outputs, axis=1)

    return _finished(q, _restored(q, _values(q, codes, spread)))


@functools.partial(jax.jit, static_argnames="axis")
def _take(q: QuantArray, indices: jax.Array, axis: int) -> jax.Array:
    if is_sharded(q, indices):
        return over_mesh.take(_take, resolve_indices, q, indices, axis)
    found = resolve_indices(indices.ravel(), q.shape[axis])
    taken = _take_in_range(q, jnp.maximum(found, 0), axis)
    valid = jnp.expand_dims(found >= 0, [other for other in range(q.ndim) if other != axis])
    shape = *q.shape[:axis], *indices.shape, *q.shape[axis + 1 :]
    return jnp.where(valid, taken, jnp.nan).reshape(shape)


def _take_in_range(q: QuantArray, indices: jax.Array, axis: int) -> jax.Array:
    if axis < q.ndim - 2:
        return _dequantize(jax.tree.map(lambda part: part.take(indices, axis, mode="clip"), q))
    if q.ndim > 2:
        return jax.vmap(lambda member: _take_in_range(member, indices, axis - 1))(q)
    along_inputs = (axis == 0) != q.spec.transposed
    return _finished(q, (_take_inputs if along_inputs else _take_outputs)(q, indices))


def _take_outputs(q: QuantArray, indices: jax.Array) -> jax.Array:
    inputs, _ = matrix_size(q)
    codes = LAYOUTS[q.spec.layout].unpack_outputs(q.codes, q.scheme.bits, indices)[:inputs]

    def spread(grid: jax.Array, rows: int, columns: int) -> jax.Array:
        return _repeat(grid[:, indices // columns], rows, inputs, axis=0)

    return _restored(q, _values(q, codes, spread))


def _take_inputs(q: QuantArray, indices: jax.Array) -> jax.Array:
    if side := _hadamard(q):
        # An input depends on its whole Hadamard block, so this is [indices * side, out].
        blocks = _stored_inputs(q, (indices[:, None] // side * side + jnp.arange(side)).ravel())
        blocks = rotated(blocks, side, axis=0)
        values = blocks[jnp.arange(indices.size) * side + indices % side]
    else:
        values = _stored_inputs(q, indices)
    return values if q.input_scale is None else values * q.input_scale[indices]


def _stored_inputs(q: QuantArray, indices: jax.Array) -> jax.Array:
    _, outputs = matrix_size(q)
    at = indices if q.order is None else jnp.argsort(q.order)[indices]
    # Inputs share words, so the block of each is unpacked whole: [indices, 32, padded out].
    blocks = LAYOUTS[q.spec.layout].unpack(q.codes[at // BLOCK, None], q.scheme.bits)
    codes = blocks[jnp.arange(at.size), at % BLOCK, :outputs]

    def spread(grid: jax.Array, rows: int, columns: int) -> jax.Array:
        return _repeat(grid[at // rows], columns, outputs, axis=1)

    return _values(q, codes, spread)


def _values(q: QuantArray, codes: jax.Array, spread: Spread) -> jax.Array:
    """The formula of `jquant.formats.spec`, which defines what a packed weight means."""

    def grid(name: str) -> jax.Array:
        sides = tile_sizes(q.spec.tile(name), *matrix_size(q))
        return spread(getattr(q, name), *sides).astype(jnp.float32)

    def two_level(name: str) -> jax.Array:
        outer = f"outer_{name}"
        return grid(name) if getattr(q, outer) is None else grid(name) * grid(outer)

    values = decode(codes, q.scheme)
    values = two_level("scale") * (values if q.zero is None else values - grid("zero"))
    return values if q.offset is None else values + two_level("offset")


def _repeat(grid: jax.Array, times: int, length: int, axis: int) -> jax.Array:
    return jax.lax.slice_in_dim(jnp.repeat(grid, times, axis), 0, length, axis=axis)


def _hadamard(q: QuantArray) -> int:
    return q.spec.activations.hadamard if q.spec.activations else 0


def _restored(q: QuantArray, values: jax.Array) -> jax.Array:
    """From the stored inputs to the layer's own."""
    values = values if q.order is None else values[jnp.argsort(q.order)]
    values = rotated(values, _hadamard(q), axis=0)
    return values if q.input_scale is None else values * q.input_scale


def _finished(q: QuantArray, values: jax.Array) -> jax.Array:
    # A weight near the end of its type's range may have been rounded past it.
    largest = float(jnp.finfo(q.dtype).max)
    values = jnp.clip(values, -largest, largest).astype(q.dtype)
    return values.T if q.spec.transposed else values
