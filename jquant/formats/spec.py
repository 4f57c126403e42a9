"""The parts of a packed weight, and the static facts that say how to read them.

    W[k, n] = scale * outer_scale * (table[code[k, n]] - zero) + offset * outer_offset

Each factor is a grid with one entry per tile. Only `scale` is always there. If there is an
`order`, stored input `k` is the weight's input `order[k]`.

A weight may also have an inputs part: `Spec.activations`, and any of `INPUT_PARTS`. With H the
block-diagonal Hadamard matrix, its product and the weight that it stands for are

    y = round(((x - input_shift) * input_scale) H) W + output_shift
    dequantize(q) = input_scale * (H W)

Static peaks are in `input_peak`. `output_shift` is `input_shift` times the float weight.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jquant.formats.activations import Activations
from jquant.formats.layout import BLOCK, PANEL
from jquant.formats.scheme import Scheme, Tile

GRIDS = ("scale", "outer_scale", "zero", "offset", "outer_offset")
INPUT_PARTS = ("input_shift", "input_scale", "input_peak", "output_shift")
PARTS = ("codes", *GRIDS, "order", *INPUT_PARTS)

FLOAT_DTYPES = tuple(map(np.dtype, (np.float32, ml_dtypes.bfloat16, np.float16)))
# The C core numbers these by their position.
GRID_DTYPES = (
    *FLOAT_DTYPES,
    *map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, np.int8, np.uint8)),
)
PART_DTYPES: dict[str, tuple[np.dtype, ...]] = dict.fromkeys(GRIDS, GRID_DTYPES)
PART_DTYPES |= {"codes": (np.dtype(np.uint32),), "order": (np.dtype(np.int32),)}
PART_DTYPES |= dict.fromkeys(INPUT_PARTS, FLOAT_DTYPES[:1])


class Origin(NamedTuple):
    """The float parameter that a weight stands in for, in a model that was written for floats.

    Attributes:
        shape: The parameter's.
        stack: Its axes that were moved to the front, before it was reshaped to matrices.
        not_fused: For each use that the model makes of it outside a fused op, the reason.
    """

    shape: tuple[int, ...]
    stack: tuple[int, ...]
    not_fused: tuple[str, ...]


class Spec(NamedTuple):
    """All that is static about a packed weight. A tuple, as `jit` compares it at every call.

    Attributes:
        scheme: The format, and the tile of `scale`, `zero` and `offset`.
        dtype: The float type that the weight decodes to.
        transposed: Whether the weight's shape ends in [out, in], not [in, out].
        size: The inputs and outputs of the whole weight. Its shape follows from the codes and the
            padding instead, and so stays true for a part that `shard_map` shows.
        outer_tile: The tile of `outer_scale` and `outer_offset`.
        layout: The order of the codes in memory; a key of `layout.LAYOUTS`.
        activations: How inputs are rotated and rounded, if they are.
        shards: How `jquant.shard` cut the weight, if it did.
        origin: Only for a weight that was reshaped, or is not always fused.
    """

    scheme: Scheme
    dtype: np.dtype
    transposed: bool
    size: tuple[int, int]
    outer_tile: Tile = (None, None)
    layout: str = "panels"
    activations: Activations | None = None
    shards: Any = None
    origin: Origin | None = None

    @property
    def padding(self) -> tuple[int, int]:
        """The inputs and outputs added in memory."""
        return padding_for(*self.size) if self.shards is None else self.shards.padding

    def tile(self, grid: str) -> Tile:
        """Of a grid, or of one of `INPUT_PARTS`, which are laid out as grids."""
        if grid == "input_peak":
            each = self.activations and self.activations.scale == "abs_max_channel_wise"
            return 1 if each else None, None
        if grid in INPUT_PARTS:
            return (None, 1) if grid == "output_shift" else (1, None)
        return self.outer_tile if grid.startswith("outer") else self.scheme.tile


def padding_for(inputs: int, outputs: int) -> tuple[int, int]:
    return -inputs % BLOCK, -outputs % PANEL
