"""A checkpoint of any kind, as torch's tensors."""

import functools
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jquant.checkpoint import hub
from jquant.checkpoint.companions import CONFIG, companions
from jquant.checkpoint.reader import Checkpoint, needs_torch, read_config
from jquant.checkpoint.safetensors_files import check_fetched, read_index
from jquant.formats.plain import PlainTensor
from jquant.utils.errors import naming
from torch_bridge.arrays import from_numpy, to_numpy, torch_dtype
from torch_bridge.holder import is_marker
from torch_bridge.packed import Packed
from torch_bridge.tensor import QuantTensor

_SINGLE, _INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"


class Source:
    """All that `Checkpoint` reads, and torch's own files. Tensors are read when asked for.

    Attributes:
        config: The model's config.json, or an empty dict.
        files: The tokenizer's files and the like, by name.
        is_tree: Whether `jquant.save` wrote it, so that its names are Flax's.
    """

    def __init__(self, source: hub.Source, rounded: bool = False) -> None:
        self.path = hub.weights_path(source)
        if hub.lacks_weights(source, self.path):
            self.path = hub.download(source, [_INDEX, "pytorch_model*.bin"])
        self._tensors: Mapping[str, Any]
        if needs_torch(self.path) and self.path.is_file():
            self._open_pickles(self.path.parent, [self.path])
        elif needs_torch(self.path) and (pickles := _pickles_in(self.path)):
            self._open_pickles(self.path, pickles)
        else:
            self._tensors = checkpoint = Checkpoint(self.path, rounded)
            self.config, self.files = checkpoint.config, checkpoint.files()
            self.is_tree = checkpoint.tree is not None
            del self.files[CONFIG]
        if rounded and not isinstance(self._tensors, Checkpoint):
            raise ValueError(f"{self.path} asks for no rounding. Leave out activations=True.")

    def names(self) -> list[str]:
        return list(self._tensors)

    def read(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        if isinstance(tensor, PlainTensor):
            return QuantTensor(Packed.from_plain(tensor))
        return tensor if isinstance(tensor, Tensor) else from_numpy(tensor)

    def widest_dtype(self) -> torch.dtype:
        """The type that holds every float tensor without loss."""
        dtypes = {tensor.dtype for tensor in self._tensors.values()}
        dtypes = {d if isinstance(d, torch.dtype) else torch_dtype(d) for d in dtypes}
        floats = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
        return functools.reduce(torch.promote_types, floats or [torch.float32])

    def _open_pickles(self, folder: Path, pickles: list[Path]) -> None:
        self._tensors = {name: t for file in pickles for name, t in _unpickle(file).items()}
        self.config, self.files, self.is_tree = read_config(folder), companions(folder), False


def _pickles_in(folder: Path) -> list[Path]:
    if not (folder / _INDEX).exists():
        return [folder / _SINGLE] if (folder / _SINGLE).exists() else []
    return [folder / file for file in sorted(set(read_index(folder / _INDEX).values()))]


def _unpickle(file: Path) -> dict[str, Tensor]:
    check_fetched(file)
    with open(file, "rb") as stream:
        start = stream.read(2)
    try:
        state = torch.load(file, "cpu", weights_only=True, mmap=start.startswith(b"PK"))
    except pickle.UnpicklingError:
        raise ValueError(
            f"{file} is damaged, or holds objects other than tensors, whose code jquant will not "
            "run. Save it again with torch.save(model.state_dict(), ...)."
        ) from None
    except (RuntimeError, EOFError, LookupError, OSError) as error:
        raise OSError(f"{file} is truncated or damaged ({error}). Fetch it again.") from None
    if not isinstance(state, dict) or not all(isinstance(t, Tensor) for t in state.values()):
        found = list(state) if isinstance(state, dict) else type(state).__name__
        raise ValueError(
            f"{file} holds {found!s:.80}, not a dict of tensors. Save it again with "
            "torch.save(model.state_dict(), ...)."
        )
    return _gathered(state)


def _gathered(state: dict[str, Tensor]) -> dict[str, Any]:
    """A quantized model's `state_dict`, with each weight's parts as one tensor again."""
    for key in [key for key, t in state.items() if is_marker(t) and f"{key}.spec" in state]:
        names = [name for name in state if name.startswith(f"{key}.")]
        parts = {name.removeprefix(f"{key}."): to_numpy(state.pop(name)) for name in names}
        with naming(key):
            state[key] = PlainTensor.from_arrays(parts)  # type: ignore[assignment]
    return state
