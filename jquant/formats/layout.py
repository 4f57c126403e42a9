"""The order of codes in memory, which is private. Works on NumPy and JAX arrays alike.

In the "panels" layout, the codes of 32 inputs (a block) and 16 outputs (a panel) fill `bits`
runs of 16 uint32 words, one word per output: the array is [blocks, panels * bits * 16]. So a
vector load holds four bytes for each of 16 outputs, and a kernel needs no shuffle and no
horizontal sum. The axes keep the order [in, out], so one `PartitionSpec` shards every part.

A width that is not a power of two is cut into planes that are: 6 bits are 4 and 2. A shift and
a mask of any plane's word give a quad: four codes, one a byte. The first plane is the file's
bit stream, and the others follow its quads.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

BLOCK = 32
PANEL = 16

Array = Any


def planes(bits: int) -> list[int]:
    """The widths of a code's planes, from its low bits up."""
    return [width for width in (8, 4, 2, 1) if bits & width]


def _shifts(width: int) -> np.ndarray:
    return np.arange(0, 32, width, dtype=np.uint32)[:, None]


def _regroup(codes: Array, old: int, new: int) -> Array:
    """Reorders [..., 32, lanes] so that quads of a plane `old` bits wide suit one `new` wide."""
    if old == new:
        return codes
    *lead, _, lanes = shape = codes.shape
    quads = codes.reshape(*lead, old, 4, 8 // old, lanes).swapaxes(-3, -2)
    return quads.reshape(*lead, new, 8 // new, 4, lanes).swapaxes(-3, -2).reshape(shape)


def pack_blocks(codes: Array, bits: int) -> Array:
    """uint32 codes [..., 32, lanes] to words [..., bits, lanes]."""
    *lead, _, lanes = codes.shape
    words, low = [], 0
    for width in planes(bits):
        fields = _regroup(codes >> low & 2**width - 1, planes(bits)[0], width)
        fields = fields.reshape(*lead, width, 32 // width, lanes) << _shifts(width)
        # The fields of a word do not overlap, so this sum over [..., width, 32 / width, lanes] ORs
        # them.
        words.append(fields.sum(-2, dtype=np.uint32))
        low += width
    return codes.__array_namespace__().concat(words, axis=-2)


def unpack_blocks(words: Array, bits: int, shifts: Callable[[int], Array] = _shifts) -> Array:
    """Words [..., bits, lanes] to uint32 codes [..., 32, lanes]. torch brings its own `shifts`."""
    *lead, _, lanes = words.shape
    codes, low = 0, 0
    for width in planes(bits):
        fields = words[..., low : low + width, None, :] >> shifts(width) & 2**width - 1
        codes |= _regroup(fields.reshape(*lead, BLOCK, lanes), width, planes(bits)[0]) << low
        low += width
    return codes


def split_panels(words: Array, bits: int) -> Array:
    """Packed codes as [..., blocks, panels, bits, 16]."""
    return words.reshape(*words.shape[:-1], words.shape[-1] // (bits * PANEL), bits, PANEL)


def _pack_panels(codes: Array, bits: int) -> Array:
    *stack, inputs, outputs = codes.shape
    tiles = codes.reshape(*stack, inputs // BLOCK, BLOCK, outputs // PANEL, PANEL)
    # [..., blocks, panels, 32, 16] to [..., blocks, panels, bits, 16].
    words = pack_blocks(tiles.swapaxes(-3, -2), bits)
    return words.reshape(*stack, inputs // BLOCK, outputs * bits)


def _read_planes(read: Callable[[np.ndarray], Array], bits: int, axis: int) -> Array:
    """A block's codes along `axis`, given `read`, which puts the words that it is asked for there.

    Each code is worked out from its own words alone. XLA fuses that into one pass on a GPU, but
    not a shift of every word followed by a shuffle.
    """
    codes, low = 0, 0
    for width in planes(bits):
        # Regrouping the numbers 0 to 31 tells which field of this plane holds each code.
        place = _regroup(np.arange(BLOCK, dtype=np.uint32)[:, None], width, planes(bits)[0])
        word, shift = np.divmod(place.ravel() * width, 32)
        fields = read(low + word) >> shift.reshape(BLOCK, *[1] * (-1 - axis)) & 2**width - 1
        codes |= fields << low
        low += width
    return codes


def _unpack_panels(words: Array, bits: int) -> Array:
    def read(word: np.ndarray) -> Array:
        return split_panels(words, bits).take(word, -2, mode="clip").swapaxes(-3, -2)

    codes = _read_planes(read, bits, axis=-3)
    return codes.reshape(*words.shape[:-2], *padded_size(words.shape, bits))


def _unpack_panel_outputs(words: Array, bits: int, outputs: Array) -> Array:
    panels, (panel, lane) = split_panels(words, bits), divmod(outputs[:, None], PANEL)
    codes = _read_planes(lambda word: panels[:, panel, word, lane].swapaxes(0, 1), bits, axis=-1)
    return codes.reshape(outputs.shape[0], len(words) * BLOCK).T


def padded_size(shape: tuple[int, ...], bits: int) -> tuple[int, int]:
    """The inputs and outputs, with padding, that packed codes of this shape hold."""
    return shape[-2] * BLOCK, shape[-1] // bits


class Layout(NamedTuple):
    """An order of uint32 words in an array [..., in / 32, out * bits].

    Attributes:
        pack: (uint32 codes [..., in, out] with their padding, bits) to words.
        unpack: (words, bits) to codes.
        unpack_outputs: (one matrix's words, bits, indices) to those outputs' codes, [in, indices].
    """

    pack: Callable[[Array, int], Array]
    unpack: Callable[[Array, int], Array]
    unpack_outputs: Callable[[Array, int, Array], Array]


# Orbax checkpoints name their layout, so an entry is never changed or removed.
LAYOUTS = {"panels": Layout(_pack_panels, _unpack_panels, _unpack_panel_outputs)}
