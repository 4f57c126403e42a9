"""Which positions of an axis each device holds. NumPy only."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jquant.formats.layout import BLOCK, PANEL

Axes = tuple[str, ...]
# The sides of a matrix as a packed weight holds them, and the unit that each is padded to.
INPUTS, OUTPUTS = SIDES = -2, -1
UNITS = BLOCK, PANEL
_SMALLEST_GROUP = 16  # That the kernels take.


class Cut(NamedTuple):
    """An axis, cut into shards of equal length. Shards may overlap, or be empty.

    Attributes:
        axes: The mesh axes that number the shards.
        size: The length of the whole axis.
        runs: For each shard, the start and the stop of each range that it holds.
        step: The length that each range is padded to. Padding holds arbitrary finite values.
    """

    axes: Axes
    size: int
    runs: tuple[tuple[tuple[int, int], ...], ...]
    step: int

    @property
    def num_shards(self) -> int:
        return len(self.runs)

    @property
    def length(self) -> int:
        """Of one shard."""
        return len(self.runs[0]) * self.step

    @property
    def is_even(self) -> bool:
        """Whether the shards, end to end, are just the axis."""
        step, rest = divmod(self.size, self.num_shards)
        return not rest and self == in_steps(self.axes, self.num_shards, self.size, step or 1)

    def scaled(self, factor: int) -> "Cut":
        """The cut of an axis that has `factor` positions for each of these."""
        runs = tuple(tuple((a * factor, b * factor) for a, b in shard) for shard in self.runs)
        return Cut(self.axes, self.size * factor, runs, self.step * factor)


class Shards(NamedTuple):
    """How a packed weight lies on a mesh. Each of its parts is those of its shards, end to end.

    Attributes:
        cuts: Of the inputs and of the outputs.
        stack: The mesh axes of each leading axis. `scan` and `vmap` may since have taken some.
        inside: Whether the parts are one device's, in a `shard_map` of ours, though the shape is
            still the whole weight's. A product then takes whole inputs, and sums over the shards.
    """

    cuts: tuple[Cut, Cut]
    stack: tuple[Axes, ...] = ()
    inside: bool = False

    @property
    def padding(self) -> tuple[int, ...]:
        return tuple(
            (1 if self.inside else cut.num_shards) * round_up(cut.length, unit) - cut.size
            for cut, unit in zip(self.cuts, UNITS, strict=True)
        )

    def with_whole(self, side: int, size: int) -> "Shards":
        rows, columns = self.cuts
        return self._replace(cuts=(whole(size), columns) if side == INPUTS else (rows, whole(size)))


def whole(size: int) -> Cut:
    return in_steps((), 1, size, size)


def in_steps(axes: Axes, count: int, size: int, step: int) -> Cut:
    starts = range(0, count * step, step)
    return Cut(axes, size, tuple(((at, min(at + step, size)),) for at in starts), step)


def evenly(axes: Axes, count: int, size: int, side: int) -> Cut:
    """Equal shards if the kernels can take them; or else padded ones, of whole words of codes."""
    if count == 1:
        return whole(size)
    divides = size % (count * (_SMALLEST_GROUP if side == INPUTS else 1)) == 0
    return in_steps(axes, count, size, round_up(-(-size // count), 1 if divides else UNITS[side]))


def end_to_end(parts: Sequence[Cut]) -> Cut:
    """Of an axis that joins several. Each shard holds its own part of each."""
    size, step = sum(cut.size for cut in parts), math.gcd(*(cut.step for cut in parts))
    if parts[0].num_shards == 1:
        return whole(size)
    starts = list(itertools.accumulate((cut.size for cut in parts), initial=0))

    def runs(shard: int) -> Iterator[tuple[int, int]]:
        for cut, start in zip(parts, starts, strict=False):
            ((first, end),) = cut.runs[shard]
            for at in range(first, first + cut.step, step):
                yield start + at, start + min(at + step, end)

    return Cut(parts[0].axes, size, tuple(tuple(runs(n)) for n in range(parts[0].num_shards)), step)


@functools.lru_cache(maxsize=256)
def shard_indices(cut: Cut) -> np.ndarray:
    """[shards, length]: the position on the whole axis of each that a shard holds, or -1."""
    starts, stops = np.moveaxis(np.array(cut.runs), -1, 0)
    found = starts[..., None] + np.arange(cut.step)
    return (
        np.where(found < stops[..., None], found, -1).reshape(cut.num_shards, -1).astype(np.int32)
    )


def padded_indices(cut: Cut) -> np.ndarray:
    """As `shard_indices`, with padding as a copy of the position before it."""
    return np.maximum.accumulate(np.maximum(shard_indices(cut), 0), axis=1)


def unshard_indices(cut: Cut, length: int | None = None) -> np.ndarray:
    """Where each position of the whole axis first lies, in shards of `length` end to end."""
    found, first = np.unique(shard_indices(cut), return_index=True)
    shard, place = np.divmod(first[found >= 0], cut.length)
    return (shard * (length or cut.length) + place).astype(np.int32)


@functools.lru_cache(maxsize=1024)
def tile_side(cut: Cut, side: int | None) -> int | None:
    """The side of a shard's tiles: the largest that crosses no edge of the weight's own."""
    if side is None or side == 1 or cut.num_shards == 1:
        return side
    # Where, in any row of [shards, length], one tile of the weight gives way to another.
    edges = np.nonzero(np.diff(padded_indices(cut) // side))[1] + 1
    return math.gcd(*np.unique(edges).tolist()) or cut.length


def covering(cut: Cut, shard: int, unit: int) -> tuple[int, int]:
    """The bounds of the least range of whole units that holds a shard."""
    held = padded_indices(cut)[shard]
    return int(held[0]) // unit * unit, min(round_up(int(held[-1]) + 1, unit), cut.size)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step
