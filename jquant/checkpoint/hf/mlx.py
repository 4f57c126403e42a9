"""MLX's affine formats, and its 4-bit and 8-bit floats."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jquant.architectures.registry import read_architecture
from jquant.architectures.tensors import tensor_infos
from jquant.checkpoint.hf.floats import E4M3, E8M0
from jquant.checkpoint.hf.integers import as_stream
from jquant.checkpoint.hf.layer import DISAGREE, Layer, Method, not_read
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme
from jquant.utils.options import Options

# Each mode's usual bits and group, which a layer's own settings need not repeat.
_USUAL = {"affine": (4, 64), "mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
_FLOATS = {"mxfp4": ("mxfp4", E8M0), "nvfp4": ("fp4", E4M3), "mxfp8": ("fp8", E8M0)}


class Mlx(Method):
    MARKS = (".scales",)
    PARTS = (".weight", ".biases")

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._usual = _settings(fields)
        self._layers = {
            name: _settings(own) for name, own in fields.items() if isinstance(own, dict)
        }

    def read(self, layer: Layer) -> PlainTensor:
        mode, bits, group = self._layers.get(layer.name, self._usual)
        outputs, groups = layer.shape(".scales", 2)
        shape, tile = (outputs, groups * group), (group, 1)
        if shape[1] * bits % 32:
            raise ValueError(f"its {shape[1]} inputs do not fill words at {bits} bits. {DISAGREE}")
        words = layer.read(".weight", [np.uint32], (outputs, shape[1] * bits // 32))
        parts = {"codes": as_stream(words, bits, shape[1])}
        if mode == "affine":
            parts["scale"] = layer.grid(".scales", tile, shape)
            parts["offset"] = layer.grid(".biases", tile, shape)
            return PlainTensor(Scheme(f"int{bits}", tile, symmetric=False), shape, parts)
        name, dtype = _FLOATS[mode]
        parts["scale"] = layer.grid(".scales", tile, shape, [np.uint8]).view(dtype)
        return PlainTensor(Scheme(name, tile), shape, parts)

    def check_inputs(self, config: Mapping[str, Any], layers: Iterable[Layer]) -> None:
        """Twice the bits in half the group fit the same tensors. Only the model's sizes tell."""
        shapes = _shapes(config)
        for layer in (layer for layer in layers if layer.name in shapes):
            _, bits, group = self._layers.get(layer.name, self._usual)
            (outputs, groups), (rows, inputs) = layer.shape(".scales", 2), shapes[layer.name]
            if outputs == rows and groups * group != inputs:
                raise ValueError(
                    f"With bits={bits} and group_size={group}, {layer.name!r} has {groups * group} "
                    f"inputs, where the model has {inputs}. {DISAGREE}"
                )


def _shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Each matrix's [out, in], if the architecture is known."""
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        infos = tensor_infos(read_architecture(config))
        kinds = "linear", "embedding", "router"
        return {i.layer: i.shape for i in infos if i.kind in kinds and not i.is_stack}
    return {}


def _settings(fields: Mapping[str, Any]) -> tuple[str, int, int]:
    options = Options(fields)
    if not isinstance(mode := options.get("mode", "affine"), str) or mode not in _USUAL:
        raise not_read(f"MLX's mode {mode!r:.80}, only {', '.join(_USUAL)}")
    bits = options.size("bits", _USUAL[mode][0])
    if bits not in ((2, 3, 4, 5, 6, 8) if mode == "affine" else _USUAL[mode][:1]):
        raise not_read(f"MLX's {mode} codes of {bits} bits")
    return mode, bits, options.size("group_size", _USUAL[mode][1])
