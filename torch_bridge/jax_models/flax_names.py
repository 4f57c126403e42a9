"""Where each of a torch model's tensors goes among Flax's variables, and in what order of axes."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from jquant.utils.errors import suggest
from torch_bridge.conversion import is_transposed, kind_of
from torch_bridge.holder import Holder
from torch_bridge.packed import Packed

Rename = Mapping[str, str] | Callable[[str], str] | None

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_STATISTICS = {"running_mean": "mean", "running_var": "var"}


class Slot(NamedTuple):
    """One name of one tensor.

    Attributes:
        key: Its name in torch.
        name: Its dotted name in Flax, within `collection`, with a list's index as a word.
        axes: The axis of torch's tensor that each of Flax's is.
        flipped: The axes of torch's tensor that run backwards in Flax.
    """

    key: str
    module: nn.Module
    tensor: Tensor
    collection: str
    name: str
    axes: tuple[int, ...]
    flipped: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape[axis] for axis in self.axes)

    def to_flax(self) -> Tensor:
        return _turn(self.tensor.flip(self.flipped) if self.flipped else self.tensor, self.axes)

    def from_flax(self, value: Tensor) -> Tensor:
        value = _turn(value, tuple(map(self.axes.index, range(len(self.axes)))))
        return value.flip(self.flipped) if self.flipped else value


def slots_of(model: nn.Module, rename: Rename) -> list[list[Slot]]:
    """The slots of each tensor. Where it has several, an embedding's is the first."""
    slots = [
        _slot(path, module, leaf, tensor)
        for path, module in model.named_modules(remove_duplicate=False)
        for leaf, tensor in _tensors(module)
    ]
    names = _renamed([slot.name for slot in slots], rename)
    groups: dict[int, list[Slot]] = {}
    for slot, name in zip(slots, names, strict=True):
        # Flax's Sequential keeps its members in a list named `layers`.
        name = f"layers.{name}" if name[0].isdigit() else name
        groups.setdefault(id(slot.tensor), []).append(slot._replace(name=name))
    return [sorted(g, key=lambda s: kind_of(s.module) != "embedding") for g in groups.values()]


def words(name: str) -> str:
    """A name in which linen's `layers_0` and NNX's and torch's `layers.0` are the same."""
    return re.sub(r"_(\d+)(?=[._]|$)", r".\1", name)


def linen_keys(name: str) -> tuple[str, ...]:
    return tuple(re.sub(r"\.(\d+)(?=\.|$)", r"_\1", name).split("."))


def unstacked(name: str) -> Iterator[tuple[str, str, int]]:
    """For each index in a name: the list that it indexes, the name without it, and the index."""
    for number in re.finditer(r"\.(\d+)(?=\.|$)", name):
        before, after = name[: number.start()], name[number.end() :]
        yield before, before + after, int(number[1])


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    if isinstance(module, Holder):
        yield "weight", module.weight
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    # Flax's BatchNorm does not count its batches.
    skipped = {"num_batches_tracked", *module._non_persistent_buffers_set}
    for leaf, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        if leaf not in skipped and not isinstance(module, Packed):
            yield leaf, buffer


def _slot(path: str, module: nn.Module, leaf: str, tensor: Tensor) -> Slot:
    prefix, axes = f"{path}." if path else "", tuple(range(tensor.ndim))
    collection = "params" if isinstance(tensor, nn.Parameter) else "buffers"
    slot = Slot(prefix + leaf, module, tensor, collection, prefix + leaf, axes)
    if leaf in _STATISTICS:
        return slot._replace(collection="batch_stats", name=prefix + _STATISTICS[leaf])
    if leaf != "weight":
        return slot
    kernel = slot._replace(name=f"{prefix}kernel")
    if kind_of(module) == "embedding":
        return slot._replace(name=f"{prefix}embedding")
    if kind_of(module) == "linear":
        return kernel._replace(axes=(1, 0)) if is_transposed(module) else kernel
    if isinstance(module, _CONVOLUTIONS):
        return kernel._replace(axes=(*axes[2:], 1, 0))
    if isinstance(module, _TRANSPOSED_CONVOLUTIONS):
        return kernel._replace(axes=(*axes[2:], 0, 1), flipped=axes[2:])
    is_norm = any("Norm" in parent.__name__ for parent in type(module).__mro__)
    return slot._replace(name=f"{prefix}scale") if is_norm else slot


def _turn(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    return tensor if list(axes) == sorted(axes) else tensor.permute(axes)


def _renamed(names: list[str], rename: Rename) -> list[str]:
    if rename is None or callable(rename):
        return names if rename is None else list(map(rename, names))
    for old in rename:
        if not any(f".{old}." in f".{name}." for name in names):
            raise ValueError(f"The renaming of {old!r} matches no tensor.{suggest(old, names)}")
    # One pass, the longest first, so that two names can be swapped.
    choices = "|".join(map(re.escape, sorted(rename, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(rf"(?<![^.])(?:{choices})(?![^.])")
    renamed = (pattern.sub(lambda old: rename[old[0]], name) for name in names)
    return [".".join(filter(None, name.split("."))) for name in renamed]
