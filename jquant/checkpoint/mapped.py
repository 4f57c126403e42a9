"""Reads some rows of a tensor, for tensors that are too large to read whole."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jquant.checkpoint import safetensors_files
from jquant.checkpoint.reader import Checkpoint, native_readers
from jquant.formats.layout import PANEL
from jquant.formats.plain import PlainTensor, Tensor


def mapped(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Its tensors take memory only where they are read, and give it back when they are dropped.

    Those of a GGUF file or of another library's quantized checkpoint are read whole.
    """
    if not (isinstance(tensors, Checkpoint) and tensors.entries):
        return tensors
    lazy = copy.copy(tensors)
    lazy._readers = native_readers({name: _Mapped(*at) for name, at in tensors.entries.items()})
    return lazy


class _Mapped(safetensors_files.Entry):
    def read(self, box: safetensors_files.Box = ()) -> np.ndarray:
        if box or len(self.shape) < 2 or 0 in self.shape:
            return super().read(box)
        return np.memmap(self.file, self.dtype, "r", self.offset, self.shape)


def are_equal(tensors: Mapping[str, Any], a: str, b: str) -> bool:
    """Compares two float tensors. Of mapped ones, it holds only some rows at a time."""
    first, second = tensors[a], tensors[b]
    if not isinstance(first, np.memmap) or first.shape != second.shape:
        return np.array_equal(first, second)
    chunks = (slice(start, start + 1024) for start in range(0, len(first), 1024))
    return all(np.array_equal(tensors[a][rows], tensors[b][rows]) for rows in chunks)


def row_unit(tensor: Tensor) -> int:
    """A matrix can be cut at multiples of this many rows, without cutting a tile or a panel."""
    heights = _heights(tensor).values() if isinstance(tensor, PlainTensor) else ()
    return math.lcm(PANEL, *heights)


def take_rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Rows of a matrix [out, in]. `start` is a multiple of `row_unit`."""
    if not isinstance(tensor, PlainTensor):
        return tensor[start:stop]
    cut = {
        name: tensor.parts[name][start // height : -(-stop // height)]
        for name, height in _heights(tensor).items()
    }
    shape = stop - start, tensor.shape[1]
    return dataclasses.replace(tensor, shape=shape, parts={**tensor.parts, **cut})


def join_rows(chunks: Iterator[PlainTensor], rows: int) -> PlainTensor:
    """Undoes `take_rows`, holding only one chunk beside the result."""
    first, start = next(chunks), 0
    heights = _heights(first)
    joined = {
        name: np.empty((-(-rows // heights[name]), part.shape[1]), part.dtype)
        for name, part in first.parts.items()
        if name in heights
    }
    for chunk in itertools.chain([first], chunks):
        for name, height in heights.items():
            joined[name][start // height :][: len(chunk.parts[name])] = chunk.parts[name]
        start += chunk.shape[0]
    return dataclasses.replace(first, shape=(rows, first.shape[1]), parts={**first.parts, **joined})


def _heights(tensor: PlainTensor) -> dict[str, int]:
    """How many of the weight's rows one row of a part serves. Other parts serve them all."""
    tiles = {name: tensor.spec.tile(name) for name in tensor.parts.keys() - {"codes", "order"}}
    return {"codes": 1} | {name: height for name, (_, height) in tiles.items() if height}
