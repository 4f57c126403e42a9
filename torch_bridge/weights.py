"""Finds the weights of a module that could be packed."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from jquant.formats.scheme import Scheme
from torch_bridge.convolution import CONVOLUTIONS
from torch_bridge.experts import stacks_of
from torch_bridge.holder import Holder, Keeper, quantize, quantize_kernel
from torch_bridge.layers import QuantEmbedding, QuantLinear
from torch_bridge.packed import Packed


class Weight(NamedTuple):
    """A place where a module holds a weight.

    Attributes:
        name: What rules and plans call it: its layer's path, or its own if it is not `weight`.
        key: Its name in the float model's `state_dict`.
        kind: `"linear"`, `"embedding"`, `"experts"` or `"convolution"`.
        transposed: Whether its matrices are [out, in]. A convolution's is [out, in x kernel].
    """

    name: str
    key: str
    module: Any
    kind: str
    transposed: bool

    @property
    def leaf(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def parameter(self) -> Any:
        """Float or packed. It is looked up each time, so that no float weight is kept alive."""
        return getattr(self.module, self.leaf)

    @property
    def is_held(self) -> bool:
        """Whether its module is converted, and holds it packed."""
        return isinstance(self.module, Keeper) and self.leaf in self.module._held()

    @property
    def identity(self) -> int:
        """Is the same for weights that are tied."""
        if self.is_held:
            return id(self.module._held()[self.leaf].packed)
        return id(_own_parameters(self.module).get(self.leaf, self.module))

    @property
    def declared_shape(self) -> tuple[int, ...] | None:
        """The shape that its layer's sizes imply, if the layer keeps them."""
        layer = self.module
        if self.kind == "embedding":
            return layer.num_embeddings, layer.embedding_dim
        if _is_conv1d(layer):
            return layer.nx, layer.nf
        if self.kind == "linear":
            return (layer.in_features, layer.out_features)[:: -1 if self.transposed else 1]
        return None

    @property
    def is_optional(self) -> bool:
        """Whether it stays float unless a rule names it."""
        return self.kind == "convolution"

    def quantize(self, values: Tensor, scheme: Scheme, inputs: Any = None) -> Packed:
        """Packs float values of this weight's shape."""
        if self.kind == "convolution":
            return quantize_kernel(self.name, values, scheme)
        return quantize(self.name, values, scheme, self.transposed, inputs)


def kind_of(module: nn.Module) -> str | None:
    if isinstance(module, nn.Embedding | QuantEmbedding):
        return "embedding"
    return "linear" if isinstance(module, nn.Linear | QuantLinear) or _is_conv1d(module) else None


def is_transposed(layer: nn.Module) -> bool:
    """Whether the layer's weight is [out, in]."""
    return layer.packed.spec.transposed if isinstance(layer, Holder) else not _is_conv1d(layer)


def tied_weights(model: nn.Module, ties: Mapping[str, str] | None = None) -> list[list[Weight]]:
    """The places of each weight, its owner first. `ties` names more, by key, as user to owner."""
    weights = {weight.key: weight for weight in _weights(model)}
    groups = defaultdict(list)
    for weight in sorted(weights.values(), key=lambda weight: weight.kind != "embedding"):
        groups[weights.get((ties or {}).get(weight.key, ""), weight).identity].append(weight)
    return list(groups.values())


def tied_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The linear layers and embeddings that share each weight, by name, its owner first."""
    groups = (group for group in tied_weights(model) if kind_of(group[0].module))
    return [{weight.name: weight.module for weight in group} for group in groups]


def _weights(model: nn.Module) -> Iterator[Weight]:
    for path, module in model.named_modules(remove_duplicate=False):
        if kind := kind_of(module) or ("convolution" if _is_convolution(module) else None):
            yield Weight(path, _joined(path, "weight"), module, kind, is_transposed(module))
        for leaf, transposed in stacks_of(module).items():
            name, key = path if leaf == "weight" else _joined(path, leaf), _joined(path, leaf)
            # Another library's packed experts have the same attributes, but no such stacks.
            if isinstance(stack := getattr(module, leaf, None), Tensor) and stack.ndim == 3:
                yield Weight(name, key, module, "experts", transposed)


def _is_convolution(module: nn.Module) -> bool:
    """One with a kernel of its own, and not one computed from other parameters."""
    if not isinstance(module, CONVOLUTIONS):
        return False
    kernel = _own_parameters(module).get("weight")
    return isinstance(module, Holder) or not (kernel is None or nn.parameter.is_lazy(kernel))


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer."""
    home = sys.modules.get("transformers.pytorch_utils")
    return home is not None and isinstance(module, home.Conv1D)


def _own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _joined(path: str, word: str) -> str:
    return f"{path}.{word}" if path else word
