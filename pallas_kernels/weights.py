"""How a thread reads its share of a weight from global memory, and turns it into floats.

    W[k, n] = scale * outer_scale * (values[code[k, n]] - zero) + offset * outer_offset

Four neighbouring threads serve the same outputs, and each takes one of four blocks of 32 inputs.
So a thread holds whole codes of any width, and loads just the scales that it uses. Every index is
clamped to the array, which is all that edge tiles need: the activations there are zero.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.decode import BLOCK, MINUS_ZERO, Format, decode, input_order, pair_of
from pallas_kernels.threads import Index, Ref, Threads, quotient

PANEL = 16
CHUNK = 4 * BLOCK


class Packing(NamedTuple):
    """All that is static about weights that multiply the same activations.

    Attributes:
        format: What their codes mean.
        outputs: Of each weight, without padding.
        tile: The inputs and outputs that share a `scale`, a `zero` and an `offset`. The first is
            a multiple of 16, or all the inputs.
        outer_tile: The same for `outer_scale` and `outer_offset`.
    """

    format: Format
    outputs: tuple[int, ...]
    tile: tuple[int, int]
    outer_tile: tuple[int, int]


class Fetched(NamedTuple):
    """The raw bits of a thread's block: its words, and each grid's one or two entries."""

    words: list[jax.Array]
    grids: dict[str, list[jax.Array]]


def chunk_order(format: Format) -> np.ndarray:
    """The input behind each of the 128 columns that one chunk gives the tensor cores."""
    return (input_order(format)[:, None] + np.arange(0, CHUNK, BLOCK)[:, None]).ravel()


class Source(NamedTuple):
    """Weights that multiply the same activations.

    Attributes:
        parts: Under each name, that array of every weight, or its reference.
    """

    packing: Packing
    parts: Mapping[str, Sequence[Ref]]

    @property
    def bits(self) -> int:
        return self.packing.format.bits

    @property
    def codes(self) -> Sequence[Ref]:
        return self.parts["codes"]

    @property
    def grids(self) -> dict[str, Sequence[Ref]]:
        return {name: grids for name, grids in self.parts.items() if name != "codes"}

    def tile(self, name: str) -> tuple[int, int]:
        return self.packing.outer_tile if "outer" in name else self.packing.tile

    def entries(self, name: str) -> int:
        """How many a grid has for a block: two, if a tile may end halfway through."""
        return 2 if self.tile(name)[0] % BLOCK and self.parts[name][0].shape[1] > 1 else 1

    def has_runs(self, name: str, width: int) -> bool:
        """Whether a thread's entries lie side by side, and are aligned for one load."""
        aligned = all(grid.shape[2] % width == 0 for grid in self.parts[name])
        return aligned and self.tile(name)[1] == 1


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads one of several weights.

    Attributes:
        which: The weight to read.
        member: The matrix in its stack.
        first_output: Of each thread's warp, which serves `8 * width` outputs.
    """

    threads: Threads
    source: Source
    which: jax.Array | int
    member: jax.Array
    first_output: jax.Array

    def fetch(self, chunk: jax.Array) -> Fetched:
        """Starts the loads for 128 inputs. Nothing waits for them until `pairs`."""
        source, thread = self.source, self.threads.position()[0]
        output = (thread >> 2 & 7) * self.threads.width
        word = (output & -PANEL) * source.bits + (output & PANEL - 1)
        reach = self.threads.width + PANEL * (source.bits - 1)
        index = self.warp_words(4 * chunk + (thread & 3), word, reach)
        words = [
            self.threads.gather_runs(source.codes, index, PANEL * n) for n in range(source.bits)
        ]
        return Fetched(words, {name: self.entries(name, chunk) for name in source.grids})

    def warp_words(self, block: jax.Array, word: jax.Array, count: int) -> Index:
        """Where `count` words start, `word` into what the warp serves of a block."""
        codes = self.source.codes
        last = pick(self.which, [each.shape[2] - count for each in codes])
        word = jnp.minimum(self.first_output * self.source.bits + word, last)
        return self.which, self.member, jnp.minimum(block, codes[0].shape[1] - 1), word

    def entries(self, name: str, chunk: jax.Array) -> list[jax.Array]:
        threads = self.threads
        gather = (
            threads.gather_runs if self.source.has_runs(name, threads.width) else threads.gather
        )
        return [gather(self.source.parts[name], index) for index in self.places(name, chunk)]

    def places(self, name: str, chunk: jax.Array) -> list[Index]:
        """Where a grid holds each thread's one or two entries."""
        source, width, (thread, slot) = self.source, self.threads.width, self.threads.position()
        grids, (rows, columns), halves = source.parts[name], source.tile(name), source.entries(name)
        step = width if source.has_runs(name, width) else 1
        output = self.first_output + (thread >> 2 & 7) * width + slot
        last = pick(self.which, [grid.shape[2] - step for grid in grids])
        column = jnp.minimum(quotient(output, columns), last)
        starts = ((4 * chunk + (thread & 3)) * halves + half for half in range(halves))
        found = (quotient(start, max(rows * halves // BLOCK, 1)) for start in starts)
        return [
            (self.which, self.member, jnp.minimum(r, grids[0].shape[1] - 1), column) for r in found
        ]

    def pairs(self, fetched: Fetched) -> Iterator[jax.Array]:
        """The block's 16 pairs of weights."""
        threads, format = self.threads, self.source.packing.format
        halves = max(map(len, fetched.grids.values()))
        factors = [self._factors(fetched, half) for half in range(halves)]
        one, largest = pair_of(1, threads.dtype), float(jnp.finfo(threads.dtype).max)
        values = decode(threads, fetched.words, format)
        for value, (first, _) in zip(values, input_order(format), strict=True):
            factor = factors[first * halves // BLOCK]
            if "zero" in factor:
                value = threads.fma(value, one, factor["zero"])
            value = threads.fma(value, factor["scale"], factor.get("offset", MINUS_ZERO))
            if threads.dtype == jnp.float16:  # A weight near 65504 may be rounded past it.
                value = threads.clamp(
                    value, *(pair_of(s * largest, threads.dtype) for s in (-1, 1))
                )
            yield value

    def _factors(self, fetched: Fetched, half: int) -> dict[str, jax.Array]:
        """What to add to the values, multiply them by, and add again, as pairs."""
        grids = {
            name: _to_float32(entries[half % len(entries)], self.source.parts[name][0].dtype)
            for name, entries in fetched.grids.items()
        }
        unit = self.source.packing.format.unit
        units = {"zero": -1 / unit, "scale": unit, "offset": 1.0}
        return {
            name: self.threads.to_pair(grids[name] * (grids.get(f"outer_{name}", 1.0) * factor))
            for name, factor in units.items()
            if name in grids
        }


def pick(which: jax.Array | int, options: Sequence[int]) -> jax.Array | int:
    """`options[which]`, with no look-up in memory."""
    value: jax.Array | int = options[0]
    for number, option in enumerate(options):
        if option != options[0]:
            value = jnp.where(which == number, option, value)
    return value


def _to_float32(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    """Casts by moving bits, as older cards have no instruction for the 8-bit floats."""
    as_float = functools.partial(lax.bitcast_convert_type, new_dtype=jnp.float32)
    if dtype in (jnp.float32, jnp.bfloat16):
        return as_float(bits << 32 - 8 * dtype.itemsize)
    if dtype == jnp.float16:
        return lax.bitcast_convert_type(bits.astype(jnp.uint16), dtype).astype(jnp.float32)
    if dtype == jnp.float8_e8m0fnu:
        return as_float(bits << 23 | (bits + 1 & 256) << 14)  # 255 is NaN.
    if dtype == jnp.float8_e4m3fn:
        magnitude = bits & 127
        half = (bits + (bits & 128)) << 7 | (magnitude + 1 & 128) << 7  # 127 is NaN.
        return _to_float32(half, np.dtype(np.float16)) * 256
    bias = 128 if dtype == jnp.int8 else 0
    return as_float(bits ^ (0x4B00_0000 | bias)) - (2.0**23 + bias)
