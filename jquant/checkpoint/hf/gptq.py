"""GPTQ, as AutoGPTQ and GPTQModel write it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jquant.checkpoint.hf.integers import as_stream, integer_tensor, unpack_words, word_count
from jquant.checkpoint.hf.layer import Layer, Method, check_patterns, not_read
from jquant.checkpoint.rows import read_transposed
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Tile, grid_shape
from jquant.formats.spec import FLOAT_DTYPES
from jquant.utils import patterns
from jquant.utils.options import Options

_VERSIONS = {"gptq": 1, "gptq_v2": 2}


class _Settings(NamedTuple):
    bits: int
    tile: Tile
    symmetric: bool


class Gptq(Method):
    MARKS = (".qweight", ".qzeros", ".g_idx")
    PARTS = (".scales", ".weight")

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._version = _version(Options(fields))
        self._settings = _settings(fields)
        rules = fields.get("dynamic") or {}
        if not isinstance(rules, dict) or not all(isinstance(r, dict) for r in rules.values()):
            raise ValueError(f"dynamic must map patterns to settings, not {rules!r:.80}.")
        usual = {key: fields.get(key) for key in ("bits", "group_size", "sym")}
        # These are checked as they are used, since those of a float layer may say 16 bits.
        self._overrides = [(re.sub(r"^[+-]:", "", p), usual | rule) for p, rule in rules.items()]
        check_patterns([pattern for pattern, _ in self._overrides])

    def read(self, layer: Layer) -> PlainTensor:
        matches = (how for p, how in self._overrides if patterns.fits(p, layer.name, "match"))
        bits, tile, symmetric = next(map(_settings, matches), self._settings)
        rows, outputs = layer.shape(".qweight", 2)
        groups = layer.read(".g_idx", [np.int32, np.int64]).ravel() if ".g_idx" in layer else None
        inputs = rows * 32 // bits if groups is None else len(groups)
        words = word_count(inputs, bits), outputs
        codes = as_stream(
            read_transposed(layer.checked(".qweight", [np.int32], words)), bits, inputs
        )
        count, _ = grid_shape(tile, inputs, outputs)
        zeros = layer.read(".qzeros", [np.int32], (count, word_count(outputs, bits)))
        parts = {
            "codes": codes,
            "scale": layer.read(".scales", FLOAT_DTYPES, (count, outputs)).T,
            "zero": self._zero_points(zeros, bits, outputs).T,
        }
        return integer_tensor(
            bits, tile, (outputs, inputs), parts, symmetric=symmetric, groups=groups
        )

    def _zero_points(self, words: np.ndarray, bits: int, outputs: int) -> np.ndarray:
        if self._version == 2:
            return unpack_words(words, bits, outputs)
        if bits == 3:
            return (unpack_words(words, bits, outputs) + 1) % 8
        # The writer took 1 from every field of a word at once, so a 0 borrowed from its neighbour.
        ones = np.uint32((2**32 - 1) // (2**bits - 1))
        return unpack_words(words.view(np.uint32) + ones, bits, outputs)


def group_tile(options: Options) -> Tile:
    return None if options.get("group_size") == -1 else options.size("group_size", 128), 1


def _version(options: Options) -> int:
    layouts = [
        str(name).lower() for key in ("checkpoint_format", "format") if (name := options.get(key))
    ]
    for layout in layouts + ["marlin"] * bool(options.get("is_marlin_format")):
        if layout not in _VERSIONS:
            raise not_read(f"GPTQ's {layout!r} layout (Marlin, BitBLAS and the like)")
    for key, usual in ("pack_dtype", "int32"), ("rotation", None), ("adapter", None):
        if (value := options.get(key) or usual) not in (usual, f"torch.{usual}"):
            raise not_read(f"GPTQ with {key}={value!r:.80}")
    return _VERSIONS[layouts[0]] if layouts else 1


def _settings(fields: Mapping[str, Any]) -> _Settings:
    options = Options(fields)
    if (bits := options.size("bits")) not in (2, 3, 4, 8):
        raise not_read(f"GPTQ with bits={bits}, only with 2, 3, 4 or 8")
    return _Settings(bits, group_tile(options), options.flag("sym", False))
