"""The fused product. It computes `W.T @ x.T`, so that weights go to the tensor cores in registers.

Each step of the loop first asks for the next step's data. Activations reach shared memory through
asynchronous copies; codes and scales go straight to registers.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.emulation import EmulatedThreads
from pallas_kernels.threads import Ref, Threads
from pallas_kernels.tiles import Card, Tiles
from pallas_kernels.weights import CHUNK, Fetched, Packing, Reader, chunk_order

# The inputs of one tensor-core call: a row of 128 bytes in shared memory.
_PIECE = 64
_SWIZZLE = plgpu.TilingTransform((8, _PIECE)), plgpu.SwizzleTransform(2 * _PIECE)

# A step's pieces: the weights as 8 pairs a thread, and the activations [inputs, rows].
Pieces = Iterator[tuple[list[jax.Array], Ref]]
# Folds a function of (pieces, sums) over the steps, from the given first sums.
Fold = Callable[[Callable[[Pieces, Any], Any], Any], Any]


@jax.jit(static_argnames=("packing", "tiles", "card"))
def matmul(
    x: jax.Array, parts: Mapping[str, jax.Array], packing: Packing, tiles: Tiles, card: Card
) -> jax.Array:
    """The product of each member of a stack with its weight, in x's type, with float32 sums.

    Args:
        x: bfloat16 or float16 [stack, rows, in].
        parts: `codes`, uint32 [stack, in / 32, out * bits] in panels of 16 outputs, and the grids
            that `pallas_kernels.weights` names, each [stack, in tiles, out tiles].
        packing: How to read the parts.
        tiles: The work of one block of threads.
        card: What the program is being lowered for.
    """
    stack, rows, inputs = x.shape
    outputs = packing.shape[1]
    steps = pl.cdiv(inputs, tiles.inputs * tiles.splits)
    splits = pl.cdiv(inputs, tiles.inputs * steps)
    grid = stack, splits, pl.cdiv(outputs, tiles.outputs), pl.cdiv(rows, tiles.rows)
    padded = grid[3] * tiles.rows, grid[2] * tiles.outputs
    threads = (EmulatedThreads if card.interpreted else Threads)(tiles.outputs // 32, x.dtype)
    kernel = _Kernel(threads, packing, tiles, card, grid, steps)
    sums = plgpu.kernel(
        kernel.quantized_matmul,
        out_type=jax.ShapeDtypeStruct(
            (stack, splits, *padded), x.dtype if splits == 1 else jnp.float32
        ),
        scratch_types=kernel.scratch(),
        grid=(math.prod(grid),),  # Only a grid's first axis may exceed 65535.
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if card.interpreted else None,
    )(_arranged(x, packing, padded[0], splits * steps * tiles.inputs), parts)
    return sums[:, :, :rows, :outputs].sum(axis=1).astype(x.dtype)


def _arranged(x: jax.Array, packing: Packing, rows: int, inputs: int) -> jax.Array:
    """x as one matrix of whole tiles, with its inputs in the order that the decoder yields."""
    x = jnp.pad(x, ((0, 0), (0, rows - x.shape[1]), (0, inputs - x.shape[2])))
    chunks = x.reshape(-1, inputs // CHUNK, CHUNK)
    return chunks[..., chunk_order(packing.format)].reshape(-1, inputs)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """Its grid is (members of the stack, splits, tiles of outputs, tiles of rows)."""

    threads: Threads
    packing: Packing
    tiles: Tiles
    card: Card
    grid: tuple[int, int, int, int]
    steps: int

    def scratch(self) -> list[Any]:
        shape = 2, self.tiles.rows, self.tiles.inputs
        buffers = plgpu.SMEM(shape, self.threads.dtype, transforms=_SWIZZLE)
        return [buffers, plgpu.Barrier(num_barriers=2) if self.card.has_copy_engine else None]

    def quantized_matmul(
        self, x: Ref, parts: Mapping[str, Ref], out: Ref, buffers: Ref, barriers: Ref
    ) -> None:
        tiles = self.tiles
        member, split, column, row = _unravel(lax.axis_index("block"), self.grid)
        reader = Reader(self.threads, self.packing, parts, member, column * tiles.outputs)
        copier = _Copier(x, buffers, barriers, member * self.grid[3] + row, split * self.steps)
        inner = _wgmma if self.card.has_wgmma else _mma
        sums = inner(self.threads, tiles, lambda *args: self._fold(reader, copier, *args))
        where = _tile(row, tiles.rows), _tile(column, tiles.outputs)
        out[member, split, *where] = sums.astype(out.dtype)

    def _fold(
        self, reader: Reader, copier: "_Copier", multiply: Callable[[Pieces, Any], Any], sums: Any
    ) -> Any:
        chunks, last = self.tiles.inputs // CHUNK, self.steps - 1

        def fetch(step: jax.Array | int) -> list[Fetched]:
            first = (copier.first_step + step) * chunks
            return [reader.fetch(first + chunk) for chunk in range(chunks)]

        def advance(step: jax.Array, carry: tuple[list[Fetched], Any]) -> tuple[list[Fetched], Any]:
            fetched, sums = carry
            # Coming before the wait keeps ptxas from moving these loads down to their use.
            upcoming = fetch(jnp.minimum(step + 1, last))
            x = copier.wait(step)
            pl.when(step < last)(lambda: copier.start(step + 1))
            sums = multiply(_pieces(itertools.chain(*map(reader.pairs, fetched)), x), sums)
            if self.card.has_copy_engine and not self.card.has_wgmma:
                plgpu.commit_smem()  # Orders the reads of x before the engine's next write.
            return upcoming, sums

        fetched = fetch(0)
        copier.start(0)
        return lax.fori_loop(0, self.steps, advance, (fetched, sums))[1]


@dataclasses.dataclass(frozen=True)
class _Copier:
    """Brings the tiles of x into two buffers in turn. Without barriers, it uses `cp.async`."""

    x: Ref
    buffers: Ref
    barriers: Ref
    row: jax.Array
    first_step: jax.Array

    def start(self, step: jax.Array | int) -> None:
        _, rows, inputs = self.buffers.shape
        plgpu.copy_gmem_to_smem(
            self.x.at[_tile(self.row, rows), _tile(self.first_step + step, inputs)],
            self.buffers.at[step & 1],
            None if self.barriers is None else self.barriers.at[step & 1],
            oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
        )

    def wait(self, step: jax.Array) -> Ref:
        if self.barriers is None:
            plgpu.wait_gmem_to_smem(0)
        else:
            plgpu.barrier_wait(self.barriers.at[step & 1])
        return self.buffers.at[step & 1]


def _pieces(pairs: Iterator[jax.Array], x: Ref) -> Pieces:
    for start in range(0, x.shape[1], _PIECE):
        yield list(itertools.islice(pairs, _PIECE // 8)), x.at[:, start : start + _PIECE].T


def _wgmma(threads: Threads, tiles: Tiles, fold: Fold) -> jax.Array:
    """Hopper's inner loop. One piece is multiplied while the next is decoded."""
    layout = plgpu.Layout.WGMMA

    def accumulate(sums: Ref) -> jax.Array:
        def multiply(pieces: Pieces, _: None) -> None:
            for pairs, x in pieces:
                threads.wgmma(sums, threads.to_matrix(pairs, layout), x)
                plgpu.wgmma_wait(1)  # Frees the registers of the piece before.
            plgpu.wgmma_wait(0)  # The next step refills this buffer of x.

        fold(multiply, None)
        return sums[...]

    sums = pl.run_scoped(accumulate, plgpu.ACC((tiles.outputs, tiles.rows), jnp.float32))
    return threads.from_matrix(sums, layout)


def _mma(threads: Threads, tiles: Tiles, fold: Fold) -> jax.Array:
    """The inner loop of every other card."""
    layouts = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
    left, right, result = (layout(threads.dtype) for layout in layouts)

    def multiply(pieces: Pieces, sums: jax.Array) -> jax.Array:
        for pairs, x in pieces:
            sums = threads.mma(sums, threads.to_matrix(pairs, left), plgpu.load(x, layout=right))
        return sums

    zeros = plgpu.layout_cast(jnp.zeros((tiles.outputs, tiles.rows), jnp.float32), result)
    return threads.from_matrix(fold(multiply, zeros), result)


def _tile(index: jax.Array, size: int) -> Any:
    return pl.ds(index * size, size)


def _unravel(index: jax.Array, sizes: tuple[int, ...]) -> list[jax.Array]:
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return [
        lax.rem(lax.div(index, jnp.int32(stride)), jnp.int32(size))
        for stride, size in zip(strides, sizes, strict=True)
    ]
