"""Reads some rows of a tensor, for tensors that are too large to read whole."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from jquant.checkpoint import shards
from jquant.checkpoint.plain import PlainTensor, Tensor
from jquant.checkpoint.reader import Checkpoint, _native_readers
from jquant.layout import PANEL


def mapped(checkpoint: Checkpoint) -> Mapping[str, Tensor]:
    """Its tensors take memory only where they are read, and give it back when they are dropped.

    Those of a GGUF file or of another library's quantized checkpoint are read whole.
    """
    lazy = copy.copy(checkpoint)
    if entries := {name: _Mapped(*entry) for name, entry in checkpoint.entries.items()}:
        lazy._readers = _native_readers(entries)
    return lazy


class _Mapped(shards.Entry):
    def read(self, box: shards.Box = ()) -> np.ndarray:
        if box or len(self.shape) < 2 or 0 in self.shape:
            return super().read(box)
        return np.memmap(self.file, self.dtype, "r", self.offset, self.shape)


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


def join_rows(slabs: Iterator[PlainTensor], rows: int) -> PlainTensor:
    """Undoes `take_rows`, holding only one slab beside the result."""
    first, start = next(slabs), 0
    heights = _heights(first)
    joined = {
        name: np.empty((-(-rows // heights[name]), part.shape[1]), part.dtype)
        for name, part in first.parts.items()
        if name in heights
    }
    for slab in itertools.chain([first], slabs):
        for name, height in heights.items():
            joined[name][start // height :][: len(slab.parts[name])] = slab.parts[name]
        start += slab.shape[0]
    return dataclasses.replace(first, shape=(rows, first.shape[1]), parts={**first.parts, **joined})


def _heights(tensor: PlainTensor) -> dict[str, int]:
    """How many of the weight's rows one row of a part serves. Other parts serve them all."""
    tiles = {name: tensor.spec.tile(name) for name in tensor.parts.keys() - {"codes", "order"}}
    return {"codes": 1} | {name: height for name, (_, height) in tiles.items() if height}
