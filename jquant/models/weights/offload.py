"""Loads a model under a memory budget. What does not fit goes into a store, and streams from it."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from jquant.architectures.description import Architecture
from jquant.architectures.tensors import TensorInfo, head_name
from jquant.array.trees import is_offloaded
from jquant.checkpoint.mapped import row_unit, take_rows
from jquant.formats.plain import PlainTensor, Tensor
from jquant.formats.scheme import Scheme
from jquant.models.placement.huge_pages import HugePages
from jquant.models.placement.offload_store import OffloadStore
from jquant.models.placement.streaming import FetchGroup, OffloadedArray
from jquant.models.weights import state_dict
from jquant.models.weights.chunked import ChunkedReader, outline, row_bounds
from jquant.params.report import format_bytes
from jquant.utils.progress import Progress

Keys = tuple[str, ...]
ToParam = Callable[[TensorInfo, Tensor], Any]

# The group in use, the mapping that it was copied from, and the next group.
_IN_FLIGHT = 3
_TABLE_CHUNKS = 8


class _Module(NamedTuple):
    """A block, a table, a head or a norm. `params` has an `OffloadedArray` for each array."""

    keys: Keys
    is_block: bool
    params: Any
    groups: Sequence[FetchGroup]

    @property
    def sizes(self) -> list[int]:
        leaves = (jax.tree.leaves(group.outline) for group in self.groups)
        return [sum(leaf.size * leaf.dtype.itemsize for leaf in each) for each in leaves]

    @property
    def can_stream(self) -> bool:
        return any(len(leaf.shape) > 1 for leaf in jax.tree.leaves(self.groups[0].outline))


class Offload:
    """A budget in bytes, or None for the least that will do; and a store for what exceeds it."""

    def __init__(self, budget: int | None, folder: Path | None) -> None:
        self._budget, self._store = budget, OffloadStore(folder)

    def read_params(
        self,
        model: Architecture,
        tensors: Mapping[str, Tensor],
        schemes: Mapping[str, Scheme | None],
        dtype: np.dtype,
        progress: Progress | None,
    ) -> dict[str, Any]:
        """As `state_dict.read_params`. All go into the store first, which tells their sizes."""

        def to_param(info: TensorInfo, tensor: Tensor) -> Any:
            only_looked_up = info.kind == "embedding" and not model.tied
            return state_dict.on_device(
                state_dict.to_param(info, tensor, None), dtype, only_looked_up
            )

        modules = []
        with ChunkedReader(model, tensors, schemes, progress) as reader:
            for keys, infos in _by_module(reader.infos).items():
                modules.append(self._offload(keys, infos, reader, to_param))
                self._room(modules)
        return self._keep_resident(modules, tuple(head_name(model).split(".")))

    def _offload(
        self, keys: Keys, infos: list[TensorInfo], reader: ChunkedReader, to: ToParam
    ) -> _Module:
        def put(pairs: Iterable[tuple[TensorInfo, Tensor]]) -> FetchGroup:
            flat = {info.keys[len(keys) :]: to(info, tensor) for info, tensor in pairs}
            params = traverse_util.unflatten_dict(flat)
            shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params)
            number = self._store.put(list(map(np.asarray, jax.tree.leaves(params))))
            return FetchGroup(weakref.ref(self._store), number, shapes)

        if len(infos) > 1 or len(infos[0].shape) < 2:
            group = put(zip(infos, reader.each(infos), strict=True))
            return _module(keys, infos[0].block is not None, group.outline, [group])
        (info,), read = infos, reader.source(infos[0])
        step = -(-info.shape[0] // _TABLE_CHUNKS)
        groups = [
            put([(info._replace(shape=(b - a, info.shape[1])), take_rows(read(), a, b))])
            for a, b in row_bounds(info.shape[0], step, row_unit(read()))
        ]
        shapes = {k: _whole(info, read(), chunk.dtype) for k, chunk in groups[0].outline.items()}
        return _module(keys, False, shapes, groups)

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

    def _keep_resident(self, modules: list[_Module], head: Keys) -> dict[str, Any]:
        """Takes back what there is room for; last a table that is only looked up."""
        room, pages, params = self._room(modules), HugePages(), {}
        # In the order in which each token needs them.
        cycle = [m for m in modules if m.is_block] + [m for m in modules if m.keys == head]
        for module in sorted(modules, key=lambda module: module.keys != head):
            size = sum(module.sizes) if module.can_stream else 0
            if size <= room:
                params[module.keys], room = self._load_resident(module, pages), room - size
        self._store.set_cycle([p.number for m in cycle if m.keys not in params for p in m.groups])
        return traverse_util.unflatten_dict({m.keys: m.params for m in modules} | params)

    def _load_resident(self, module: _Module, pages: HugePages) -> Any:
        def place(stored: OffloadedArray) -> jax.Array:
            return pages.place(jax.device_put(np.asarray(stored), may_alias=True))

        params = jax.tree.map(place, module.params, is_leaf=is_offloaded)
        for group in module.groups:
            self._store.discard(group.number)
        return params


def _by_module(infos: Sequence[TensorInfo]) -> dict[Keys, list[TensorInfo]]:
    """Blocks come first, as one is quick to read and tells if the budget is too small."""
    modules = defaultdict(list)
    for info in infos:
        # The head is one key deep. A block, a table and the last norm are two, in the body.
        modules[info.keys[:-1][:2]].append(info)
    return dict(sorted(modules.items(), key=lambda item: item[1][0].block is None))


def _module(keys: Keys, is_block: bool, shapes: Any, groups: list[FetchGroup]) -> _Module:
    leaves, tree = jax.tree.flatten(shapes)
    stored = (
        OffloadedArray(leaf.shape, leaf.dtype, tuple(groups), i) for i, leaf in enumerate(leaves)
    )
    return _Module(keys, is_block, jax.tree.unflatten(tree, stored), groups)


def _whole(info: TensorInfo, tensor: Tensor, dtype: np.dtype) -> Any:
    """The outline of the parameter that a table's or a head's chunks make up."""
    if isinstance(tensor, PlainTensor):
        return (outline(tensor).T if info.kind == "linear" else outline(tensor)).astype(dtype)
    return jax.ShapeDtypeStruct(info.shape[::-1] if info.kind == "linear" else info.shape, dtype)
