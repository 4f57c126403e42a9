"""Opens a checkpoint, in any format, as a lazy mapping from names to float and packed tensors."""

import dataclasses
import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jquant.architectures.tensors import is_conv1d
from jquant.checkpoint import atomic, safetensors_files
from jquant.checkpoint.companions import CONFIG, companions
from jquant.checkpoint.gguf import container
from jquant.checkpoint.gguf.reader import GgufFile
from jquant.checkpoint.header import FORMAT_VERSION, check_fields, read_header
from jquant.checkpoint.hf import reader as hf
from jquant.checkpoint.hf import rounding
from jquant.checkpoint.hf.settings import method_name, with_settings
from jquant.formats.activations import CacheRounding, read_cache
from jquant.formats.plain import PlainTensor, Readers, Tensor
from jquant.formats.spec import GRIDS
from jquant.utils.errors import naming
from jquant.utils.textfiles import is_present, read_bytes, read_json

QUANTIZATION_CONFIG = {"quant_method": "jquant", "format_version": FORMAT_VERSION}
# Stands under a packed weight's name. Its shape makes a loader that knows no better fail.
MARKER = np.zeros(0, np.uint8)


class Checkpoint(Mapping[str, Tensor]):
    """A folder, a safetensors file or a GGUF file. A tensor is read when it is asked for.

    Another library's checkpoint looks as it would once converted to jquant's own format. If
    `rounded`, that includes the rounding that it asks for, of activations and of the KV cache.

    Attributes:
        config: The model's config.json, or an empty dict.
        origin: `"gguf"`, or the `quant_method` in the file; None if it names none.
        tree: How `jquant.save` nested the tensors, or None.
        entries: Where each array lies, if the files hold floats or jquant's own format.
    """

    def __init__(self, path: str | os.PathLike[str], rounded: bool = False) -> None:
        self.path = Path(path).expanduser()
        atomic.real_path(self.path)  # Raises at a loop of links.
        self.config: dict[str, Any] = {}
        self.origin: str | None = None
        self.tree: Any = None
        self.entries: dict[str, safetensors_files.Entry] = {}
        self._folder = self.path if self.path.is_dir() else self.path.parent
        self._gguf: GgufFile | None = None
        self._listed: list[str] = []
        file = gguf_file(self.path)
        self._readers = self._open_safetensors() if file is None else self._open_gguf(file)
        self._roundings: dict[str, rounding.Rounding] = {}
        if rounded:
            with naming(self.path):
                self._adopt_roundings()

    def __getitem__(self, name: str) -> Tensor:
        with naming(f"{self.path}, tensor {name!r}"):
            tensor = self._readers[name]()
            tensor = tensor if self.origin in (None, "jquant") else self._imported(name, tensor)
            if name in self._roundings and isinstance(tensor, PlainTensor):
                return rounding.with_rounding(tensor, *self._roundings[name])
            return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    @property
    def activations(self) -> dict[str, dict[str, Any]]:
        """By layer, how the file asks for activations to be rounded, where they are not."""
        return (self.config.get("quantization_config") or {}).get("activations", {})

    @property
    def kv_cache(self) -> CacheRounding | None:
        return stored_cache(self.config.get("quantization_config") or {})

    def files(self) -> dict[str, bytes]:
        """The model's config.json and its tokenizer's files, by name."""
        files = companions(self._folder)
        if self._gguf:
            with naming(self.path):
                files = self._gguf.tokenizer_files(beside=files)
        return {CONFIG: json.dumps(self.config, indent=2).encode(), **files}

    def listed_files(self) -> dict[str, bytes]:
        """All that jquant saved with the weights, which a save in their place would replace."""
        present = (name for name in self._listed if (self._folder / name).is_file())
        return {name: read_bytes(self._folder / name) for name in present}

    def _adopt_roundings(self) -> None:
        if not (notes := self.activations) and self.origin != "jquant":
            raise ValueError(
                "it asks for no rounding of activations. Leave out activations=True, or give a "
                "config whose rules have 'activations'."
            )
        self._roundings = rounding.layer_roundings(notes, self)
        entry = self.config["quantization_config"]
        entry.pop("activations", None)
        self.entries = {k: v for k, v in self.entries.items() if k not in self._roundings}
        if cache := rounding.cache_rounding(notes):
            entry["kv_cache"] = cache.to_dict()

    def _open_gguf(self, file: Path) -> Readers:
        with naming(file):
            self._gguf, self.origin = GgufFile(file), "gguf"
        self.config = self._gguf.config
        if self._gguf.quantized:
            self.config["quantization_config"] = dict(QUANTIZATION_CONFIG)
        return self._gguf.readers

    def _open_safetensors(self) -> Readers:
        entries, metadata = safetensors_files.scan(hf.weights_in(self.path))
        with naming(self.path):
            header = read_header(metadata)
        self.tree, self._listed = header.get("tree"), list(header.get("files", ()))
        if self.tree is None or self.path.is_dir():
            self.config = read_config(self._folder)
        fields = self.config.get("quantization_config")
        self.origin = None if fields is None else method_name(fields)
        with naming(self.path):
            if self.origin in (None, "jquant"):
                if "jquant" not in metadata:
                    hf.check_unquantized(entries)
                self.entries = entries
                return native_readers(entries)
            readers, activations = hf.import_tensors(self.config, entries)
        kept = {"activations": activations} if activations else {}
        self.config["quantization_config"] = QUANTIZATION_CONFIG | kept
        return readers

    def _imported(self, name: str, tensor: Tensor) -> Tensor:
        """Checks a foreign tensor's scales, and turns it the way the float model holds it."""
        packed = isinstance(tensor, PlainTensor)
        for part, values in tensor.parts.items() if isinstance(tensor, PlainTensor) else ():
            if part in GRIDS and not np.isfinite(values).all():
                raise ValueError(f"its {part} holds NaN or infinity. Quantize the model again.")
        if not (packed or self._gguf) or not is_conv1d(self.config, name):
            return tensor
        if isinstance(tensor, PlainTensor):
            return dataclasses.replace(tensor, transposed=False)
        return tensor.T


def needs_torch(path: Path) -> bool:
    """Whether the weights can only be in torch's own files, which are pickles."""
    if not path.is_dir():
        return path.suffix in (".bin", ".pt", ".pth", ".ckpt") and gguf_file(path) is None
    return not any(path.glob("*.safetensors*")) and any(path.glob("pytorch_model*"))


def gguf_file(path: Path) -> Path | None:
    """The GGUF file that holds a checkpoint, if one does. In a folder, safetensors come first."""
    if (path / safetensors_files.SINGLE).exists() or (path / safetensors_files.INDEX).exists():
        return None
    return container.find(path)


def read_config(folder: Path) -> dict[str, Any]:
    """A folder's config.json, if jquant can read the weights that it describes."""
    config = read_json(folder / CONFIG) if is_present(folder / CONFIG) else {}
    config = with_settings(config, folder)
    with naming(folder / CONFIG):
        check_quantization_config(config.get("quantization_config"))
    return config


def check_quantization_config(fields: object) -> None:
    if isinstance(fields, dict) and fields.get("quant_method") == "jquant":
        check_fields(fields, [*QUANTIZATION_CONFIG, "activations", "kv_cache"])
        stored_cache(fields)
        layers = fields.get("activations", {})
        if not isinstance(layers, dict) or not all(isinstance(v, dict) for v in layers.values()):
            raise ValueError(f"activations must map layers to objects, not {layers!r:.80}.")
    elif fields is not None:
        hf.method_for(fields)


def stored_cache(fields: Mapping[str, Any]) -> CacheRounding | None:
    """The KV cache that jquant's `quantization_config` describes."""
    return read_cache(fields.get("kv_cache"))


def native_readers(entries: Mapping[str, safetensors_files.Entry]) -> Readers:
    def read(parts: Mapping[str, safetensors_files.Entry]) -> PlainTensor:
        return PlainTensor.from_arrays({name: entry.read() for name, entry in parts.items()})

    owners = _parts_by_owner(entries)
    taken = {f"{name}.{part}" for name, parts in owners.items() for part in parts}
    return {
        name: functools.partial(read, owners[name]) if name in owners else entry.read
        for name, entry in entries.items()
        if name not in taken
    }


def _parts_by_owner(
    entries: Mapping[str, safetensors_files.Entry],
) -> dict[str, dict[str, safetensors_files.Entry]]:
    parts: dict[str, dict[str, safetensors_files.Entry]] = defaultdict(dict)
    for name, entry in entries.items():
        owner, _, part = name.rpartition(".")
        marker = entries.get(owner)
        if marker and (marker.shape, marker.dtype) == (MARKER.shape, MARKER.dtype):
            parts[owner][part] = entry
    return dict(parts)
