"""Brings a warp its chunks of a weight, and of x, several steps before it multiplies them.

Each warp has a ring of buffers in shared memory, which it fills by `cp.async` and shares with no
other. Neighbouring threads copy neighbouring bytes, and later pick out their own words.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.decode import BLOCK
from pallas_kernels.threads import WARPGROUP, Index, Ref, Threads, quotient
from pallas_kernels.weights import CHUNK, PANEL, Fetched, Reader, Source

_WORDS = 4  # What one thread copies at once: 16 bytes, or 8 floats of x.
_RUNS = BLOCK // (2 * _WORDS)  # Such copies in a block of x.

# For each 8 rows of x, a thread's 16 pairs of one of them, in natural order.
Rows = list[list[jax.Array]]


class Buffers(NamedTuple):
    """Each starts with the axes [warpgroups, warps, stages]. Rows are padded across the banks."""

    codes: Any
    grids: Mapping[str, Any]
    x: Any = None

    @classmethod
    def types(
        cls, source: Source, width: int, warpgroups: int, stages: int, x: Any = None
    ) -> "Buffers":
        def ring(dtype: Any, *shape: int) -> Any:
            return plgpu.SMEM((warpgroups, 4, stages, *shape), dtype)

        grids = {
            name: ring(grid[0].dtype, source.entries(name), 32, width)
            for name, grid in source.grids.items()
            if source.has_runs(name, width) and width * grid[0].dtype.itemsize in (4, 8, 16)
        }
        codes = ring(jnp.uint32, CHUNK // BLOCK, 8 * width * source.bits + 2 * _WORDS)
        rows = None if x is None else ring(x.dtype, _RUNS, 4 * x.shape[1] + 2, 2 * _WORDS)
        return cls(codes, grids, rows)


def own_buffers(buffers: Buffers) -> Buffers:
    """This warpgroup's share."""
    own = lambda ref: None if ref is None else ref.at[lax.axis_index(WARPGROUP)]  # noqa: E731
    return Buffers(
        own(buffers.codes), {n: own(g) for n, g in buffers.grids.items()}, own(buffers.x)
    )


@dataclasses.dataclass(frozen=True)
class Stream:
    """A warp's chunks, one a step.

    Attributes:
        buffers: Those of this warpgroup.
        chunk: From a step to its chunk of the inputs.
        x: [rows, in], if the buffers have room for it.
    """

    reader: Reader
    buffers: Buffers
    chunk: Callable[[jax.Array | int], jax.Array]
    steps: int
    x: Ref = None

    def begin(self) -> None:
        for step in range(self._stages):
            if step < self.steps:
                self._request(step)
            self._threads.commit_copies()

    def take(self, step: jax.Array) -> tuple[Fetched, Rows]:
        """The step's weights and rows, whose buffers then go to a later step."""
        self._threads.wait_for_copies(self._stages - 1)
        taken = self._weights(step), self._rows(step)
        if self._stages < self.steps:
            self._threads.synchronize_warp()
            pl.when(step + self._stages < self.steps)(lambda: self._request(step + self._stages))
        self._threads.commit_copies()
        return taken

    @property
    def _threads(self) -> Threads:
        return self.reader.threads

    @property
    def _stages(self) -> int:
        return self.buffers.codes.shape[1]

    def _slot(self, step: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        warp = self._threads.position()[0] >> 5
        return warp, lax.rem(jnp.int32(step), jnp.int32(self._stages))

    def _shared_out(self, count: int, per_row: int) -> Iterator[tuple[jax.Array, jax.Array]]:
        """The row and the column of each thread's turns at `count` copies."""
        lane = self._threads.position()[0] & 31
        for first in range(0, count, 32):
            number = lane + first if first + 32 <= count else jnp.minimum(lane + first, count - 1)
            row = quotient(number, per_row)
            yield row, number - row * per_row

    def _request(self, step: jax.Array | int) -> None:
        threads, reader, buffers = self._threads, self.reader, self.buffers
        chunk, slot = self.chunk(step), self._slot(step)
        per_block = 8 * threads.width * reader.source.bits // _WORDS
        for block, run in self._shared_out(CHUNK // BLOCK * per_block, per_block):
            source = reader.warp_words(4 * chunk + block, _WORDS * run, _WORDS)
            target: Index = *slot, block, _WORDS * run
            threads.copy(buffers.codes, target, reader.source.codes, source, _WORDS)
        lane = threads.position()[0] & 31
        for name, buffer in buffers.grids.items():
            for half, place in enumerate(reader.places(name, chunk)):
                target = *slot, half, lane, 0
                threads.copy(buffer, target, reader.source.grids[name], place, threads.width)
        if self.x is not None:
            (rows, inputs), floats = self.x.shape, 2 * _WORDS
            for row, run in self._shared_out(rows * CHUNK // floats, CHUNK // floats):
                source = 0, row, jnp.minimum(chunk * CHUNK + run * floats, inputs - floats)
                target = *slot, run & _RUNS - 1, 4 * row + quotient(run, _RUNS), 0
                threads.copy(buffers.x, target, [self.x], source, floats)

    def _weights(self, step: jax.Array) -> Fetched:
        threads, reader, source = self._threads, self.reader, self.reader.source
        thread, place = threads.position()[0], (0, *self._slot(step))
        output = (thread >> 2 & 7) * threads.width
        first = *place, thread & 3, (output & -PANEL) * source.bits + (output & PANEL - 1)
        words = [
            threads.gather_runs([self.buffers.codes], first, PANEL * word)
            for word in range(source.bits)
        ]

        def entries(name: str) -> list[jax.Array]:
            if name not in self.buffers.grids:
                return reader.entries(name, self.chunk(step))
            halves = ((*place, half, thread & 31, 0) for half in range(source.entries(name)))
            return [threads.gather_runs([self.buffers.grids[name]], index) for index in halves]

        return Fetched(words, {name: entries(name) for name in source.grids})

    def _rows(self, step: jax.Array) -> Rows:
        def pairs(first_row: int) -> Iterator[jax.Array]:
            thread = self._threads.position()[0]
            row = jnp.minimum(first_row + (thread >> 2 & 7), self.x.shape[0] - 1)
            for run in range(_RUNS):
                index = *self._slot(step), run, 4 * row + (thread & 3), 0
                yield from self._threads.gather_pairs(self.buffers.x, index, _WORDS)

        return [] if self.x is None else [[*pairs(row)] for row in range(0, self.x.shape[0], 8)]
