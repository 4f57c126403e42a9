"""The product for many rows, whose time goes into the tensor cores.

It computes `W.T @ x.T`, so that weights reach them in registers. Codes and scales are asked for a
step or more in advance. Activations reach shared memory through asynchronous copies.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.grid import (
    Columns,
    Operands,
    block_index,
    fitted,
    launch,
    store,
    threads_for,
    warpgroup_index,
)
from pallas_kernels.stream import Buffers, Stream, own_buffers
from pallas_kernels.threads import Ref, Threads
from pallas_kernels.tiles import Card, Tiles
from pallas_kernels.weights import CHUNK, Fetched, Packing, Reader, Source, chunk_order

# The inputs of one tensor-core call: a row of 128 bytes in shared memory.
_PIECE = 64
_SWIZZLE = plgpu.TilingTransform((8, _PIECE)), plgpu.SwizzleTransform(2 * _PIECE)

# Adds to the sums the product of 8 pairs of weights a thread with activations [inputs, rows].
# When it returns, every product before this one is done.
Multiply = Callable[[Any, list[jax.Array], Ref], Any]
# Folds that over all the inputs, from the given first sums.
Fold = Callable[[Multiply, Any], Any]


@jax.jit(static_argnames=("packing", "tiles", "card", "dtype"))
def matmul(
    operands: Operands, packing: Packing, tiles: Tiles, card: Card, dtype: np.dtype
) -> list[jax.Array]:
    """The product with each weight, [stack, rows, out] of `dtype`, with float32 sums."""
    if tiles.warpgroups > 1 and not card.has_copy_engine:
        raise ValueError(f"The {card.name} has no TMA for {tiles} to share x. Use warpgroups=1.")
    stack, rows, inputs = operands.x.shape
    scratch = functools.partial(_scratch, operands, packing, card)
    tiles = fitted(tiles, scratch, card)
    steps = pl.cdiv(inputs, CHUNK * tiles.splits)
    splits = pl.cdiv(inputs, CHUNK * steps)
    columns = Columns(packing.outputs, tiles.outputs * tiles.warpgroups)
    grid = stack, splits, columns.tiles, pl.cdiv(rows, tiles.rows)
    padded = grid[3] * tiles.rows, columns.tiles * columns.tile
    threads = threads_for(card, tiles.outputs // 32, operands.x.dtype)
    kernel = _Kernel(threads, packing, tiles, card, columns, grid, steps)
    out = jax.ShapeDtypeStruct((stack, splits, *padded), dtype if splits == 1 else jnp.float32)
    x = _arranged(operands.x, packing, padded[0], splits * steps * CHUNK)
    run = launch(kernel.quantized_matmul, grid, tiles.warpgroups, out, scratch(tiles), card)
    sums = run(operands._replace(x=x))
    # Unlike a reduction, XLA folds these additions into whatever reads the result.
    total = sum((sums[:, split, :rows] for split in range(1, splits)), sums[:, 0, :rows])
    return columns.split(total.astype(dtype))


def _scratch(operands: Operands, packing: Packing, card: Card, tiles: Tiles) -> list[Any]:
    source, stages = Source(packing, operands.parts), tiles.stages if card.has_copy_engine else 2
    width = tiles.outputs // 32
    weights = Buffers.types(source, width, tiles.warpgroups, tiles.ahead) if tiles.ahead else None
    x = plgpu.SMEM((stages, tiles.rows, CHUNK), operands.x.dtype, transforms=_SWIZZLE)
    if not card.has_copy_engine:
        return [weights, x]
    emptied = plgpu.Barrier(num_arrivals=tiles.warpgroups, num_barriers=stages)
    return [weights, x, plgpu.Barrier(num_barriers=stages), emptied]


def _arranged(x: jax.Array, packing: Packing, rows: int, inputs: int) -> jax.Array:
    """x as one matrix of whole tiles, with its inputs in the order that the decoder yields."""
    x = jnp.pad(x, ((0, 0), (0, rows - x.shape[1]), (0, inputs - x.shape[2])))
    chunks = x.reshape(-1, inputs // CHUNK, CHUNK)
    return chunks[..., chunk_order(packing.format)].reshape(-1, inputs)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """Its grid is (matrices of x, splits, tiles of outputs, tiles of rows)."""

    threads: Threads
    packing: Packing
    tiles: Tiles
    card: Card
    columns: Columns
    grid: tuple[int, int, int, int]
    steps: int

    def quantized_matmul(self, operands: Operands, *refs: Any) -> None:
        block = block_index(self.grid)
        operands.with_member(block[0], lambda member: self._block(block, member, operands, *refs))

    def _block(
        self, block: list[jax.Array], member: jax.Array, operands: Operands, out: Ref, *refs: Any
    ) -> None:
        threads, tiles = self.threads, self.tiles
        (matrix, split, column, row), (buffers, *scratch) = block, refs
        which, first = self.columns.locate(column)
        first += (4 * warpgroup_index() + (threads.position()[0] >> 5)) * (tiles.outputs // 4)
        source = Source(self.packing, operands.parts)
        reader = Reader(threads, source, which, member, first)
        span = operands.x, matrix * self.grid[3] + row, split * self.steps, self.steps
        copier = (_Ring if self.card.has_copy_engine else _Copier)(*span, *scratch)
        inner = _wgmma if self.card.has_wgmma else _mma
        sums = inner(threads, tiles, lambda *args: self._fold(reader, buffers, copier, *args))
        own = column * tiles.warpgroups + warpgroup_index()
        store(out.at[matrix, split, _tile(row, tiles.rows), _tile(own, tiles.outputs)], sums)

    def _fold(
        self, reader: Reader, buffers: Any, copier: "_Copier", multiply: Multiply, sums: Any
    ) -> Any:
        def product(step: jax.Array, fetched: Fetched, sums: Any) -> Any:
            first, second = _pieces(copier.wait(step))
            pairs = reader.pairs(fetched)
            sums = multiply(sums, list(itertools.islice(pairs, _PIECE // 8)), first)
            copier.release(step - 1, fence=not self.card.has_wgmma)
            sums = multiply(sums, list(pairs), second)
            copier.refill(step - 1)
            return sums

        def chunk(step: jax.Array | int) -> jax.Array:
            return copier.first_step + step

        if buffers is not None:
            stream = Stream(reader, own_buffers(buffers), chunk, self.steps)
            stream.begin()
            copier.begin()
            return lax.fori_loop(0, self.steps, lambda n, y: product(n, stream.take(n)[0], y), sums)

        def advance(step: jax.Array, carry: tuple[Fetched, Any]) -> tuple[Fetched, Any]:
            # Coming before the wait keeps ptxas from moving these loads down to their use.
            upcoming = reader.fetch(chunk(jnp.minimum(step + 1, self.steps - 1)))
            return upcoming, product(step, *carry)

        fetched = reader.fetch(chunk(0))
        copier.begin()
        return lax.fori_loop(0, self.steps, advance, (fetched, sums))[1]


@dataclasses.dataclass(frozen=True)
class _Copier:
    """Brings the tiles of x into two buffers in turn, by `cp.async`, for a lone warpgroup."""

    x: Ref
    row: jax.Array
    first_step: jax.Array
    steps: int
    buffers: Ref

    def begin(self) -> None:
        self._start(0)

    def wait(self, step: jax.Array) -> Ref:
        plgpu.wait_gmem_to_smem(0)
        pl.when(step + 1 < self.steps)(lambda: self._start(step + 1))
        return self.buffers.at[self._stage(step)]

    def release(self, step: jax.Array, fence: bool) -> None:
        """Says that this warpgroup has read the step's tile."""

    def refill(self, step: jax.Array) -> None:
        """Starts the copy that takes the place of the step's tile."""

    def _start(self, step: jax.Array | int, barrier: Ref = None) -> None:
        plgpu.copy_gmem_to_smem(
            self.x.at[_tile(self.row, self.buffers.shape[1]), _tile(self.first_step + step, CHUNK)],
            self.buffers.at[self._stage(step)],
            barrier,
            oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
        )

    def _stage(self, step: jax.Array | int) -> jax.Array:
        return lax.rem(jnp.int32(step), jnp.int32(self.buffers.shape[0]))


@dataclasses.dataclass(frozen=True)
class _Ring(_Copier):
    """Keeps a ring of buffers full by TMA. The first warpgroup starts the copies, for them all."""

    filled: Ref
    emptied: Ref

    def begin(self) -> None:
        @pl.when(warpgroup_index() == 0)
        def _() -> None:
            for step in range(min(self.steps, self.buffers.shape[0])):
                self._start(step, self.filled.at[step])

    def wait(self, step: jax.Array) -> Ref:
        plgpu.barrier_wait(self.filled.at[self._stage(step)])
        return self.buffers.at[self._stage(step)]

    def release(self, step: jax.Array, fence: bool) -> None:
        @pl.when(self._is_replaced(step))
        def _() -> None:
            if fence:
                plgpu.commit_smem()  # Orders the loads of x before the engine's next write.
            plgpu.barrier_arrive(self.emptied.at[self._stage(step)])

    def refill(self, step: jax.Array) -> None:
        @pl.when(self._is_replaced(step) & (warpgroup_index() == 0))
        def _() -> None:
            plgpu.barrier_wait(self.emptied.at[self._stage(step)])
            self._start(step + self.buffers.shape[0], self.filled.at[self._stage(step)])

    def _is_replaced(self, step: jax.Array) -> jax.Array:
        return (step >= 0) & (step + self.buffers.shape[0] < self.steps)


def _pieces(x: Ref) -> Iterator[Ref]:
    return (x.at[:, start : start + _PIECE].T for start in range(0, CHUNK, _PIECE))


def _wgmma(threads: Threads, tiles: Tiles, fold: Fold) -> jax.Array:
    """Hopper's inner loop. One piece is multiplied while the next is decoded."""
    layout = plgpu.Layout.WGMMA

    def accumulate(sums: Ref) -> jax.Array:
        def multiply(_: None, pairs: list[jax.Array], x: Ref) -> None:
            threads.wgmma(sums, threads.to_matrix(pairs, layout), x)
            plgpu.wgmma_wait(1)  # Frees the registers of the piece before.

        fold(multiply, None)
        return sums[...]

    sums = pl.run_scoped(accumulate, plgpu.ACC((tiles.outputs, tiles.rows), jnp.float32))
    return threads.from_matrix(sums, layout)


def _mma(threads: Threads, tiles: Tiles, fold: Fold) -> jax.Array:
    """The inner loop of every other card."""
    layouts = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
    left, right, result = (layout(threads.dtype) for layout in layouts)

    def multiply(sums: jax.Array, pairs: list[jax.Array], x: Ref) -> jax.Array:
        return threads.mma(sums, threads.to_matrix(pairs, left), plgpu.load(x, layout=right))

    zeros = plgpu.layout_cast(jnp.zeros((tiles.outputs, tiles.rows), jnp.float32), result)
    return threads.from_matrix(fold(multiply, zeros), result)


def _tile(index: jax.Array, size: int) -> Any:
    return pl.ds(index * size, size)
