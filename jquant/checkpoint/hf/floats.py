"""FP8 with scales of any tile, and gpt-oss's MXFP4 experts."""

import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from jquant.checkpoint.hf.layer import Layer, Method
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme, Tile
from jquant.formats.spec import FLOAT_DTYPES

E4M3, E8M0 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e8m0fnu)
_FP8_FORMATS = {E4M3: "fp8", np.dtype(ml_dtypes.float8_e5m2): "fp8_e5m2"}


class Fp8(Method):
    MARKS = (".weight_scale_inv", ".weight_scale")
    STATIC_SCALES: ClassVar[tuple[str, ...]] = (
        ".input_scale",
        ".activation_scale",
        ".output_scale",
        ".q_scale",
        ".prob_scale",
        ".k_scale",
        ".v_scale",
        ".kv_scale",
    )

    def __init__(self, fields: Mapping[str, Any]) -> None:
        # As in transformers, the type of the codes counts, and `fmt` does not.
        block = fields.get("weight_block_size")
        self._tile = None if block is None else block_tile(block)
        self._when = str(fields.get("activation_scheme") or "dynamic").lower()
        self._exponents = fields.get("scale_fmt") == "ue8m0"

    def read(self, layer: Layer) -> PlainTensor:
        # Both names mean a multiplier.
        suffix = ".weight_scale" if ".weight_scale" in layer else ".weight_scale_inv"
        return read_fp8(layer, suffix, self._tile or _implied_tile(layer, suffix), self._exponents)

    def activations(self, layer: str) -> str | None:
        group = self._tile[0] if self._when == "dynamic" and self._tile else None
        return f"fp8 per {f'group of {group}' if group else 'tensor'}, {self._when}"


class FbgemmFp8(Fp8):
    STATIC_SCALES = (".input_scale_ub",)

    def activations(self, layer: str) -> str | None:
        return "fp8 per token, dynamic, up to a bound"


class Mxfp8(Fp8):
    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__({**fields, "weight_block_size": [1, 32], "scale_fmt": "ue8m0"})

    def activations(self, layer: str) -> str | None:
        return "mxfp8 per group of 32, dynamic"


class Mxfp4(Method):
    MARKS = ("_blocks", "_scales")
    PARTS = ()
    WEIGHT = ""

    def read(self, layer: Layer) -> PlainTensor:
        *lead, blocks, _ = layer.shape("_blocks", 4)
        parts = {
            "codes": layer.read("_blocks", [np.uint8], (*lead, blocks, 16)).reshape(*lead, -1),
            "scale": layer.read("_scales", [np.uint8, E8M0], (*lead, blocks)).view(E8M0),
        }
        return PlainTensor(Scheme.parse("mxfp4-g32"), (*lead, 32 * blocks), parts)


def read_fp8(layer: Layer, suffix: str, tile: Tile, exponents: bool = False) -> PlainTensor:
    """`suffix` is the scale's. With `exponents`, bytes there stand for powers of two."""
    dtypes = [*FLOAT_DTYPES, E8M0, *[np.dtype(np.uint8)] * exponents]
    scale = layer.grid(suffix, tile, layer.shape(".weight", 2), dtypes)
    codes = layer.read(".weight", list(_FP8_FORMATS))
    parts = {"codes": codes.view(np.uint8)}
    parts["scale"] = scale.view(E8M0) if scale.dtype == np.uint8 else scale
    return PlainTensor(Scheme(_FP8_FORMATS[codes.dtype], tile), codes.shape, parts)


def _implied_tile(layer: Layer, suffix: str) -> Tile:
    """One scale, one for each output, or else transformers' default block."""
    tiles: dict[int, Tile] = {layer.shape(".weight", 2)[0]: (None, 1), 1: (None, None)}
    return tiles.get(math.prod(layer.entry(suffix).shape), (128, 128))


def block_tile(block: object) -> Tile:
    """The tile of a config's block, which is [outputs, inputs]."""
    if isinstance(block, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", block):
        block = list(map(int, block.split("x")))
    match block:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return inputs, outputs
    raise ValueError(f"a block must be two positive sizes, not {block!r:.80}.")
