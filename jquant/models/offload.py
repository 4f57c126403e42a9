"""Loads a model under a memory budget. What does not fit goes on a shelf, and streams from it."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from jquant.checkpoint.mapped import row_unit, take_rows
from jquant.checkpoint.plain import PlainTensor, Tensor
from jquant.models import weights
from jquant.models.architecture import Architecture
from jquant.models.arena import Arena
from jquant.models.decoder import HEAD, table_name
from jquant.models.parts import Slot
from jquant.models.shelf import Shelf
from jquant.models.slabs import SlabReader, outline, row_cuts
from jquant.models.streaming import Parcel, Stored, is_stored
from jquant.progress import Progress
from jquant.report import format_bytes
from jquant.scheme import Scheme

Keys = tuple[str, ...]
ToParam = Callable[[Slot, Tensor], Any]

# The parcel in use, the mapping that it was copied from, and the next parcel.
_IN_FLIGHT = 3
_TABLE_PIECES = 8


class _Module(NamedTuple):
    """A block, a table, a head or a norm. `params` has a `Stored` for each array."""

    keys: Keys
    params: Any
    parcels: Sequence[Parcel]

    @property
    def sizes(self) -> list[int]:
        leaves = (jax.tree.leaves(parcel.outline) for parcel in self.parcels)
        return [sum(leaf.size * leaf.dtype.itemsize for leaf in each) for each in leaves]

    @property
    def can_stream(self) -> bool:
        return any(len(leaf.shape) > 1 for leaf in jax.tree.leaves(self.parcels[0].outline))


class Offload:
    """A budget in bytes, or None for the least that will do; and a shelf for what exceeds it."""

    def __init__(self, budget: int | None, folder: Path | None) -> None:
        self._budget, self._shelf = budget, Shelf(folder)

    def read_params(
        self,
        model: Architecture,
        tensors: Mapping[str, Tensor],
        schemes: Mapping[str, Scheme | None],
        dtype: np.dtype,
        progress: Progress | None,
    ) -> dict[str, Any]:
        """As `weights.read_params`. All go on the shelf first, as only then are sizes known."""

        def to_param(slot: Slot, tensor: Tensor) -> Any:
            only_looked_up = slot.role == "embedding" and not model.tied
            return weights.on_device(weights.to_param(slot, tensor, None), dtype, only_looked_up)

        modules = []
        with SlabReader(model, tensors, schemes, progress) as reader:
            for keys, slots in _by_module(reader.slots).items():
                modules.append(self._shelve(keys, slots, reader, to_param))
                self._room(modules)
        return self._settle(modules, tuple((table_name(model) if model.tied else HEAD).split(".")))

    def _shelve(self, keys: Keys, slots: list[Slot], reader: SlabReader, to: ToParam) -> _Module:
        def put(pairs: Iterable[tuple[Slot, Tensor]]) -> Parcel:
            flat = {weights.keys_of(slot)[len(keys) :]: to(slot, tensor) for slot, tensor in pairs}
            params = traverse_util.unflatten_dict(flat)
            shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params)
            number = self._shelf.put(list(map(np.asarray, jax.tree.leaves(params))))
            return Parcel(weakref.ref(self._shelf), number, shapes)

        if len(slots) > 1 or len(slots[0].shape) < 2:
            parcel = put(zip(slots, reader.each(slots), strict=True))
            return _module(keys, parcel.outline, [parcel])
        (slot,), read = slots, reader.source(slots[0])
        step = -(-slot.shape[0] // _TABLE_PIECES)
        parcels = [
            put([(slot._replace(shape=(b - a, slot.shape[1])), take_rows(read(), a, b))])
            for a, b in row_cuts(slot.shape[0], step, row_unit(read()))
        ]
        shapes = {k: _whole(slot, read(), piece.dtype) for k, piece in parcels[0].outline.items()}
        return _module(keys, shapes, parcels)

    def _room(self, modules: Sequence[_Module]) -> float:
        """The bytes that are left for modules that could stream, if they stay in memory."""
        total, largest = sum(sum(m.sizes) for m in modules), max(max(m.sizes) for m in modules)
        least = _IN_FLIGHT * largest + sum(sum(m.sizes) for m in modules if not m.can_stream)
        if self._budget is None or self._budget >= total:
            return math.inf if self._budget else 0
        if self._budget < least:
            raise ValueError(
                f"A memory_budget of {format_bytes(self._budget)} is too small: the model streams "
                f"in parts of {format_bytes(largest)}, and {_IN_FLIGHT} are in memory at a time. "
                f"Give it more than {format_bytes(least)}, or none for the least that will do."
            )
        return self._budget - least

    def _settle(self, modules: list[_Module], head: Keys) -> dict[str, Any]:
        """Takes back what there is room for; last a table that is only looked up."""
        room, arena, params = self._room(modules), Arena(), {}
        # In the order in which each token needs them.
        cycle = [m for m in modules if _is_block(m.keys)] + [m for m in modules if m.keys == head]
        for module in sorted(modules, key=lambda module: module.keys != head):
            size = sum(module.sizes) if module.can_stream else 0
            if size <= room:
                params[module.keys], room = self._take_back(module, arena), room - size
        self._shelf.set_cycle([p.number for m in cycle if m.keys not in params for p in m.parcels])
        return traverse_util.unflatten_dict({m.keys: m.params for m in modules} | params)

    def _take_back(self, module: _Module, arena: Arena) -> Any:
        def place(stored: Stored) -> jax.Array:
            return arena.place(jax.device_put(np.asarray(stored), may_alias=True))

        params = jax.tree.map(place, module.params, is_leaf=is_stored)
        for parcel in module.parcels:
            self._shelf.discard(parcel.number)
        return params


def _is_block(keys: Keys) -> bool:
    return keys[-1].rpartition("_")[2].isdecimal()


def _by_module(slots: Sequence[Slot]) -> dict[Keys, list[Slot]]:
    """Blocks come first, as one is quick to read and tells if the budget is too small."""
    modules = defaultdict(list)
    for slot in slots:
        modules[weights.keys_of(slot)[:-1][:2]].append(slot)
    return dict(sorted(modules.items(), key=lambda item: not _is_block(item[0])))


def _module(keys: Keys, shapes: Any, parcels: list[Parcel]) -> _Module:
    leaves, tree = jax.tree.flatten(shapes)
    stored = (Stored(leaf.shape, leaf.dtype, tuple(parcels), i) for i, leaf in enumerate(leaves))
    return _Module(keys, jax.tree.unflatten(tree, stored), parcels)


def _whole(slot: Slot, tensor: Tensor, dtype: np.dtype) -> Any:
    """The outline of the parameter that a table's or a head's pieces make up."""
    if isinstance(tensor, PlainTensor):
        return (outline(tensor).T if slot.role == "linear" else outline(tensor)).astype(dtype)
    return jax.ShapeDtypeStruct(slot.shape[::-1] if slot.role == "linear" else slot.shape, dtype)
