"""How a thread reads its share of a weight from global memory, and turns it into floats.

    W[k, n] = scale * outer_scale * (values[code[k, n]] - zero) + offset * outer_offset

Four neighbouring threads serve the same outputs, and each takes one of four blocks of 32 inputs.
So a thread holds whole codes of any width, and loads just the scales that it uses. Every index is
clamped to the array, which is all that edge tiles need: the activations there are zero.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.decode import BLOCK, MINUS_ZERO, Format, decode, input_order, pair_of
from pallas_kernels.threads import Ref, Threads

PANEL = 16
CHUNK = 4 * BLOCK


class Packing(NamedTuple):
    """All that is static about a weight.

    Attributes:
        format: What its codes mean.
        shape: Its inputs and outputs, without padding.
        tile: The inputs and outputs that share a `scale`, a `zero` and an `offset`. The first is
            a multiple of 16, or all the inputs.
        outer_tile: The same for `outer_scale` and `outer_offset`.
    """

    format: Format
    shape: tuple[int, int]
    tile: tuple[int, int]
    outer_tile: tuple[int, int]


class Fetched(NamedTuple):
    """The raw bits of a thread's block: its words, and each grid's one or two entries."""

    words: list[jax.Array]
    grids: dict[str, list[jax.Array]]


def chunk_order(format: Format) -> np.ndarray:
    """The input behind each of the 128 columns that one chunk gives the tensor cores."""
    return (input_order(format)[:, None] + np.arange(0, CHUNK, BLOCK)[:, None]).ravel()


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads the outputs from `first_output` on, in one `member` of a stack of weights."""

    threads: Threads
    packing: Packing
    parts: Mapping[str, Ref]
    member: jax.Array
    first_output: jax.Array

    def fetch(self, chunk: jax.Array) -> Fetched:
        """Starts the loads for 128 inputs. Nothing waits for them until `pairs`."""
        output, block = self.threads.position()
        member = jnp.zeros_like(block) + self.member
        block = jnp.minimum(block + 4 * chunk, self.parts["codes"].shape[1] - 1)
        index = member, block, output + self.first_output
        grids = {name: self._entries(name, *index) for name in self.parts if name != "codes"}
        return Fetched(self._words(*index), grids)

    def pairs(self, fetched: Fetched) -> Iterator[jax.Array]:
        """The block's 16 pairs of weights."""
        threads, format = self.threads, self.packing.format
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

    def _words(self, member: jax.Array, block: jax.Array, output: jax.Array) -> list[jax.Array]:
        codes, bits = self.parts["codes"], self.packing.format.bits
        output = jnp.minimum(output, codes.shape[2] // bits - self.threads.width)
        index = member, block, (output & -PANEL) * bits + (output & PANEL - 1)
        return [self.threads.gather_runs(codes, index, PANEL * word) for word in range(bits)]

    def _entries(
        self, name: str, member: jax.Array, block: jax.Array, output: jax.Array
    ) -> list[jax.Array]:
        grid = self.parts[name]
        rows, columns = self.packing.outer_tile if "outer" in name else self.packing.tile
        span = BLOCK if grid.shape[1] == 1 else math.gcd(rows, BLOCK)
        column = _tile_index(output, columns, grid.shape[2])
        starts = [block * BLOCK + start for start in range(0, BLOCK, span)]
        found = [_tile_index(start, rows, grid.shape[1]) for start in starts]
        return [self.threads.gather(grid, (member, row, column)) for row in found]

    def _factors(self, fetched: Fetched, half: int) -> dict[str, jax.Array]:
        """What to add to the values, multiply them by, and add again, as pairs."""
        grids = {
            name: _to_float32(entries[half % len(entries)], self.parts[name].dtype)
            for name, entries in fetched.grids.items()
        }
        unit = self.packing.format.unit
        units = {"zero": -1 / unit, "scale": unit, "offset": 1.0}
        return {
            name: self.threads.to_pair(grids[name] * (grids.get(f"outer_{name}", 1.0) * factor))
            for name, factor in units.items()
            if name in grids
        }


def _tile_index(position: jax.Array, side: int, tiles: int) -> jax.Array:
    if tiles == 1:
        return position * 0
    quotient = position.astype(jnp.uint32) // side
    return jnp.minimum(quotient.astype(jnp.int32), tiles - 1)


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
