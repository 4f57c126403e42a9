"""Opens a checkpoint as a lazy mapping from names to float arrays and packed tensors."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jquant.checkpoint import shards
from jquant.checkpoint.plain import PlainTensor
from jquant.errors import check_choice, naming
from jquant.textfiles import parse_json, read_json

FORMAT_VERSION = 1
CONFIG = "config.json"
# Stands under a packed weight's name. Its shape makes a loader that knows no better fail.
MARKER = np.zeros(0, np.uint8)

Tensor = np.ndarray | PlainTensor


class Checkpoint(Mapping[str, Tensor]):
    """A folder or a safetensors file. Headers are checked now; a tensor is read when asked for.

    Attributes:
        config: The folder's config.json, or an empty dict.
        tree: How `jquant.save` nested the tensors, or None.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config = read_json(self.path / CONFIG) if (self.path / CONFIG).exists() else {}
        with naming(self.path / CONFIG):
            check_quantization_config(self.config.get("quantization_config"))
        entries, metadata = shards.scan(self.path)
        with naming(self.path):
            self.tree = _read_header(metadata.get("jquant"))
        self._parts = _parts_by_owner(entries)
        taken = {f"{name}.{part}" for name, parts in self._parts.items() for part in parts}
        self._entries = {name: entry for name, entry in entries.items() if name not in taken}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._parts:
            return self._entries[name].read()
        with naming(f"{self.path}, tensor {name!r}"):
            return PlainTensor.from_arrays({k: e.read() for k, e in self._parts[name].items()})

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def check_quantization_config(fields: object) -> None:
    if fields is None:
        return
    method = fields.get("quant_method") if isinstance(fields, dict) else fields
    if not isinstance(fields, dict) or method != "jquant":
        raise ValueError(
            f"the model was quantized with {method!r}, which jquant does not read. "
            "Start from the float model."
        )
    _check_fields(fields, ["quant_method", "format_version"])


def _read_header(text: str | None) -> Any:
    if text is None:
        return None
    header = parse_json(text)
    _check_fields(header, ["format_version", "tree"])
    return header.get("tree")


def _check_fields(fields: dict[str, Any], known: list[str]) -> None:
    version = fields.get("format_version")
    if type(version) is not int or version != FORMAT_VERSION:
        raise ValueError(
            f"its format_version is {version!r}, but this jquant reads version {FORMAT_VERSION}. "
            "Upgrade jquant."
        )
    for key in fields:
        check_choice("field", key, known)


def _parts_by_owner(entries: Mapping[str, shards.Entry]) -> dict[str, dict[str, shards.Entry]]:
    parts: dict[str, dict[str, shards.Entry]] = defaultdict(dict)
    for name, entry in entries.items():
        owner, _, part = name.rpartition(".")
        marker = entries.get(owner)
        if marker and (marker.shape, marker.dtype) == (MARKER.shape, MARKER.dtype):
            parts[owner][part] = entry
    return dict(parts)
