"""Refuses a weight that the caller's `shard_map` has split where it cannot be split."""

from typing import Any

from jquant.formats.cuts import INPUTS, SIDES, UNITS
from jquant.formats.layout import padded_size
from jquant.formats.spec import GRIDS, INPUT_PARTS


def check_split(q: Any) -> None:
    if q.ndim < 2:
        return
    held = padded_size(q.codes.shape, q.scheme.bits)
    for side in SIDES:
        if held[side] != q.spec.size[side] + q.spec.padding[side] and (
            reason := unsupported_reason(q, side, held[side])
        ):
            raise ValueError(
                f"The {'inputs' if side == INPUTS else 'outputs'} of a {q.scheme} weight of "
                f"{q.spec.size[0]} inputs and {q.spec.size[1]} outputs were split, but {reason}. "
                "Place it with jquant.shard, and use it outside shard_map."
            )


def unsupported_reason(q: Any, side: int, held: int) -> str | None:
    """Why a side cannot be split into shards that hold this much of it, if it cannot."""
    if q.spec.padding[side] or held % UNITS[side] or not held:
        return f"a shard must hold a multiple of {UNITS[side]}, with no padding"
    mixed = q.spec.activations or any(getattr(q, n) is not None for n in ("order", *INPUT_PARTS))
    if side == INPUTS and mixed:
        return "its inputs are permuted or transformed as a whole"
    tiles = [q.spec.tile(name)[side] for name in GRIDS if getattr(q, name) is not None]
    for tile in tiles if q.spec.shards is None else ():
        if tile and tile < q.spec.size[side] and held % tile:
            return f"shards of {held} would split its groups of {tile}"
    return None
