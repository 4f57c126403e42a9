"""AWQ in its "gemm" layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jquant.checkpoint.hf.gptq import group_tile
from jquant.checkpoint.hf.integers import integer_tensor
from jquant.checkpoint.hf.layer import Layer, Method, not_read
from jquant.checkpoint.rows import by_rows, in_place, read_transposed
from jquant.formats import bitstream
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import grid_shape
from jquant.formats.spec import FLOAT_DTYPES
from jquant.utils.options import Options

# Where each of a word's eight outputs lies in it.
_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.int32)[:, None]


class Awq(Method):
    MARKS = (".qweight", ".qzeros")
    PARTS = (".scales", ".weight", ".g_idx")

    def __init__(self, fields: Mapping[str, Any]) -> None:
        options = Options(fields)
        for key in "version", "format", "checkpoint_format":
            if (layout := str(options.get(key, "gemm")).lower()) != "gemm":
                raise not_read(f"AWQ's {layout!r} layout, only 'gemm'")
        if options.get("backend") == "llm-awq":
            raise not_read("AWQ's 'llm-awq' layout, only 'gemm'")
        if (bits := options.size("bits")) != 4:
            raise not_read(f"AWQ with bits={bits}, only with 4")
        self._tile, self._symmetric = group_tile(options), not options.flag("zero_point", True)

    def read(self, layer: Layer) -> PlainTensor:
        inputs, words = layer.shape(".qweight", 2)
        if inputs % 2:
            raise not_read(f"AWQ with an odd number of inputs, {inputs}")
        outputs = 8 * words
        count, _ = grid_shape(self._tile, inputs, outputs)
        codes = in_place(
            _streams, read_transposed(layer.checked(".qweight", [np.int32])), 8 * inputs
        )
        zeros = layer.read(".qzeros", [np.int32], (count, words))
        parts = {
            "codes": codes.view(np.uint8).reshape(outputs, -1),
            "scale": layer.read(".scales", FLOAT_DTYPES, (count, outputs)).T,
            "zero": by_rows(_nibbles, zeros.T, 8 * count).reshape(outputs, count),
        }
        return integer_tensor(4, self._tile, (outputs, inputs), parts, symmetric=self._symmetric)


def _nibbles(words: np.ndarray) -> np.ndarray:
    """Words [out / 8, n] to codes [out / 8, 8, n]."""
    return (np.ascontiguousarray(words)[:, None] >> _SHIFTS).astype(np.uint8) & 15


def _streams(words: np.ndarray) -> np.ndarray:
    """Each row of words becomes the bit streams of its eight outputs."""
    return bitstream.pack(_nibbles(words), 4).reshape(len(words), -1).view(np.int32)
