"""The product for few rows, whose time goes into reading the weights.

A block takes a narrow strip of outputs, and its warps take turns along the inputs. Each warp
loads its own codes and activations, and waits for no other until the end, when
their sums are added in a fixed order. So a product is one launch, with nothing before or after.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.decode import BLOCK, input_order
from pallas_kernels.grid import (
    Columns,
    Operands,
    block_index,
    fitted,
    launch,
    threads_for,
    warpgroup_index,
)
from pallas_kernels.stream import Buffers, Rows, Stream, own_buffers
from pallas_kernels.threads import THREADS, Ref, Threads
from pallas_kernels.tiles import Card, Strips
from pallas_kernels.weights import CHUNK, Packing, Reader, Source

# For each 8 rows, a thread's sums for an even row and for the odd one after it.
Sums = list[list[jax.Array]]


@jax.jit(static_argnames=("packing", "strips", "card", "dtype"))
def matvec(
    operands: Operands, packing: Packing, strips: Strips, card: Card, dtype: np.dtype
) -> list[jax.Array]:
    """The product with each weight, [stack, rows, out] of `dtype`, with float32 sums."""
    stack, rows, inputs = operands.x.shape
    operands = operands._replace(x=jnp.pad(operands.x, ((0, 0), (0, 0), (0, -inputs % BLOCK))))
    scratch = functools.partial(_scratch, operands, packing)
    strips = fitted(strips, scratch, card)
    columns = Columns(packing.outputs, strips.outputs)
    if rows > strips.rows:
        raise ValueError(f"{strips} cannot multiply {rows} rows. Use Tiles.")
    grid = stack, columns.tiles
    threads = threads_for(card, strips.outputs // 8, operands.x.dtype)
    kernel = _Kernel(threads, packing, strips, columns, grid)
    out = jax.ShapeDtypeStruct((stack, rows, columns.tiles * strips.outputs), dtype)
    run = launch(kernel.quantized_matvec, grid, strips.warps // 4, out, scratch(strips), card)
    return columns.split(run(operands))


def _scratch(operands: Operands, packing: Packing, strips: Strips) -> list[Any]:
    source, x = Source(packing, operands.parts), operands.x
    width, warpgroups = strips.outputs // 8, strips.warps // 4
    buffers = Buffers.types(source, width, warpgroups, strips.stages, x) if strips.stages else None
    shape = warpgroups, 2 * pl.cdiv(x.shape[1], 8), THREADS, width
    return [buffers, plgpu.SMEM(shape, jnp.float32), plgpu.Barrier(num_arrivals=warpgroups)]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """Its grid is (matrices of x, strips of outputs)."""

    threads: Threads
    packing: Packing
    strips: Strips
    columns: Columns
    grid: tuple[int, int]

    def quantized_matvec(self, operands: Operands, *refs: Any) -> None:
        block = block_index(self.grid)
        operands.with_member(block[0], lambda member: self._block(block, member, operands, *refs))

    def _block(
        self, block: list[jax.Array], member: jax.Array, operands: Operands, out: Ref, *refs: Any
    ) -> None:
        threads, strips, group = self.threads, self.strips, warpgroup_index()
        (matrix, column), (buffers, partial, written) = block, refs
        thread, slot = threads.position()
        output = (thread >> 2 & 7) * threads.width + slot
        which, first = self.columns.locate(column)
        source = Source(self.packing, operands.parts)
        reader = Reader(threads, source, which, member, first)
        sums = self._multiply(reader, operands.x.at[matrix], buffers)
        for number, values in enumerate(part for pair in sums for part in pair):
            partial[group, number] = values
        plgpu.barrier_arrive(written)

        @pl.when(group == 0)
        def _() -> None:
            # Warp w adds up what every warp wrote as its sum number w.
            plgpu.barrier_wait(written)
            number = thread >> 5
            row = (number >> 1) * 8 + (thread & 3) * 2 + (number & 1)
            total = self._total(partial, jnp.minimum(number, partial.shape[1] - 1))
            strip = out.at[matrix, :, pl.ds(column * strips.outputs, strips.outputs)]
            threads.store_runs(strip, (row, output), total.astype(out.dtype), row < out.shape[1])

    def _multiply(self, reader: Reader, x: Ref, buffers: Buffers | None) -> Sums:
        """Each warp's sums over its own chunks."""
        threads, warps, (rows, inputs) = self.threads, self.strips.warps, x.shape
        thread, steps = threads.position()[0], pl.cdiv(inputs, CHUNK * warps)

        def chunk(step: jax.Array | int) -> jax.Array:
            return step * warps + 4 * warpgroup_index() + (thread >> 5)

        stream = buffers and Stream(reader, own_buffers(buffers), chunk, steps, x)
        if stream:
            stream.begin()

        def advance(step: jax.Array, sums: Sums) -> Sums:
            start = chunk(step) * CHUNK + (thread & 3) * BLOCK
            if stream:
                fetched, pairs = stream.take(step)
            else:
                pairs, fetched = _load_rows(threads, x, start), reader.fetch(chunk(step))
            if inputs % (CHUNK * warps):  # Past the end, the last block is read again.
                pairs = jax.tree.map(lambda p: jnp.where(start < inputs, p, jnp.uint32(0)), pairs)
            return self._add_products(sums, reader.pairs(fetched), pairs)

        zeros = [[threads.spread(0, jnp.float32)] * 2] * pl.cdiv(rows, 8)
        return lax.fori_loop(0, steps, advance, zeros)

    def _add_products(self, sums: Sums, weights: Iterator[jax.Array], rows: Rows) -> Sums:
        """The weights come in the decoder's order, and the rows are paired anew to match."""
        threads = self.threads
        for halves in input_order(self.packing.format).reshape(-1, 2, 2):
            a = next(weights), next(weights)
            sums = [
                threads.warp_mma(own, a, [_pair(threads, pairs, *each) for each in halves])
                for own, pairs in zip(sums, rows, strict=True)
            ]
        return sums

    def _total(self, partial: Ref, number: jax.Array) -> jax.Array:
        lane = self.threads.position()[0] & 31
        bits = (
            self.threads.gather_runs([partial], (0, group, number, lane + first, 0))
            for group in range(partial.shape[0])
            for first in range(0, THREADS, 32)
        )
        sums = (lax.bitcast_convert_type(each, jnp.float32) for each in bits)
        return functools.reduce(operator.add, sums)


def _load_rows(threads: Threads, x: Ref, start: jax.Array) -> Rows:
    (rows, inputs), row = x.shape, threads.position()[0] >> 2 & 7
    start = jnp.minimum(start, inputs - BLOCK)
    places = ((jnp.minimum(first + row, rows - 1), start) for first in range(0, rows, 8))
    return [threads.gather_pairs(x, place, BLOCK // 2) for place in places]


def _pair(threads: Threads, pairs: list[jax.Array], low: int, high: int) -> jax.Array:
    """The floats number `low` and `high`, from pairs in their natural order."""
    if low % 2 == 0 and high == low + 1:
        return pairs[low // 2]
    selector = 0x5410 + 0x22 * int(low % 2) + 0x2200 * int(high % 2)
    return threads.pick_bytes(pairs[low // 2], pairs[high // 2], selector)
