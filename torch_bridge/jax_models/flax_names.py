"""Where each of a torch model's tensors goes among Flax's variables, and in what order of axes."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from jquant.utils.errors import suggest
from torch_bridge.conversion import is_transposed, kind_of
from torch_bridge.holder import Held, Keeper
from torch_bridge.packed import Packed

Rename = Mapping[str, str] | Callable[[str], str] | None

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_STATISTICS = {"running_mean": "mean", "running_var": "var"}
# The tensors of `nn.MultiheadAttention`, and the leaves of Flax's attention that each one holds.
_PROJECTIONS = {
    "in_proj_weight": ("query.kernel", "key.kernel", "value.kernel"),
    "in_proj_bias": ("query.bias", "key.bias", "value.bias"),
    "q_proj_weight": ("query.kernel",),
    "k_proj_weight": ("key.kernel",),
    "v_proj_weight": ("value.kernel",),
}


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
    def leaf(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def held(self) -> Held | None:
        """The packed weight that it is, if its module is converted."""
        return self.module._held().get(self.leaf) if isinstance(self.module, Keeper) else None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape[axis] for axis in self.axes)

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Flax's `DenseGeneral` may cut a linear layer's inputs or outputs into several axes."""
        is_attention = isinstance(self.module, nn.MultiheadAttention)
        if not (is_attention or kind_of(self.module) == "linear") or len(shape) <= len(self.shape):
            return shape == self.shape
        starts = {math.prod(shape[:end]) for end in range(len(shape) + 1)}
        return math.prod(shape) == math.prod(self.shape) and self.shape[0] in starts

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


def as_flax_attention(groups: list[list[Slot]], names: Collection[str]) -> list[list[Slot]]:
    """The slots, with those of each `nn.MultiheadAttention` named and cut as in Flax's attention.

    A Flax model whose `names` have torch's own, such as `in_proj_weight`, keeps those.
    """
    if any(name.rpartition(".")[2] in _PROJECTIONS for name in names):
        return groups
    modules = [group[0].module for group in groups]
    outs = {module.out_proj for module in modules if isinstance(module, nn.MultiheadAttention)}
    result: list[list[Slot]] = []
    for group in groups:
        if group[0].module in outs:
            result.append(
                [s._replace(name=re.sub(r"out_proj(?=\.\w+$)", "out", s.name)) for s in group]
            )
        else:
            result += map(list, zip(*map(_projections, group), strict=True))
    return result


def _projections(slot: Slot) -> list[Slot]:
    """Views of the query's, the key's and the value's parts; or any other slot as it is."""
    leaf = slot.name.rpartition(".")[2]
    if not (isinstance(slot.module, nn.MultiheadAttention) and leaf in _PROJECTIONS):
        return [slot]
    if slot.tensor.is_meta:
        raise ValueError(f"{slot.key} is on the meta device. Call `to_empty` on its module first.")
    names = [slot.name.removesuffix(leaf) + name for name in _PROJECTIONS[leaf]]
    parts = zip(names, slot.tensor.detach().chunk(len(names)), strict=True)
    return [slot._replace(name=name, tensor=part, axes=slot.axes[::-1]) for name, part in parts]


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
    for leaf in module._held() if isinstance(module, Keeper) else ():
        yield leaf, getattr(module, leaf)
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
