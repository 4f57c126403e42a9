"""A packed weight as the raw arrays and static facts that `pallas_kernels` takes."""

import math

import jax
import numpy as np

from jquant.array import QuantArray, matrix_size, parts
from jquant.scheme import tile_sizes
from pallas_kernels.decode import Format
from pallas_kernels.matmul import matmul
from pallas_kernels.tiles import Card, Problem, Tiles
from pallas_kernels.weights import Packing


def problem(rows: int, q: QuantArray) -> Problem:
    return Problem(q.scheme.bits, math.prod(q.shape[:-2]), rows, *matrix_size(q))


def product(x: jax.Array, q: QuantArray, tiles: Tiles, card: Card) -> jax.Array:
    """x [*stack, rows, in] times a weight [*stack, in, out] that has no `order`, fused."""

    def stacked(array: jax.Array) -> jax.Array:
        return array.reshape(-1, *array.shape[-2:])

    y = matmul(stacked(x), jax.tree.map(stacked, parts(q)), _packing(q), tiles, card)
    return y.reshape(*x.shape[:-1], -1)


def _packing(q: QuantArray) -> Packing:
    row, size = q.scheme.row, matrix_size(q)
    format = Format(row.kind, tuple(np.nan_to_num(q.scheme.table).tolist()), row.mantissa_bits)
    tiles = (tile_sizes(tile, *size) for tile in (q.scheme.tile, q.spec.outer_tile))
    return Packing(format, size, *tiles)
