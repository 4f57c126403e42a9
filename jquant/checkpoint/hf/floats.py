"""Block FP8, and gpt-oss's MXFP4 experts."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from jquant.checkpoint.hf.layer import Layer, Method
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme, Tile
from jquant.formats.spec import FLOAT_DTYPES
from jquant.utils.options import Options

E4M3, E8M0 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e8m0fnu)


class Fp8(Method):
    MARKS = (".weight_scale_inv", ".weight_scale")
    STATIC_SCALES = (
        ".input_scale",
        ".activation_scale",
        ".output_scale",
        ".k_scale",
        ".v_scale",
        ".kv_scale",
    )

    def __init__(self, fields: Mapping[str, Any]) -> None:
        options = Options(fields)
        options.fixed("fmt", "e4m3")
        block = options.get("weight_block_size")
        self._tile = (None, None) if block is None else block_tile(block)
        self._when = options.choice("activation_scheme", ("dynamic", "static"), "dynamic")
        exponents = options.get("scale_fmt") == "ue8m0"
        self._scale_dtypes = [*FLOAT_DTYPES, E8M0, *[np.dtype(np.uint8)] * exponents]

    def read(self, layer: Layer) -> PlainTensor:
        # Both names mean a multiplier.
        suffix = ".weight_scale" if ".weight_scale" in layer else ".weight_scale_inv"
        shape = layer.shape(".weight", 2)
        scale = layer.grid(suffix, self._tile, shape, self._scale_dtypes)
        return fp8_tensor(layer, self._tile, scale.view(E8M0) if scale.dtype == np.uint8 else scale)

    def activations(self, layer: str) -> str | None:
        grouped = self._when == "dynamic" and self._tile[0]
        return f"fp8 per {f'group of {self._tile[0]}' if grouped else 'tensor'}, {self._when}"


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


def fp8_tensor(layer: Layer, tile: Tile, scale: np.ndarray) -> PlainTensor:
    codes = layer.read(".weight", [E4M3]).view(np.uint8)
    return PlainTensor(Scheme("fp8", tile), codes.shape, {"codes": codes, "scale": scale})


def block_tile(block: object) -> Tile:
    """The tile of a config's block, which is [outputs, inputs]."""
    match block:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return inputs, outputs
    raise ValueError(f"a block must be two positive sizes, not {block!r:.80}.")
