"""A whole model's parameters, between torch and Flax."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from flax import traverse_util
from torch import Tensor, nn

from jquant.array import is_packed, trees, with_spec
from jquant.array.views import View, with_origin
from jquant.utils.errors import naming, suggest
from jquant.utils.forks import check_not_forked
from torch_bridge import conversion
from torch_bridge.experts import stacks_of
from torch_bridge.floats import Model, keep_stored_floats
from torch_bridge.holder import check_fit
from torch_bridge.jax_arrays import to_jax, to_torch
from torch_bridge.jax_models.flax_names import (
    Rename,
    Slot,
    as_flax_attention,
    linen_keys,
    slots_of,
    unstacked,
    words,
)
from torch_bridge.tensor import QuantTensor

_COLLECTIONS = ("params", "batch_stats", "buffers")


class Place(NamedTuple):
    """Where a slot was found: among the leaves, and within a stack if that leaf is one."""

    slot: Slot
    leaf: int
    member: int | None


def to_flax(
    module: nn.Module, *, rename: Rename = None, scanned: Collection[str] = (), like: Any = None
) -> Any:
    """A torch model's tensors, packed or float, as linen variables. Floats are copied.

    A tied tensor appears once, under its embedding's name.

    Args:
        module: The torch model.
        rename: A dict of dotted words to replace in each name, such as `{"fc1": "Dense_0"}`, or
            a function from name to name. Leaves have Flax's names by then, as in `fc1.kernel`.
        scanned: The lists of layers to stack as `nn.scan` does, by their names after renaming.
        like: Variables, real or abstract, or an NNX model, which then shows what is stacked, in
            place of `scanned`, and which kernels have an axis of heads. Every tensor that is
            missing or extra is an error.

    Returns:
        A dict of collections, such as "params"; or with `like`, a new one of its kind.

    Examples:
        >>> model = torch.nn.ModuleDict({"fc": torch_bridge.QuantLinear(64, 16, scheme="int4")})
        >>> torch_bridge.to_flax(model, rename={"fc": "Dense_0"})["params"]["Dense_0"]["kernel"]
        QuantArray(int4-g32-sym, float32[64, 16])
    """
    if like is None:
        return _nested([group[0] for group in slots_of(module, rename)], scanned)
    if scanned:
        raise ValueError("Give `scanned` or `like`, not both: `like` shows what is stacked.")
    leaves, structure = trees.flatten(trees.as_tree(like))
    members: dict[int, dict[int | None, Slot]] = defaultdict(dict)
    for places in _match(_slots_for(leaves, module, rename), leaves):
        for place in places:
            members[place.leaf][place.member] = place.slot
    values = (
        _shaped_like(leaf, members[i]) if i in members else leaf
        for i, (_, leaf) in enumerate(leaves)
    )
    tree = structure.unflatten(values)
    return trees.map_state(lambda _: tree, like) if trees.is_nnx(like) else tree


def from_flax(variables: Any, module: Model, *, rename: Rename = None) -> Model:
    """Loads a Flax model's weights into a torch model, in place.

    A packed weight makes its layer a packed one, and a float weight is quantized if its layer is.
    Scanned stacks are found by their shapes. Every tensor that is missing or extra is an error.

    Args:
        variables: Linen variables or parameters, or an NNX model or state.
        module: The same model, written in torch.
        rename: The same as for `to_flax`: from torch's names to Flax's.

    Returns:
        `module` itself.

    Examples:
        >>> variables = {"params": {"fc": {"kernel": jquant.quantize(jnp.eye(64), "int8")}}}
        >>> model = torch.nn.ModuleDict({"fc": torch.nn.Linear(64, 64, bias=False)})
        >>> print(torch_bridge.from_flax(variables, model).fc.scheme)
        int8-g32-sym
    """
    leaves, _ = trees.flatten(trees.as_tree(variables))
    groups = _slots_for(leaves, module, rename)
    values = [_read(places, leaves) for places in _match(groups, leaves)]
    floats = {g[0].key for g, v in zip(groups, values, strict=True) if type(v) is not QuantTensor}
    if len(floats) < len(values):
        keep_stored_floats(module, floats.__contains__)
        groups = _slots_for(leaves, module, rename)
    for group, value in zip(groups, values, strict=True):
        _write(group, value)
    conversion.convert(module, {})
    return module


def _slots_for(
    leaves: list[tuple[trees.Keys, Any]], module: nn.Module, rename: Rename
) -> list[list[Slot]]:
    return as_flax_attention(slots_of(module, rename), [_name(keys) for keys, _ in leaves])


def _nested(slots: list[Slot], scanned: Collection[str]) -> dict[str, Any]:
    scanned = {scanned} if isinstance(scanned, str) else set(scanned)
    lists = {before for slot in slots for before, _, _ in unstacked(slot.name)}
    for name in scanned - lists:
        raise ValueError(f"The model has no list of layers {name!r}.{suggest(name, lists)}")
    members: dict[tuple[str, ...], dict[int | None, Slot]] = defaultdict(dict)
    for slot in slots:
        stacks = ((name, i) for before, name, i in unstacked(slot.name) if before in scanned)
        name, index = next(stacks, (slot.name, None))
        if (
            other := members[slot.collection, *linen_keys(name)].setdefault(index, slot)
        ) is not slot:
            raise ValueError(f"{other.key} and {slot.key} are both {name}. Rename one.")
    return traverse_util.unflatten_dict({keys: _value(group) for keys, group in members.items()})


def _shaped_like(leaf: Any, members: Mapping[int | None, Slot]) -> Any:
    """The value in the leaf's shape. A packed one stays a matrix, and records that shape."""
    value = _value(members)
    if is_packed(leaf):
        view = View.of(leaf)
        return with_spec(value, origin=leaf.spec.origin) if is_packed(value) else view.floats(value)
    if not is_packed(value):
        return value.reshape(leaf.shape)
    return with_origin(value, View.plain(value.shape)._replace(shape=tuple(leaf.shape)))


def _value(members: Mapping[int | None, Slot]) -> Any:
    """One slot's array, or the stack of several."""
    arrays = {index: _array(slot) for index, slot in members.items()}
    if None in arrays:
        return arrays[None]
    kinds = {(jax.tree.structure(array), array.shape) for array in arrays.values()}
    if len(kinds) > 1 or set(arrays) != set(range(len(arrays))):
        raise ValueError(
            f"Cannot stack {', '.join(slot.key for slot in members.values())}: every layer of a "
            "scanned list must have this tensor, with one shape and one scheme."
        )
    return jax.tree.map(lambda *parts: jnp.stack(parts), *map(arrays.get, range(len(arrays))))


def _array(slot: Slot) -> Any:
    with naming(slot.key), torch.no_grad():
        return to_jax(slot.to_flax().clone(memory_format=torch.contiguous_format))


def _match(groups: list[list[Slot]], leaves: list[tuple[trees.Keys, Any]]) -> list[list[Place]]:
    """The places of each tensor's slots. Raises with every mismatch between the two sides."""
    wanted = {i: keys for i, (keys, leaf) in enumerate(leaves) if _is_weight(keys, leaf)}
    names = {words(_name(keys)): i for i, keys in wanted.items()}
    shapes = {i: tuple(leaves[i][1].shape) for i in wanted}
    matches = [[p for slot in group if (p := _find(slot, names, shapes))] for group in groups]
    faults = [
        f"{group[0].key} is missing from Flax, as {'/'.join(linen_keys(group[0].name))}"
        for group, places in zip(groups, matches, strict=True)
        if not places
    ]
    taken: dict[int, list[Place]] = defaultdict(list)
    for place in (place for places in matches for place in places):
        taken[place.leaf].append(place)
    for i, keys in wanted.items():
        faults += _faults("/".join(map(str, keys)), shapes[i], taken[i])
    if faults:
        raise ValueError(
            "The two models differ. If only their names do, pass `rename`.\n  "
            + "\n  ".join(faults)
        )
    return matches


def _is_weight(keys: trees.Keys, leaf: Any) -> bool:
    """Whether a leaf is the model's own, and not the state of a random generator or a cache."""
    return hasattr(leaf, "shape") and "rngs" not in keys and keys[:1] != ("cache",)


def _name(keys: trees.Keys) -> str:
    return trees.dotted(keys[1:] if len(keys) > 1 and keys[0] in _COLLECTIONS else keys)


def _find(slot: Slot, names: Mapping[str, int], shapes: Mapping[int, tuple]) -> Place | None:
    for name, member in _spellings(slot.name):
        leaf = names.get(words(name))
        if leaf is not None and (member is None or len(shapes[leaf]) > len(slot.shape)):
            return Place(slot, leaf, member)
    return None


def _spellings(name: str) -> Iterator[tuple[str, int | None]]:
    """The name; as a member of one of Flax's Sequentials; and as a member of a stack."""
    yield name, None
    for before, _, _ in unstacked(name):
        yield f"{before}.layers{name.removeprefix(before)}", None
    for _, stack, member in unstacked(name):
        yield stack, member


def _faults(name: str, shape: tuple[int, ...], places: list[Place]) -> Iterator[str]:
    if not places:
        yield f"{name} is extra in Flax: torch has no place for it"
    elif len({place.member for place in places}) < len(places):
        yield f"{name} is claimed by {' and '.join(place.slot.key for place in places)}"
    for place in places:
        stack = () if place.member is None else (len(places),)
        fits = shape[: len(stack)] == stack and place.slot.fits(shape[len(stack) :])
        if not fits or (place.member or 0) >= len(places):
            yield f"{name} has shape {shape}, but {place.slot.key} needs {stack + place.slot.shape}"
            return


def _read(places: list[Place], leaves: list[tuple[trees.Keys, Any]]) -> Tensor:
    """The value of a tensor, checked against everything that could refuse it."""
    values = []
    for slot, leaf, member in places:
        array = leaves[leaf][1]
        if member is not None:
            check_not_forked()
            array = jax.tree.map(lambda part, i=member: part[i], array)
        with naming(slot.key):
            values.append(slot.from_flax(_as_tensor(array, slot.shape)))
    slot, value = places[0].slot, values[0]
    with naming(slot.key):
        if not all(torch.equal(value, other) for other in values[1:]):
            raise ValueError("it is tied in torch, but its copies in Flax differ. Untie it first.")
        if not isinstance(value, QuantTensor):
            return value
        if slot.held is not None:
            slot.held.check(value.packed)
        elif slot.leaf in (stacks := stacks_of(slot.module)):
            check_fit(value.packed, tuple(slot.tensor.shape), stacks[slot.leaf])
        elif conversion.kind_of(slot.module) and slot.tensor is slot.module.weight:
            check_fit(value.packed, tuple(slot.tensor.shape), conversion.is_transposed(slot.module))
        else:
            raise ValueError(
                f"a {type(slot.module).__name__} cannot hold it packed. Dequantize it."
            )
    return value


def _as_tensor(array: Any, shape: tuple[int, ...]) -> Tensor:
    """With the axes of attention's heads merged."""
    if not is_packed(array):
        return to_torch(array).reshape(shape)
    if array.shape != shape:
        raise ValueError(
            f"Flax has it packed as a stack of matrices, {array.shape}, but torch needs one of "
            f"{shape}. Pack it with jquant's `quantize_model`, which sees how a kernel is used."
        )
    # The float shape that it records is Flax's, and would be untrue of a torch layer.
    return to_torch(with_spec(array, origin=None))


def _write(group: list[Slot], value: Tensor) -> None:
    slot = group[0]
    if (held := slot.held) is not None:
        held.load(value.packed if isinstance(value, QuantTensor) else held.pack(slot.key, value))
    elif isinstance(value, QuantTensor) or slot.tensor.is_meta:
        device = None if slot.tensor.is_meta else slot.tensor.device
        value = value.to(device, slot.tensor.dtype, copy=True).contiguous()
        if isinstance(slot.tensor, nn.Parameter):
            learns = slot.tensor.requires_grad and not isinstance(value, QuantTensor)
            value = nn.Parameter(value, learns)
        for slot in group:
            setattr(slot.module, slot.leaf, value)
    else:
        slot.tensor.detach().copy_(value)
