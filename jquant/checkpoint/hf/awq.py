"""AWQ in its "gemm" layout."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jquant.checkpoint.hf.gptq import group_tile
from jquant.checkpoint.hf.integers import integer_tensor
from jquant.checkpoint.hf.layer import Layer, Method, not_read
from jquant.checkpoint.rows import by_rows, in_place, read_transposed
from jquant.checkpoint.safetensors_files import Entry
from jquant.formats import bitstream
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import grid_shape
from jquant.formats.spec import FLOAT_DTYPES
from jquant.utils.options import Options

# Where each of a word's eight outputs lies in it.
_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.int32)[:, None]
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
# The other two name kernels, which repack this layout as they load it.
_GEMM = "gemm", "exllama", "ipex"
# AWQ divides the result of an MLP's activation by `scales`, if no linear layer can take that over.
_ACTIVATION = re.compile(r"(.+)\.(?:act|act_fn|activation_fn|gelu_impl)\.scales")
_NEXT_LAYERS = "c_proj", "dense_4h_to_h", "down_proj", "fc_out", "fc2"


class Awq(Method):
    MARKS = (".qweight", ".qzeros")
    PARTS = (".scales", ".weight", ".g_idx")

    def __init__(self, fields: Mapping[str, Any]) -> None:
        options = Options({_OLD_KEYS.get(key, key): value for key, value in fields.items()})
        for key in "version", "format", "checkpoint_format":
            layout = str(options.get(key, "gemm")).lower().removeprefix("awqlinearversion.")
            if layout not in _GEMM:
                raise not_read(f"AWQ's {layout!r} layout, only 'gemm'")
        if options.get("backend") == "llm-awq":
            raise not_read("AWQ's 'llm-awq' layout, only 'gemm'")
        if (bits := options.size("bits", 4)) != 4:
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


def take_divisors(layers: Collection[str], entries: dict[str, Entry]) -> dict[str, Layer]:
    """Takes out each activation's `scales`, by the name of the layer whose inputs they divide."""
    found = {}
    for match in filter(None, map(_ACTIVATION.fullmatch, list(entries))):
        following = [name for leaf in _NEXT_LAYERS if (name := f"{match[1]}.{leaf}") in layers]
        if len(following) == 1 and following[0] not in found:
            found[following[0]] = Layer(match[0], {"": entries.pop(match[0])})
    return found


def with_divided_inputs(tensor: PlainTensor, divisors: Layer) -> PlainTensor:
    values = divisors.read("", FLOAT_DTYPES, (1, tensor.shape[-1])).astype(np.float32)
    if not (np.isfinite(values) & (np.abs(values) > 1e-38)).all():
        raise ValueError(
            f"{divisors.name!r} holds zero, NaN or infinity. Quantize the model again."
        )
    if (values == 1).all():
        return tensor
    return dataclasses.replace(tensor, parts={**tensor.parts, "input_scale": 1 / values})


def _nibbles(words: np.ndarray) -> np.ndarray:
    """Words [out / 8, n] to codes [out / 8, 8, n]."""
    return (np.ascontiguousarray(words)[:, None] >> _SHIFTS).astype(np.uint8) & 15


def _streams(words: np.ndarray) -> np.ndarray:
    """Each row of words becomes the bit streams of its eight outputs."""
    return bitstream.pack(_nibbles(words), 4).reshape(len(words), -1).view(np.int32)
