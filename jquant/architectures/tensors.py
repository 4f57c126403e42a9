"""A model's tensors, as they follow from its description."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jquant.architectures.description import HEAD, Architecture
from jquant.architectures.registry import FAMILIES, family_of
from jquant.architectures.roles import ROLES

# The kinds of tensor that can be packed, each with the kind of layer that a config's rule sees.
KINDS = {"linear": "linear", "conv1d": "linear", "embedding": "embedding"}
_LEAVES = {"linear": "kernel", "conv1d": "kernel", "router": "weight"}
_TABLES = {"embed_in", "word_embeddings"} | {  # GPT-NeoX's and BLOOM's, which have no description.
    name
    for family in FAMILIES.values()
    for role, name in family.ends.items()
    if ROLES[role].kind == "embedding"
}


class TensorInfo(NamedTuple):
    """A tensor that a model needs.

    Attributes:
        name: As in transformers' `state_dict`; so is `shape`.
        kind: `"linear"` ([out, in]), `"conv1d"` ([in, out]), `"embedding"`, `"router"`,
            `"scale"` or `"bias"`. A stack of experts is of the kind of its members.
        role: Of its layer; a key of `ROLES`.
        block: The number of the block that holds it, if one does.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    role: str
    block: int | None

    @property
    def layer(self) -> str:
        """What rules call it. Stacks and sinks are parameters with no module of their own."""
        return re.sub(r"\.weight$|[._]bias$", "", self.name)

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def keys(self) -> tuple[str, ...]:
        """Its place among Flax's parameters, where `layers.0` is the one key `layers_0`."""
        modules = re.sub(r"\.(\d+)(?=\.)", r"_\1", self.layer).split(".")
        return *modules, _LEAVES.get(self.kind, self.kind)


def tensor_infos(model: Architecture) -> list[TensorInfo]:
    """In the order in which a checkpoint of ours holds them."""
    family = family_of(model)
    tables = [role for role in family.ends if ROLES[role].kind == "embedding"]
    layers = [
        *((role, None) for role in tables),
        *((role, number) for number in range(model.layers) for role in _roles(model, number)),
        *((role, None) for role in family.ends if role not in tables),
        *([] if model.tied else [("output", None)]),
    ]
    return [info for role, number in layers for info in _layer_infos(model, role, number)]


def block_keys(model: Architecture) -> list[str]:
    """The key of each block among the body's parameters."""
    return [f"{family_of(model).blocks}_{number}" for number in range(model.layers)]


def table_name(model: Architecture) -> str:
    return family_of(model).layer("token_embd")


def head_name(model: Architecture) -> str:
    """The layer whose weight gives the logits."""
    return table_name(model) if model.tied else HEAD


def ties_of(model: Architecture) -> dict[str, str]:
    """Each layer that has no weight of its own, with the layer whose weight it uses."""
    return {HEAD: table_name(model)} if model.tied else {}


def is_conv1d(config: Mapping[str, Any], name: str) -> bool:
    """Whether the float model holds a tensor as [in, out]. Quantizers store all as [out, in]."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None or not family.conv1d:
        return False
    matrices = (family.path(role)[-1] for role in family.block if ROLES[role].kind == "linear")
    return name.endswith(tuple(f"{layer}.weight" for layer in matrices))


def has_bias(config: Mapping[str, Any], layer: str) -> bool:
    """For any config.json. Most architectures that have no description use Llama's switches."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is not None and family.biased:
        return layer.endswith(tuple(".".join(family.path(role)) for role in family.biased))
    switch = "mlp_bias" if ".mlp." in layer else "attention_bias"
    return bool(config.get(switch, family and family.defaults.get(switch)))


def is_table(layer: str) -> bool:
    """A file does not give a layer's class, so an embedding is known by its name."""
    return layer.rpartition(".")[2] in _TABLES


def _roles(model: Architecture, block: int) -> Iterator[str]:
    """Those that this block has, of all that the description names."""
    is_mixture = model.experts is not None and block not in model.experts.dense_layers
    lacks = {"mlp" if is_mixture else "experts"} | (set() if model.qk_norm else {"depth"})
    return (role for role in family_of(model).block if lacks.isdisjoint(ROLES[role].axes))


def _layer_infos(model: Architecture, role: str, block: int | None) -> Iterator[TensorInfo]:
    family, (kind, axes, _) = family_of(model), ROLES[role]
    layer, shape = family.layer(role, block), tuple(map(model.size, axes))
    weight, bias = ("", "_bias") if kind in ("experts", "sinks") else (".weight", ".bias")
    is_turned = {"experts": family.interleaved, "linear": family.conv1d and block is not None}
    if is_turned.get(kind):
        yield TensorInfo(layer + weight, "conv1d", (*shape[:-2], *shape[:-3:-1]), role, block)
    else:
        stored = {"norm": "scale", "experts": "linear", "sinks": "bias"}.get(kind, kind)
        yield TensorInfo(layer + weight, stored, shape, role, block)
    if role in family.biased or family.path(role)[-1] in model.biased:
        yield TensorInfo(layer + bias, "bias", shape[:-1] or shape, role, block)
