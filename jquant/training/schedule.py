"""When each tensor's width falls. `xp` is `jax.numpy` under optax, and NumPy under torch."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jquant.config.rules import canonical
from jquant.config.training import Moq
from jquant.training.grids import Array, Form, group_size
from jquant.utils import patterns
from jquant.utils.errors import naming, suggest

# Times stop here, so that no int32 overflows.
_END = 2**30


class Clock(NamedTuple):
    """Where a schedule stands. Each track has a width, and a time at which that next falls.

    Attributes:
        waiting: Whether the offset is still to pass. `time` starts again when it has.
        ratio: The share of the unrounded weight in a blend.
    """

    time: Array
    waiting: Array
    ratio: Array
    widths: Array
    thresholds: Array


class Seat(NamedTuple):
    """A tensor's track, and whether that track's eigenvalue is the tensor's own."""

    track: Array
    in_block: Array


def form_of(moq: Moq) -> Form:
    narrow = any(track.target_bits < 3 for track in moq.tracks)
    return Form(moq.groups, moq.symmetric, moq.later, narrow)


def start(moq: Moq) -> Clock:
    widths = np.array([track.start_bits for track in moq.tracks], np.int32)
    periods = np.array([min(track.period, _END) for track in moq.tracks], np.int32)
    return Clock(np.int32(0), np.bool_(moq.offset > 0), np.float32(1), widths, periods)


def tick(xp: Any, moq: Moq, clock: Clock) -> Clock:
    """The start of an optimizer step."""
    time = xp.minimum(clock.time + moq.tick, _END - 1)
    waiting = clock.waiting & (time < min(moq.offset, _END))
    ratio = xp.maximum(clock.ratio - (moq.change_ratio or 0), 0)
    # DeepSpeed 0.6.5 lets the blend fade before it is used.
    ratio = ratio if moq.layer_num is not None else xp.where(waiting, 1, ratio)
    time = xp.where(clock.waiting & ~waiting, 0, time)
    return clock._replace(time=time, waiting=waiting, ratio=ratio)


def visit(xp: Any, moq: Moq, clock: Clock, seat: Seat, eigenvalues: Array) -> Clock:
    """A tensor's turn. Each may take a bit from its track, so a late step can take several."""
    drops = _is_due(moq, clock, clock.time) & (np.arange(len(moq.tracks)) == seat.track)
    drops &= ~clock.waiting
    slowing = xp.floor(4 * eigenvalues[seat.track * seat.in_block]) if moq.blocks else 0
    factor = xp.asarray(2 * (1 + slowing * seat.in_block), np.int32)
    later = xp.where(clock.thresholds > _END // factor, _END, clock.thresholds * factor)
    return clock._replace(
        ratio=xp.where(drops.any(), 1, clock.ratio),
        widths=clock.widths - drops,
        thresholds=xp.where(drops, later, clock.thresholds),
    )


def will_switch(moq: Moq, clock: Clock) -> Array:
    """Whether the next step drops a width; or, with a 0.6.5 config, what DeepSpeed says of that."""
    due = _is_due(moq, clock, clock.time + moq.tick).any()
    return due & ~clock.waiting if moq.layer_num is None else due | (moq.layer_num == 0)


def relative(xp: Any, moq: Moq, eigenvalues: Any) -> Array:
    """Magnitudes as shares of the largest. One that is zero or not finite counts as the largest."""
    magnitudes = xp.abs(xp.asarray(eigenvalues, np.float32))
    if not moq.blocks or magnitudes.shape != (len(moq.blocks),):
        raise ValueError(
            f"Got eigenvalues of shape {magnitudes.shape} for {len(moq.blocks)} blocks. Name the "
            "`blocks`, and give one eigenvalue for each."
        )
    known = xp.isfinite(magnitudes) & (magnitudes > 0)
    largest = xp.where(known, magnitudes, 0).max()
    return xp.where(known & (magnitudes < largest), magnitudes / xp.where(known, largest, 1), 1)


def seats(moq: Moq, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Seat]:
    """The tensors to quantize, in order, of the float parameters with these dotted names."""
    matrices = [name for name, shape in shapes.items() if _is_matrix(name, shape)]
    if not matrices:
        raise ValueError("MoQ found no float parameter with two or more axes to quantize.")
    found = _by_block(moq, matrices) if moq.blocks else _by_pattern(moq, matrices)
    for name in found:
        with naming(name):
            group_size(shapes[name], form_of(moq))
    return found


def block_of(names: Iterable[str], blocks: tuple[str, ...]) -> dict[str, int]:
    """The index of the block that holds each name, for those that one holds."""
    found: dict[str, int] = {}
    spelt = {name: f"{canonical(name)}." for name in names}
    for index, block in enumerate(blocks):
        members = [name for name in spelt if spelt[name].startswith(f"{canonical(block)}.")]
        if not members or found.keys() & members:
            cause = "lies in another block" if members else "holds no parameter"
            layers = (canonical(name).rpartition(".")[0] for name in spelt)
            raise ValueError(f"The block {block!r} {cause}.{suggest(block, layers)}")
        found |= dict.fromkeys(members, index)
    return found


def report(moq: Moq, step: Any, before: Clock, after: Clock, eigenvalues: Array) -> None:
    """Prints each width that a step dropped."""
    for index in np.flatnonzero(np.asarray(before.widths) != np.asarray(after.widths)):
        who = ", ".join(filter(None, moq.tracks[index].modules)) or "the weights"
        if index < len(moq.blocks):
            who = f"{moq.blocks[index]} (eigenvalue {float(eigenvalues[index]):.3f})"
        print(f"MoQ, step {step}: {who}, {before.widths[index]} to {after.widths[index]} bits")


def _is_due(moq: Moq, clock: Clock, time: Array) -> Array:
    targets = np.array([track.target_bits for track in moq.tracks], np.int32)
    return (clock.widths > targets) & (time >= clock.thresholds)


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """In Flax, attention and `scan` give biases and norms more axes than they have in torch."""
    return len(shape) >= 2 and name.rpartition(".")[2] not in ("bias", "scale")


def _by_block(moq: Moq, names: list[str]) -> dict[str, Seat]:
    # In DeepSpeed, the tensors outside the blocks have no track of their own.
    blocks, rest = block_of(names, moq.blocks), len(moq.blocks) % len(moq.tracks)
    return {name: Seat(blocks.get(name, rest), name in blocks) for name in names}


def _by_pattern(moq: Moq, names: list[str]) -> dict[str, Seat]:
    found: dict[str, Seat] = {}
    layers = {name: name.rpartition(".")[0] or name for name in names}
    for index, track in enumerate(moq.tracks):
        members = [name for name in names if any(_finds(p, layers[name]) for p in track.modules)]
        if not members:
            hint = suggest(" ".join(track.modules), layers.values())
            raise ValueError(f"The modules {list(track.modules)} match no layer.{hint}")
        if shared := sorted(found.keys() & members):
            raise ValueError(f"{shared[0]} is in two of 'different_groups'. Keep it in one.")
        found |= dict.fromkeys(members, Seat(index, False))
    return {name: found[name] for name in names if name in found}


def _finds(pattern: str, layer: str) -> bool:
    return any(patterns.fits(pattern, name, "search") for name in (layer, canonical(layer)))
