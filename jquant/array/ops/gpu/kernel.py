"""Packed weights as the raw arrays and static facts that `pallas_kernels` takes."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import DTypeLike

from jquant.array.quant_array import QuantArray, matrix_size, parts
from jquant.formats.scheme import tile_sizes
from pallas_kernels.decode import Format
from pallas_kernels.grid import Operands
from pallas_kernels.matmul import matmul
from pallas_kernels.matvec import matvec
from pallas_kernels.tiles import Card, Problem, Strips, Tiles
from pallas_kernels.weights import Packing


def problem(x_shape: Sequence[int], weights: Sequence[QuantArray]) -> Problem:
    *stack, rows, inputs = x_shape
    outputs = sum(q.shape[-1] for q in weights)
    return Problem(weights[0].scheme.bits, math.prod(stack), rows, inputs, outputs)


def products(
    x: jax.Array,
    weights: Sequence[QuantArray],
    sizes: Strips | Tiles,
    card: Card,
    members: jax.Array | None = None,
    dtype: DTypeLike | None = None,
) -> list[jax.Array]:
    """x [*stack, rows, in] times each weight [*stack, in, out], in one launch.

    Args:
        weights: They differ only in their outputs, and have no `order`.
        members: int32 [*stack]. If given, the weights are [members, in, out], and each matrix of x
            multiplies the member that this names, or is skipped if that is -1, and then its
            results mean nothing.
        dtype: Of the results, if not x's.
    """

    def stacked(array: jax.Array) -> jax.Array:
        return array.reshape(-1, *array.shape[-2:])

    arrays = {name: [stacked(parts(q)[name]) for q in weights] for name in parts(weights[0])}
    operands = Operands(stacked(x), arrays, None if members is None else members.ravel())
    kernel = matvec if isinstance(sizes, Strips) else matmul
    ys = kernel(operands, _packing(weights), sizes, card, np.dtype(dtype or x.dtype))
    return [y.reshape(*x.shape[:-1], -1) for y in ys]


def product(x: jax.Array, q: QuantArray, sizes: Strips | Tiles, card: Card) -> jax.Array:
    return products(x, [q], sizes, card)[0]


def _packing(weights: Sequence[QuantArray]) -> Packing:
    q = max(weights, key=lambda q: q.shape[-1])  # No tile is cut short by its edge sooner.
    row = q.scheme.row
    format = Format(row.kind, tuple(np.nan_to_num(q.scheme.table).tolist()), row.mantissa_bits)
    tiles = (tile_sizes(tile, *matrix_size(q)) for tile in (q.scheme.tile, q.spec.outer_tile))
    return Packing(format, tuple(q.shape[-1] for q in weights), *tiles)
