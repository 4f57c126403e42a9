"""The packed weights of a jquant folder, of which transformers reads only the markers."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch_bridge.versions  # noqa: F401

# isort: split
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from jquant.checkpoint import safetensors_files
from jquant.checkpoint.reader import Checkpoint
from jquant.formats.spec import PARTS
from jquant.utils.errors import naming
from torch_bridge.holder import is_marker
from torch_bridge.packed import Packed
from torch_bridge.tensor import QuantTensor

# The names of a packed weight's parts, before transformers renames them and after.
PART = rf"\.(weight|experts\.\w+_proj)\.(spec|{'|'.join(PARTS)})$"


class Stored(ConversionOps):
    """Gives a packed tensor for each marker, before transformers stacks, joins or turns them.

    Attributes:
        nbytes: What the packed weights take, by the parameter that they go into.
    """

    def __init__(self, folder: Path, model: PreTrainedModel) -> None:
        self._folder, self._checkpoint, self._model = folder, Checkpoint(folder), model
        self._entries = safetensors_files.scan(folder)[0]
        # The names in the file, by parameter and by the converter's pattern, in order of arrival.
        self._names: dict[tuple[str, str | None], list[str]] = defaultdict(list)
        self._packed: dict[str, Packed] = {}
        self.nbytes: dict[str, int] = defaultdict(int)

    def __deepcopy__(self, memo: dict) -> "Stored":
        """transformers copies a converter, with its operations, for each tensor."""
        return self

    def follow(self, transforms: Sequence[Any]) -> None:
        """Reads the weights, finds where each will go, and joins the converters on its way."""
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        state, prefix, found = self._model.state_dict(), self._model.base_model_prefix, set[str]()
        for name in sorted(self._checkpoint, key=dot_natural_key):
            key, pattern = rename_source_key(name, renamings, converters, prefix, state)
            if key not in state and name in state:
                key, pattern = name, None
            targets = by_pattern[pattern].target_patterns if pattern else [key]
            found.update(key.replace(targets[0], target) for target in targets)
            if f"{name}.spec" in self._entries:
                self._packed[name] = Packed.from_plain(self._checkpoint[name])  # type: ignore[arg-type]
                self._names[key, pattern].append(name)
                self.nbytes[key] += self._packed[name].nbytes
                if pattern and self not in (operations := by_pattern[pattern].operations):
                    by_pattern[pattern].operations = [self, *operations]
        with naming(self._folder):
            _check_complete(self._checkpoint, found, self._model)

    def convert(  # type: ignore[override]
        self, tensors: dict[str, list[Tensor]], full_layer_name: str, **_: Any
    ) -> dict[str, list[Tensor]]:
        return {
            pattern: [self.unmarked(full_layer_name, tensor, pattern) for tensor in listed]
            for pattern, listed in tensors.items()
        }

    def unmarked(self, key: str, tensor: Tensor, pattern: str | None = None) -> Tensor:
        if not (is_marker(tensor) and (names := self._names.get((key, pattern)))):
            return tensor
        return QuantTensor(self._packed.pop(names.pop(0)).to(tensor.device, tensor.dtype))


def _check_complete(names: Collection[str], keys: Collection[str], model: PreTrainedModel) -> None:
    """transformers would fill a missing weight at random, which suits only a new head."""
    if orphans := sorted(name for name in names if re.search(PART, name)):
        raise ValueError(f"the checkpoint has {orphans[0]!r} without its weight; it is incomplete.")
    if type(model).__name__ not in (model.config.architectures or ()):
        return
    ties = model.all_tied_weights_keys
    found = {ties.get(key, key) for key in keys}
    optional = model._keys_to_ignore_on_load_missing or ()
    for key, _ in model.named_parameters():
        if ties.get(key, key) not in found and not any(re.search(p, key) for p in optional):
            raise ValueError(f"the checkpoint lacks {key!r}; it is incomplete.")
