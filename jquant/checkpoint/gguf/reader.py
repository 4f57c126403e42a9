"""A GGUF file as the Hugging Face folder that it was made from."""

import functools
import warnings
from pathlib import Path

import numpy as np

from jquant.architectures.registry import GGUF_FAMILIES
from jquant.checkpoint.gguf import container, tokenizer
from jquant.checkpoint.gguf.config import ROPE_FACTORS, own_keys, to_config
from jquant.checkpoint.gguf.names import from_gguf, head_count_key, paired_rows
from jquant.formats.plain import Readers, Tensor
from jquant.utils.options import Options


class GgufFile:
    """Reads a file's header now, and a tensor when asked for.

    Attributes:
        config: As a config.json.
        quantized: Whether any tensor is packed.
        readers: By the float model's `state_dict` names.
    """

    def __init__(self, path: Path) -> None:
        self._metadata, self._stored = container.scan(path)
        self._family = GGUF_FAMILIES.get(str(self._metadata.get("general.architecture")))
        has_config = self._family is not None and self._family.read is not None
        factors = self._stored.pop(ROPE_FACTORS, None) if has_config else None
        table = self._stored.get("token_embd.weight")
        self.config = to_config(
            self._metadata,
            self._stored,
            table.entry.shape[0] if table else None,
            factors.entry.read().tolist() if factors else None,
        )
        self.quantized = any(stored.kind for stored in self._stored.values())
        self.readers = self._readers()

    def tokenizer_files(self, beside: dict[str, bytes]) -> dict[str, bytes]:
        """Those of the file itself; or else those `beside` it, with what it adds to them."""
        return tokenizer.to_files(self._metadata, beside)

    def _readers(self) -> Readers:
        family = self._family
        names = {name: from_gguf(family, name) if family else None for name in self._stored}
        if unknown := [name for name, renamed in names.items() if renamed is None]:
            warnings.warn(
                f"{len(unknown)} tensors of this {self.config['model_type']!r} model, such as "
                f"{unknown[0]!r}, keep their GGUF names and order of rows: jquant knows no "
                "state_dict names for them.",
                stacklevel=2,
            )
        return {new or name: functools.partial(self._read, name) for name, new in names.items()}

    def _read(self, name: str) -> Tensor:
        (entry, kind), family = self._stored[name], self._family
        if family and (key := head_count_key(family, name)):
            keys = Options(own_keys(self._metadata))
            heads = keys.size(key, keys.size("attention.head_count"))
            data = entry.read()[np.argsort(paired_rows(entry.shape[0], heads))]
            return data if kind is None else kind.read(data)
        if kind is not None:
            return kind.read(entry)
        shifted = family and family.gguf.norms_plus_one and name.endswith("norm.weight")
        return entry.read() - 1 if shifted else entry.read()
