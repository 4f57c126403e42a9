"""What the two products share: which block computes what, and how a kernel is launched."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.emulation import EmulatedThreads
from pallas_kernels.threads import WARPGROUP, Ref, Threads
from pallas_kernels.tiles import Card, Strips, Tiles
from pallas_kernels.weights import pick

Sizes = TypeVar("Sizes", Strips, Tiles)
_ALIGNMENT = 1024  # Of each buffer in shared memory.


class Operands(NamedTuple):
    """The arrays of a product; inside a kernel, their references.

    Attributes:
        x: bfloat16 or float16 [stack, rows, in].
        parts: For each weight, `codes`, uint32 [members, in / 32, out * bits] in panels of 16
            outputs, and the grids that `pallas_kernels.weights` names, each [members, in tiles,
            out tiles].
        members: int32 [stack]; the member that each matrix of x multiplies. With -1, its blocks
            read and write nothing. None pairs them in order.
    """

    x: Any
    parts: Mapping[str, Sequence[Any]]
    members: Any = None

    def with_member(self, matrix: jax.Array, compute: Callable[[jax.Array], None]) -> None:
        """Calls `compute` with the member that a matrix of x multiplies, if there is one."""
        if self.members is None:
            return compute(matrix)
        member = self.members[matrix]
        pl.when(member >= 0)(lambda: compute(member))


class Columns(NamedTuple):
    """The outputs of several weights side by side, each padded to whole tiles."""

    outputs: tuple[int, ...]
    tile: int

    @property
    def tiles(self) -> int:
        return self._firsts[-1]

    def locate(self, column: jax.Array) -> tuple[jax.Array | int, jax.Array]:
        """The weight that a tile belongs to, and the tile's first output in that weight."""
        which = sum((column >= first).astype(jnp.int32) for first in self._firsts[1:-1])
        return which, (column - pick(which, self._firsts[:-1])) * self.tile

    def split(self, y: jax.Array) -> list[jax.Array]:
        starts = (first * self.tile for first in self._firsts)
        return [y[..., at : at + size] for at, size in zip(starts, self.outputs, strict=False)]

    @property
    def _firsts(self) -> list[int]:
        return [0, *itertools.accumulate(pl.cdiv(size, self.tile) for size in self.outputs)]


def threads_for(card: Card, width: int, dtype: np.dtype) -> Threads:
    return (EmulatedThreads if card.interpreted else Threads)(width, dtype)


def fitted(sizes: Sizes, scratch: Callable[[Sizes], Any], card: Card) -> Sizes:
    """The sizes, cut down until their buffers fit the card's shared memory."""
    buffers = [each for each in jax.tree.leaves(scratch(sizes)) if hasattr(each, "dtype")]
    needed = sum(math.prod(b.shape) * b.dtype.itemsize + _ALIGNMENT for b in buffers)
    fits = needed + _ALIGNMENT <= card.shared_bytes
    return sizes if fits else fitted(sizes.leaner(), scratch, card)


def launch(
    kernel: Callable[..., None],
    grid: Sequence[int],
    warpgroups: int,
    out: Any,
    scratch: Sequence[Any],
    card: Card,
    races: bool = False,
) -> Callable[..., Any]:
    return plgpu.kernel(
        kernel,
        out_type=out,
        scratch_types=scratch,
        grid=(math.prod(grid),),  # Only a grid's first axis may exceed 65535.
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name=WARPGROUP,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=not races) if card.interpreted else None,
    )


def block_index(grid: Sequence[int]) -> list[jax.Array]:
    """This block's place in the grid."""
    index = lax.axis_index("block")
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    return [
        lax.rem(lax.div(index, jnp.int32(stride)), jnp.int32(size))
        for stride, size in zip(strides, grid, strict=True)
    ]


def warpgroup_index() -> jax.Array:
    return lax.axis_index(WARPGROUP)


def load(ref: Ref, layout: Any) -> jax.Array:
    """As float32, in a layout that Mosaic need not think ideal."""
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def store(ref: Ref, values: jax.Array) -> None:
    """In the reference's type. From jax 0.12, a plain store refuses a layout that is not ideal."""
    if jax.__version_info__ >= (0, 12):
        plgpu.store(ref, values.astype(ref.dtype), optimized=False)
    else:
        ref[...] = values.astype(ref.dtype)
