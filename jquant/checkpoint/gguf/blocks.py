"""GGUF's block types: where each bit of a block lies, which serves to read and to write it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from jquant.checkpoint.rows import by_rows
from jquant.checkpoint.safetensors_files import Entry
from jquant.formats import bitstream
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme, Tile


class Bits(NamedTuple):
    """`width` bits of each element of a field: the byte they are in, and how far up it."""

    width: int
    byte: np.ndarray
    shift: np.ndarray


class Field(NamedTuple):
    """One part of a weight. Its bytes are the pieces, lowest first, plus `bias` modulo 256."""

    pieces: tuple[Bits, ...]
    dtype: DTypeLike = np.uint8
    bias: int | tuple[int, int] = 0

    def read(self, blocks: np.ndarray) -> np.ndarray:
        """Blocks [..., bytes] to values [..., values a block]."""
        values, low = np.array(self.bias, np.uint8), 0
        for width, byte, shift in self.pieces:
            values = values + ((blocks.take(byte, axis=-1) >> shift & 2**width - 1) << low)
            low += width
        return values.view(self.dtype)

    def write(self, values: np.ndarray, blocks: np.ndarray) -> None:
        """The inverse of `read`, into blocks that start as zeros."""
        rest = np.ascontiguousarray(values).view(np.uint8) - np.array(self.bias, np.uint8)
        for width, byte, shift in self.pieces:
            for place in np.unique(shift):
                (these,) = np.nonzero(shift == place)
                blocks[..., byte[these]] |= (rest.take(these, axis=-1) & 2**width - 1) << place
            rest >>= width

    def holds(self, values: np.ndarray) -> bool:
        """Whether the values have the field's type, and fit in its bits."""
        if values.dtype != self.dtype:
            return False
        width = sum(piece.width for piece in self.pieces)
        return (
            width == 8 or (values.view(np.uint8) - np.array(self.bias, np.uint8)).max() < 2**width
        )


class BlockType(NamedTuple):
    """`weights` consecutive inputs of one output, in `size` bytes."""

    name: str
    scheme: Scheme
    weights: int
    size: int
    fields: Mapping[str, Field]

    @property
    def outer_tile(self) -> Tile:
        return (self.weights, 1) if "outer_scale" in self.fields else (None, None)

    def read(self, blocks: np.ndarray | Entry) -> PlainTensor:
        """Bytes [..., out, blocks, size] as a weight."""
        *lead, count, _ = blocks.shape
        inputs, shape = count * self.weights, (math.prod(lead), count, self.size)
        matrix = (
            blocks._replace(shape=shape) if isinstance(blocks, Entry) else blocks.reshape(shape)
        )

        def part(name: str) -> np.ndarray:
            def convert(rows: np.ndarray) -> np.ndarray:
                values = self.fields[name].read(rows).reshape(len(rows), -1)
                return bitstream.pack(values, self.scheme.bits) if name == "codes" else values

            return by_rows(convert, matrix, inputs).reshape(*lead, -1)

        parts = {name: part(name) for name in self.fields}
        return PlainTensor(self.scheme, (*lead, inputs), parts, outer_tile=self.outer_tile)

    def write(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Unpacked codes [out, in] and grids, in the fields' types, to bytes [out, bytes]."""
        outputs, inputs = values["codes"].shape
        blocks = np.zeros((outputs, inputs // self.weights, self.size), np.uint8)
        for name, field in self.fields.items():
            field.write(values[name].reshape(*blocks.shape[:2], -1), blocks)
        return blocks.reshape(outputs, -1)


def _bits(count: int, start: int, width: int, run: int) -> Bits:
    """From byte `start`, `run` bytes give up their lowest fields, then their next, and so on."""
    index = np.arange(count)
    group, field = np.divmod(index // run, 8 // width)
    return Bits(width, start + run * group + index % run, (width * field).astype(np.uint8))


def _packed(
    count: int, *pieces: tuple[int, int, int], dtype: DTypeLike = np.uint8, bias: int = 0
) -> Field:
    return Field(tuple(_bits(count, *piece) for piece in pieces), dtype, bias)


def _half(start: int, negated: bool = False) -> Field:
    return Field((_bits(2, start, 8, 1),), np.float16, (0, 0x80 * negated))


def _nibbles(shift: int) -> Field:
    """Q2_K's first 16 bytes each hold a scale and a minimum."""
    return Field((Bits(4, np.arange(16), np.full(16, shift, np.uint8)),))


def _six_bits(start: int, shift: int) -> Field:
    """Four values have a byte each. Four more have its top bits, and a half of bytes 12 to 15."""
    own, shared = start + np.arange(4), 12 + np.arange(4)
    low = Bits(4, np.r_[own, shared], np.array([0, shift], np.uint8).repeat(4))
    return Field((low, Bits(2, np.r_[own, own], np.array([4, 6], np.uint8).repeat(4))))


def _type(name: str, scheme: str, size: int, codes: Field, **grids: Field) -> BlockType:
    weights = len(codes.pieces[0].byte)
    return BlockType(name, Scheme.parse(scheme), weights, size, {"codes": codes, **grids})


_K_GRIDS = dict(
    scale=_six_bits(4, 0), offset=_six_bits(8, 4), outer_scale=_half(0), outer_offset=_half(2, True)
)

# By the id of the type, narrowest codes first. A triple is the last three arguments of `_bits`.
BLOCK_TYPES = {
    10: _type(
        "Q2_K",
        "int2-g16-asym",
        84,
        _packed(256, (16, 2, 32)),
        scale=_nibbles(0),
        offset=_nibbles(4),
        outer_scale=_half(80),
        outer_offset=_half(82, True),
    ),
    11: _type(
        "Q3_K",
        "int3-g16",
        110,
        _packed(256, (32, 2, 32), (0, 1, 32)),
        scale=_packed(16, (96, 4, 8), (104, 2, 4), dtype=np.int8, bias=256 - 32),
        outer_scale=_half(108),
    ),
    12: _type("Q4_K", "int4-g32-asym", 144, _packed(256, (16, 4, 32)), **_K_GRIDS),
    23: _type(
        "IQ4_XS",
        "iq4-g32",
        136,
        _packed(256, (8, 4, 16)),
        scale=_packed(8, (4, 4, 1), (2, 2, 1), dtype=np.int8, bias=256 - 32),
        outer_scale=_half(0),
    ),
    2: _type("Q4_0", "int4-g32", 18, _packed(32, (2, 4, 16)), scale=_half(0)),
    3: _type("Q4_1", "int4-g32-asym", 20, _packed(32, (4, 4, 16)), scale=_half(0), offset=_half(2)),
    20: _type("IQ4_NL", "iq4-g32", 18, _packed(32, (2, 4, 16)), scale=_half(0)),
    39: _type(
        "MXFP4",
        "mxfp4-g32",
        17,
        _packed(32, (1, 4, 16)),
        scale=_packed(1, (0, 8, 1), dtype=ml_dtypes.float8_e8m0fnu),
    ),
    13: _type("Q5_K", "int5-g32-asym", 176, _packed(256, (48, 4, 32), (16, 1, 32)), **_K_GRIDS),
    6: _type("Q5_0", "int5-g32", 22, _packed(32, (6, 4, 16), (2, 1, 1)), scale=_half(0)),
    7: _type(
        "Q5_1",
        "int5-g32-asym",
        24,
        _packed(32, (8, 4, 16), (4, 1, 1)),
        scale=_half(0),
        offset=_half(2),
    ),
    14: _type(
        "Q6_K",
        "int6-g16",
        210,
        _packed(256, (0, 4, 64), (128, 2, 32)),
        scale=_packed(16, (192, 8, 1), dtype=np.int8),
        outer_scale=_half(208),
    ),
    8: _type("Q8_0", "int8-g32", 34, _packed(32, (2, 8, 1), bias=128), scale=_half(0)),
}
