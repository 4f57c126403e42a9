"""Converts a matrix a few rows at a time, so that only the result is ever whole in memory."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from jquant.checkpoint.safetensors_files import Entry

# Weights converted at a time; few enough to stay in cache.
_CHUNK = 2**17

# Treats each row by itself.
Convert = Callable[[np.ndarray], np.ndarray]


def by_rows(convert: Convert, matrix: np.ndarray | Entry, weights_a_row: int) -> np.ndarray:
    """`convert(matrix)`, for a matrix in memory or in a file."""
    result = np.empty(0)
    for start, rows in _chunks(matrix, max(_CHUNK // weights_a_row, 1)):
        converted = convert(rows)
        if start == 0:
            result = np.empty((matrix.shape[0], *converted.shape[1:]), converted.dtype)
        result[start : start + len(rows)] = converted
    return result


def in_place(convert: Convert, matrix: np.ndarray, weights_a_row: int) -> np.ndarray:
    """As `by_rows`, where the result has the matrix's shape and type, and may take its place."""
    for _, rows in _chunks(matrix, max(_CHUNK // weights_a_row, 1)):
        rows[...] = convert(rows)
    return matrix


def read_transposed(matrix: Entry) -> np.ndarray:
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start, rows in _chunks(matrix, 16):
        result[:, start : start + len(rows)] = rows.T
    return result


def _chunks(matrix: np.ndarray | Entry, step: int) -> Iterator[tuple[int, np.ndarray]]:
    count, *row = matrix.shape
    for start in range(0, count, step):
        if isinstance(matrix, np.ndarray):
            yield start, matrix[start : start + step]
        else:
            offset = matrix.offset + start * math.prod(row) * matrix.dtype.itemsize
            yield (
                start,
                matrix._replace(offset=offset, shape=(min(step, count - start), *row)).read(),
            )
