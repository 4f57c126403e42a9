"""One quantized layer of a foreign checkpoint, and what a method must say about it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from jquant.checkpoint.safetensors_files import Entry
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Tile, grid_shape
from jquant.formats.spec import FLOAT_DTYPES
from jquant.utils import limits, patterns

DISAGREE = "The config and the tensors disagree; fetch both from the same source."
# How the names end of tensors that only a quantized layer has.
TELLTALES = (
    ".qweight",
    ".weight_packed",
    ".weight_scale",
    ".weight_scale_inv",
    ".SCB",
    ".weight.absmax",
    "_proj_blocks",
    "_proj.biases",
)


class Layer:
    """The tensors under one layer's name, by their suffixes. Remembers which were asked for."""

    def __init__(self, name: str, entries: Mapping[str, Entry]) -> None:
        self.name = name
        self.entries = entries
        self._used: set[str] = set()

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.entries

    def entry(self, suffix: str) -> Entry:
        if suffix not in self:
            raise ValueError(
                f"{self.name + suffix!r} is missing, though the config implies it. {DISAGREE}"
            )
        self._used.add(suffix)
        return self.entries[suffix]

    def shape(self, suffix: str, rank: int) -> tuple[int, ...]:
        shape = self.entry(suffix).shape
        if len(shape) != rank or 0 in shape:
            raise ValueError(
                f"{self.name + suffix!r} has shape {list(shape)}, but the config implies {rank} "
                f"axes, none empty. {DISAGREE}"
            )
        return shape

    def read(
        self, suffix: str, dtypes: Collection[DTypeLike], shape: Sequence[int] | None = None
    ) -> np.ndarray:
        return self.checked(suffix, dtypes, shape).read()

    def checked(
        self, suffix: str, dtypes: Collection[DTypeLike], shape: Sequence[int] | None = None
    ) -> Entry:
        """The tensor, if it has one of the types and the shape. Axes of length 1 do not count."""
        entry = self.entry(suffix)
        shape = entry.shape if shape is None else shape
        if entry.dtype not in dtypes or _squeezed(entry.shape) != _squeezed(shape):
            raise ValueError(
                f"{self.name + suffix!r} is {entry.dtype}{list(entry.shape)}, but the config "
                f"implies {list(shape)} in {' or '.join(np.dtype(d).name for d in dtypes)}. "
                f"{DISAGREE}"
            )
        return entry._replace(shape=tuple(shape))

    def grid(
        self,
        suffix: str,
        tile: Tile,
        shape: Sequence[int],
        dtypes: Collection[DTypeLike] = FLOAT_DTYPES,
    ) -> np.ndarray:
        """A tensor [out tiles, in tiles], for a weight of `shape` [out, in]."""
        return self.read(suffix, dtypes, grid_shape(tile, shape[1], shape[0])[::-1])

    def check_all_used(self) -> None:
        if unused := sorted(self.entries.keys() - self._used):
            raise ValueError(
                f"the config leaves no place for {self.name + unused[0]!r}. {DISAGREE}"
            )


class Method:
    """Reads one `quant_method`. A subclass is built from the `quantization_config`, and checks it.

    Attributes:
        MARKS: Suffixes of the tensors that only a quantized layer has.
        PARTS: Suffixes of its other tensors.
        WEIGHT: The suffix of the float weight's name.
        STATIC_SCALES: Suffixes of the small tensors that serve to round activations.
    """

    MARKS: ClassVar[tuple[str, ...]]
    PARTS: ClassVar[tuple[str, ...]] = (".weight",)
    WEIGHT: ClassVar[str] = ".weight"
    STATIC_SCALES: ClassVar[tuple[str, ...]] = ()

    def __init__(self, fields: Mapping[str, Any]) -> None:
        pass

    def read(self, layer: Layer) -> PlainTensor:
        raise NotImplementedError

    def activations(self, layer: str) -> str | None:
        """How the checkpoint asks for a layer's activations to be rounded, in words."""
        return None

    def cache(self) -> str | None:
        """How it asks for the KV cache to be rounded, in words."""
        return None


def not_read(what: str) -> ValueError:
    return ValueError(
        f"jquant does not read {what}. Use another export of this model, or quantize the float "
        "model with 'jquant quantize'."
    )


def check_patterns(listed: Collection[str]) -> None:
    limits.check(len(listed), limits.RULES, "patterns")
    for pattern in listed:
        patterns.check(pattern)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
