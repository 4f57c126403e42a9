"""A GGUF file as the Hugging Face folder that it was made from."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jquant.checkpoint.experts import with_stacks
from jquant.checkpoint.gguf import container, tokenizer
from jquant.checkpoint.gguf.config import ROPE_TENSORS, family_in, own_keys, to_config
from jquant.checkpoint.gguf.names import from_gguf, head_count_key, paired_rows
from jquant.formats.plain import PlainTensor, Readers, Tensor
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
        self._family = family_in(self._metadata)
        has_config = self._family is not None and self._family.read is not None
        present = [name for name in ROPE_TENSORS if has_config and name in self._stored]
        factors = {name: self._stored.pop(name).entry.read().tolist() for name in present}
        table = self._stored.get("token_embd.weight")
        rows = table.entry.shape[0] if table else None
        self.config = to_config(self._metadata, self._stored, rows, factors)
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
        readers = {new or name: functools.partial(self._read, name) for name, new in names.items()}
        if family is None or not family.has("ffn_down_exps") or not self._gates_are_as_ups():
            return readers
        stacks = with_stacks(readers, family.interleaved, np.asarray)
        return {name: functools.partial(_whole, read) for name, read in stacks.items()}

    def _gates_are_as_ups(self) -> bool:
        """Whether each layer's have one type. If not, no one stack holds both packed."""
        ups = {
            name: self._stored.get(name.replace("_gate_exps.", "_up_exps."))
            for name in self._stored
        }
        return all(up is None or up.kind is self._stored[name].kind for name, up in ups.items())

    def _read(self, name: str) -> Tensor:
        (entry, kind), family = self._stored[name], self._family
        if family and (key := head_count_key(family, name)):
            keys = Options(own_keys(self._metadata))
            heads = keys.size(key, keys.size("attention.head_count"))
            data = entry.read()[np.argsort(paired_rows(entry.shape[0], heads))]
            return data if kind is None else kind.read(data)
        if kind is not None:
            return kind.read(entry)
        shifted = family and family.norm_offset and name.endswith("norm.weight")
        return entry.read() - 1 if shifted else entry.read()


def _whole(read: Callable[[], Any]) -> Tensor:
    tensor = read()
    return tensor if isinstance(tensor, PlainTensor) else np.asarray(tensor)
