"""From the words of one block of 32 codes to 16 pairs of floats: a decoder per kind of format.

A code is cut into planes 8, 4, 2 or 1 bits wide, and a plane w bits wide fills w words. The
fields at one place in the four bytes of a word make a quad. The first plane holds the codes in
the order of their inputs, and the other planes follow its quads.

Decoders yield pairs in whatever order is cheapest, and `input_order` says which that is. They
give values in units of `Format.unit`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.threads import Operand, Threads

BLOCK = 32
MINUS_ZERO = 0x8000_8000  # Adding this pair changes nothing, not even the sign of a zero.

Words = Sequence[jax.Array]


class Format(NamedTuple):
    """What codes mean.

    Attributes:
        kind: `"int"` for consecutive integers, `"float"`, or `"table"` for up to 16 of any values.
        values: The value of each code. Those that never occur may hold any smaller value.
        mantissa_bits: Of a float.
    """

    kind: str
    values: tuple[float, ...]
    mantissa_bits: int = 0

    @property
    def bits(self) -> int:
        return len(self.values).bit_length() - 1

    @property
    def unit(self) -> float:
        """A power of two that brings the largest value into [2, 4).

        A scale times this is near the largest weight, so it fits float16 if the weights do.
        """
        return 2.0 ** (math.frexp(max(map(abs, self.values)))[1] - 2)


def decode(threads: Threads, words: Words, format: Format) -> Iterator[jax.Array]:
    decoders = {"int": _integers, "float": _floats, "table": _table}
    return decoders[format.kind](threads, words, format)


def input_order(format: Format) -> np.ndarray:
    """[16, 2]: which of the block's inputs each half of each pair belongs to."""
    inputs = np.arange(BLOCK)
    if format.kind == "table":
        # [word, byte, nibble of the byte, field of the nibble]
        return (
            inputs.reshape(-1, 4, 2, 4 // _planes(format.bits)[0])
            .transpose(0, 3, 1, 2)
            .reshape(-1, 2)
        )
    width = _planes(format.bits)[0]
    # [word, half of the word, byte of the half, field of the byte]
    return inputs.reshape(width, 2, 2, 8 // width).transpose(0, 3, 2, 1).reshape(-1, 2)


def pair_of(value: float, dtype: np.dtype) -> int:
    return int(np.array(value, dtype).view(np.uint16)) * 0x1_0001


def _integers(threads: Threads, words: Words, format: Format) -> Iterator[jax.Array]:
    """Writes a code into the mantissa of a power of two, and subtracts that power.

    A code that has room stays where it lies in its byte, which saves a shift.
    """
    dtype, bits, width = threads.dtype, format.bits, _planes(format.bits)[0]
    info, lowest = jnp.finfo(dtype), format.values[0] / format.unit
    for pair in range(BLOCK // 2):
        at = pair // 2 % (8 // width) * width
        at = at if at + bits <= 8 else 0
        if at + bits <= info.nmant:
            power = 2.0 ** (info.nmant - at) / format.unit
            base, factor = pair_of(power, dtype), 1.0
        else:
            # A byte overflows bfloat16's mantissa, but the smallest floats are evenly spaced.
            power, base, factor = 0.0, 0, 2.0 ** (info.nmant - info.minexp - at) / format.unit
        value = _field(threads, words, pair, range(bits), at, base)
        yield threads.fma(value, pair_of(factor, dtype), pair_of(lowest - power, dtype))


def _floats(threads: Threads, words: Words, format: Format) -> Iterator[jax.Array]:
    """Moves the fields to their places in a wider float, and corrects the exponent's bias."""
    info, sign = jnp.finfo(threads.dtype), format.bits - 1
    bias = format.values[2**format.mantissa_bits] / format.unit * 2.0**-info.minexp
    factor, doubled = pair_of(bias, threads.dtype), pair_of(2 * bias, threads.dtype)
    for pair in range(BLOCK // 2):
        value = _field(threads, words, pair, range(sign), info.nmant - format.mantissa_bits, 0)
        value = _field(threads, words, pair, range(sign, sign + 1), 15, value)
        if max(format.values) <= float(info.max):
            yield threads.fma(value, factor, MINUS_ZERO)
            continue
        # The top exponent would mean infinity, so large values are halved, and then doubled.
        large = value >> 14 & 0x1_0001
        yield threads.fma(
            value - (large << info.nmant),
            large * ((doubled - factor) & 0xFFFF) + factor,
            MINUS_ZERO,
        )


def _table(threads: Threads, words: Words, format: Format) -> Iterator[jax.Array]:
    """Looks up the low bytes of four values at once, then their high bytes, and interleaves."""
    entries = (np.array(format.values) / format.unit).astype(threads.dtype).view(np.uint8)
    planes = [entries[byte::2].copy().view(np.uint32).tolist() for byte in (0, 1)]
    tables = [list(map(threads.held, plane)) for plane in planes]
    for low, high in (_of_16 if format.bits == 4 else _of_8)(threads, words, tables):
        yield threads.pick_bytes(low, high, 0x5140)
        yield threads.pick_bytes(low, high, 0x7362)


def _of_16(threads: Threads, words: Words, tables: Sequence[Words]) -> Iterator[Words]:
    """One instruction picks among eight bytes, so the top bit chooses between two such picks."""
    pick = threads.pick_bytes
    for word in words:
        within, which = word & 0x7777_7777, threads.masked_or(word >> 1, 0x4444_4444, 0x3210_3210)
        for entry, half in (within, which), (within >> 16, which >> 16):
            yield [pick(pick(a, b, entry), pick(c, d, entry), half) for a, b, c, d in tables]


def _of_8(threads: Threads, words: Words, tables: Sequence[Words]) -> Iterator[Words]:
    """For 2 and 3 bits: fields 0 and 2 of each byte become its two nibbles, and then 1 and 3."""
    for word, field in np.ndindex(2, 2):
        nibbles = _shifted(words[word], -2 * field) & 0x3333_3333
        for top in words[2:]:
            quad = 4 * word + field
            nibbles = threads.masked_or(_shifted(top, 2 - quad), 0x0404_0404, nibbles)
            nibbles = threads.masked_or(_shifted(top, 4 - quad), 0x4040_4040, nibbles)
        for entry in nibbles, nibbles >> 16:
            yield [threads.pick_bytes(table[0], table[-1], entry) for table in tables]


def _field(
    threads: Threads, words: Words, pair: int, bits: range, to: int, onto: Operand
) -> jax.Array:
    """`onto`, with these bits of the pair's two codes set from bit `to` of each half."""
    quad, byte = divmod(pair, 2)
    low = 0
    for width in _planes(len(words)):
        start, stop = max(bits.start, low), min(bits.stop, low + width)
        if start < stop:
            word, field = divmod(quad, 8 // width)
            source, target = 8 * byte + field * width + start - low, to + start - bits.start
            mask = (2 ** (stop - start) - 1 << target) * 0x1_0001
            onto = threads.masked_or(_shifted(words[low + word], target - source), mask, onto)
        low += width
    assert not isinstance(onto, int)
    return onto


def _shifted(word: jax.Array, left: int) -> jax.Array:
    return word << left if left >= 0 else word >> -left


def _planes(bits: int) -> list[int]:
    return [width for width in (8, 4, 2, 1) if bits & width]
