"""NVIDIA's Model Optimizer: FP8, MXFP8 and NVFP4, also mixed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jquant.checkpoint.hf.floats import E4M3, Fp8, read_fp8
from jquant.checkpoint.hf.layer import DISAGREE, Layer, Method, not_read
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme, Tile
from jquant.formats.spec import FLOAT_DTYPES

_NVFP4 = Scheme.parse("nvfp4-g16")
_STATIC_FP4 = "fp4 per group of 16, static"
# For each `quant_algo`, the tile of its scales, and how it rounds inputs.
_ALGORITHMS: dict[str, tuple[Tile, str | None]] = {
    "FP8": ((None, None), "fp8 per tensor, static"),
    "FP8_PER_CHANNEL_PER_TOKEN": ((None, 1), "fp8 per token, dynamic"),
    "FP8_PB_WO": ((128, 128), None),
    "MXFP8": ((32, 1), "mxfp8 per group of 32, dynamic"),
    "NVFP4": (_NVFP4.tile, _STATIC_FP4),
    "NVFP4_AWQ": (_NVFP4.tile, _STATIC_FP4),
    "W4A16_NVFP4": (_NVFP4.tile, None),
}


class ModelOpt(Method):
    MARKS = (".weight_scale", ".weight_scale_2")
    PARTS = (".weight", ".pre_quant_scale")
    STATIC_SCALES = Fp8.STATIC_SCALES

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._usual = fields.get("quant_algo")
        self._layers = layers = fields.get("quantized_layers") or {}
        if not isinstance(layers, dict) or not all(isinstance(e, dict) for e in layers.values()):
            raise ValueError(f"quantized_layers must map layers to settings, not {layers!r:.80}.")
        for each in layers.values() or [fields]:
            _algorithm(each.get("quant_algo"))
        self._cache = fields.get("kv_cache_quant_algo") or fields.get("kv_cache_scheme")

    def read(self, layer: Layer) -> PlainTensor:
        tile, _ = self._algorithm_of(layer.name)
        if tile != _NVFP4.tile:
            return read_fp8(layer, ".weight_scale", tile, exponents=tile == (32, 1))
        outputs, pairs = layer.shape(".weight", 2)
        shape = outputs, 2 * pairs
        parts = {
            "codes": layer.read(".weight", [np.uint8]),
            "scale": layer.grid(".weight_scale", tile, shape, [E4M3]),
            "outer_scale": layer.read(".weight_scale_2", [np.float32], (1, 1)),
        }
        if ".pre_quant_scale" in layer:
            factors = layer.read(".pre_quant_scale", FLOAT_DTYPES, (1, shape[1]))
            parts["input_scale"] = factors.astype(np.float32)
        return PlainTensor(_NVFP4, shape, parts)

    def activations(self, layer: str) -> str | None:
        return self._algorithm_of(layer)[1]

    def cache(self) -> str | None:
        match self._cache:
            case None:
                return None
            case "FP8" | {"type": "float", "num_bits": 8}:
                return "fp8 per tensor, static"
        return f"{self._cache!s:.80}"

    def _algorithm_of(self, layer: str) -> tuple[Tile, str | None]:
        """A mixed checkpoint lists the layer, or a module around it, such as all the experts."""
        listed = layer
        while listed and listed not in self._layers:
            listed = listed.rpartition(".")[0]
        if not listed and str(self._usual).upper() == "MIXED_PRECISION":
            raise ValueError(f"{layer!r} is quantized, but not in quantized_layers. {DISAGREE}")
        return _algorithm(self._layers.get(listed, {}).get("quant_algo", self._usual))


def _algorithm(name: object) -> tuple[Tile, str | None]:
    if (found := _ALGORITHMS.get(str(name).upper())) is None:
        raise not_read(f"Model Optimizer's quant_algo={name!r:.80}, only {', '.join(_ALGORITHMS)}")
    return found
