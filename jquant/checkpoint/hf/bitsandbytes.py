"""bitsandbytes: NF4 and FP4, with plain or nested scales, and int8."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jquant.checkpoint.hf.layer import DISAGREE, Layer, Method, not_read
from jquant.checkpoint.rows import in_place
from jquant.formats import FORMATS, bitstream
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme
from jquant.formats.spec import FLOAT_DTYPES
from jquant.utils.options import Options
from jquant.utils.textfiles import parse_json

_FORMATS = {"nf4": "nf4", "fp4": "bnb_fp4"}
_STATE = ".weight.quant_state.bitsandbytes__"


class BitsAndBytes(Method):
    MARKS = (
        ".SCB",
        ".weight_format",
        *(_STATE + name for name in _FORMATS),
        *(
            f".weight.{level}{name}"
            for level in ("", "nested_")
            for name in ("absmax", "quant_map")
        ),
    )

    def __init__(self, fields: Mapping[str, Any]) -> None:
        options = Options(fields)
        self._wide = options.flag("load_in_8bit", options.flag("_load_in_8bit", False))
        if self._wide == options.flag("load_in_4bit", options.flag("_load_in_4bit", False)):
            raise ValueError("exactly one of load_in_4bit and load_in_8bit must be true.")
        self._table = "" if self._wide else options.choice("bnb_4bit_quant_type", _FORMATS, "fp4")
        self._nested = options.get("bnb_4bit_use_double_quant")
        self._threshold = options.get("llm_int8_threshold", 6.0)

    def read(self, layer: Layer) -> PlainTensor:
        return _read_int8(layer) if self._wide else self._read_4bit(layer)

    def activations(self, layer: str) -> str | None:
        outliers = f"outliers from {self._threshold} in float" if self._threshold else "no outliers"
        return f"int8 per token, dynamic, {outliers}" if self._wide else None

    def _read_4bit(self, layer: Layer) -> PlainTensor:
        state = Options(parse_json(layer.read(_STATE + self._table, [np.uint8]).tobytes()))
        row = FORMATS[_FORMATS[self._table]]
        if not np.allclose(layer.read(".weight.quant_map", [np.float32], [16]), row.table, 0, 1e-7):
            raise not_read(f"a quant_map other than the usual table of {self._table}")
        shape, block = _shape(state), state.size("blocksize")
        *lead, inputs = shape
        codes = _codes(layer, math.prod(lead), inputs)
        # Blocks run on across the ends of rows; their pieces of this size never do.
        group = math.gcd(inputs, block)
        scale = self._absmax(layer, state, -(-math.prod(shape) // block))
        scale = scale.repeat(min(block, math.prod(shape)) // group)[: math.prod(shape) // group]
        parts = {"codes": codes, "scale": scale}
        parts = {name: part.reshape(*lead, -1) for name, part in parts.items()}
        return PlainTensor(Scheme(row.name, (group, 1)), shape, parts)

    def _absmax(self, layer: Layer, state: Options, count: int) -> np.ndarray:
        if not ("nested_blocksize" in state.fields if self._nested is None else self._nested):
            return layer.read(".weight.absmax", FLOAT_DTYPES, [count])
        codes = layer.read(".weight.absmax", [np.uint8], [count])
        table = layer.read(".weight.nested_quant_map", [np.float32], [256])
        block, offset = state.size("nested_blocksize"), state.get("nested_offset")
        if type(offset) not in (int, float) or not abs(offset) < 1e38:
            raise ValueError(f"its quant_state gives nested_offset={offset!r:.80}, not a number.")
        outer = layer.read(".weight.nested_absmax", [np.float32], [-(-count // block)])
        # A table, a factor and an offset are more than two grids can hold; float32 holds them all.
        return table[codes] * outer.repeat(min(block, count))[:count] + np.float32(offset)


def _shape(state: Options) -> tuple[int, ...]:
    shape = state.get("shape")
    sizes = shape if isinstance(shape, list) else []
    if len(sizes) < 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"its quant_state gives the shape {shape!r:.80}, which is not a matrix's.")
    return tuple(sizes)


def _codes(layer: Layer, rows: int, inputs: int) -> np.ndarray:
    """The bytes may be labelled as any type. Each holds its earlier code in the high half."""
    data = layer.entry(".weight").read().reshape(-1).view(np.uint8)
    if len(data) != bitstream.stream_bytes(rows * inputs, 4):
        raise ValueError(f"its {len(data)} bytes are not {rows} x {inputs} codes. {DISAGREE}")
    stream = in_place(lambda pairs: pairs << 4 | pairs >> 4, data, 2)
    if inputs % 2 == 0:
        return stream
    return bitstream.pack(bitstream.unpack(stream, 4, rows * inputs).reshape(rows, inputs), 4)


def _read_int8(layer: Layer) -> PlainTensor:
    if ".weight_format" in layer and (layout := layer.read(".weight_format", [np.uint8], [])):
        raise not_read(f"bitsandbytes' tiled int8 layout (weight_format={layout})")
    shape, scheme = layer.shape(".weight", 2), Scheme.parse("int8-channel")
    codes = layer.read(".weight", [np.int8]).view(np.uint8)
    codes ^= 0x80
    scale = layer.grid(".SCB", scheme.tile, shape).astype(np.float32) / 127
    return PlainTensor(scheme, shape, {"codes": codes, "scale": scale})
