"""Between a checkpoint's tensors and a model's parameters."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jquant.array import from_plain, is_packed
from jquant.checkpoint.mapped import are_equal
from jquant.checkpoint.plain import PlainTensor, Readers
from jquant.checkpoint.reader import Tensor
from jquant.config.assign import Layer, assign
from jquant.config.config import QuantConfig, sparing_head
from jquant.cpu import library
from jquant.errors import naming, suggest
from jquant.models.architecture import Architecture
from jquant.models.arena import Arena
from jquant.models.decoder import HEAD, body_of, slots_of, table_name
from jquant.models.parts import Slot
from jquant.models.split import Split
from jquant.pieces import split as split_packed
from jquant.progress import Progress
from jquant.quantizer.tree import quantize_layer
from jquant.scheme import Scheme
from jquant.sharding import cuts, reading
from jquant.spec import FLOAT_DTYPES
from jquant.storage import to_tensor

KINDS = {"linear": "linear", "conv1d": "linear", "embedding": "embedding"}
_LEAVES = {"linear": "kernel", "conv1d": "kernel"}
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# Masks and frequencies that older versions of transformers saved.
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


def plan(model: Architecture, config: QuantConfig) -> dict[str, Scheme | None]:
    """The scheme of each layer."""
    if not config._rules:
        return {}
    layers = [Layer(layer_of(s), KINDS[s.role]) for s in slots_of(model) if s.role in KINDS]
    if model.tied:
        layers.append(Layer(HEAD, "linear", tied_to=table_name(model)))
    return assign(sparing_head(config, table_name(model) if model.tied else HEAD), layers)


def read_params(
    model: Architecture,
    tensors: Mapping[str, Tensor],
    schemes: Mapping[str, Scheme | None],
    dtype: np.dtype,
    progress: Progress | None = None,
    split: Split | None = None,
) -> dict[str, Any]:
    """Reads and quantizes a few tensors at a time, so the float model is never whole in memory."""
    slots = slots_of(model)
    readers = readers_of(model, slots, tensors)
    total, arena = sum(int(np.prod(slot.shape)) for slot in slots), Arena()

    def read(slot: Slot) -> Any:
        scheme = schemes.get(layer_of(slot)) if slot.role in KINDS else None
        only_looked_up = slot.role == "embedding" and not model.tied
        if split is None:
            param = on_device(to_param(slot, readers[slot.name](), scheme), dtype, only_looked_up)
            param = jax.tree.map(arena.place, param)
        else:
            source = _to_source(slot, _source(model, slot, tensors, readers), scheme)
            source = source.then(lambda box: _converted(box, dtype, only_looked_up))
            each = split.cuts(keys_of(slot)) or list(map(cuts.whole, slot.shape))
            param = reading.read_cut(source, split.mesh, each)
        if progress is not None:
            progress(layer_of(slot), int(np.prod(slot.shape)), total)
        return param

    with ThreadPoolExecutor(min(library.thread_count(), 4)) as threads:
        params = dict(zip(map(keys_of, slots), threads.map(read, slots), strict=True))
    return traverse_util.unflatten_dict(params)


def state_dict(
    model: Architecture, params: Mapping[str, Any], split: Split | None = None
) -> Iterator[tuple[str, Tensor]]:
    flat = traverse_util.flatten_dict(params)
    for slot in slots_of(model):
        param = (
            flat[keys_of(slot)]
            if split is None
            else split.whole(keys_of(slot), flat[keys_of(slot)])
        )
        yield slot.name, to_tensor(slot.name, param.T if slot.role == "linear" else param)


def layer_of(slot: Slot) -> str:
    return slot.name.rpartition(".")[0]


def keys_of(slot: Slot) -> tuple[str, ...]:
    modules = re.sub(r"\.(\d+)(?=\.)", r"_\1", layer_of(slot)).split(".")
    return *modules, _LEAVES.get(slot.role, slot.role)


def to_param(slot: Slot, tensor: Tensor, scheme: Scheme | None) -> Any:
    with naming(slot.name):
        weight = from_plain(tensor) if isinstance(tensor, PlainTensor) else tensor
        check_slot(slot, weight)
    if scheme is not None:
        weight = quantize_layer(slot.name, weight, scheme, axis=-2 if slot.role == "conv1d" else -1)
    return weight.T if slot.role == "linear" else weight


def _source(
    model: Architecture, slot: Slot, tensors: Mapping[str, Tensor], readers: Readers
) -> reading.Source:
    """A tensor that holds several projections is read whole."""
    for key in slot.name, slot.name.removeprefix(body_of(model).NAME + "."):
        if key in tensors:
            return reading.source_of(tensors, key)
    return reading.at_hand(readers[slot.name]())


def _to_source(slot: Slot, source: reading.Source, scheme: Scheme | None) -> reading.Source:
    """As `_to_param`, for each box that is read."""
    with naming(slot.name):
        check_slot(slot, source)
    if scheme is not None:
        axis = -2 if slot.role == "conv1d" else -1
        pack = functools.partial(quantize_layer, slot.name, scheme=scheme, axis=axis)
        source = reading.quantized(source, scheme, axis, pack)
    return source.T if slot.role == "linear" else source


def on_device(param: Any, dtype: np.dtype, only_looked_up: bool) -> Any:
    param = _converted(param, dtype, only_looked_up)
    return param if is_packed(param) else jax.device_put(param)


def _converted(param: Any, dtype: np.dtype, only_looked_up: bool) -> Any:
    """A float table that no product reads stays narrow, as only its chosen rows need widening."""
    if is_packed(param):
        return param.astype(dtype)
    narrow = only_looked_up and param.dtype.itemsize < dtype.itemsize
    return np.asarray(param, param.dtype if narrow else dtype, "C")


def check_slot(slot: Slot, weight: Any) -> None:
    if weight.shape != slot.shape:
        raise ValueError(
            f"the checkpoint has shape {weight.shape}, but config.json implies {slot.shape}."
        )
    if weight.dtype not in (*FLOAT_DTYPES, np.float64):
        raise ValueError(f"the checkpoint has {weight.dtype}, where a float weight should be.")


def readers_of(
    model: Architecture, slots: Sequence[Slot], tensors: Mapping[str, Tensor]
) -> dict[str, Callable[[], Tensor]]:
    """How to read each slot. Every slot must be found, and every tensor used."""
    tops = prefix, _ = f"{body_of(model).NAME}.", f"{HEAD}."
    stored = {name if name.startswith(tops) else prefix + name: name for name in tensors}
    if twins := set(tensors) - set(stored.values()):
        raise ValueError(f"The checkpoint has {min(twins)!r} both with and without {prefix!r}.")
    if model.tied and (head := stored.pop(f"{HEAD}.weight", None)):
        _check_same(tensors, stored.setdefault(f"{table_name(model)}.weight", head), head)
    shapes = {slot.name: slot.shape for slot in slots}
    readers: dict[str, Callable[[], Tensor]] = {}
    for name, key in stored.items():
        *path, layer, leaf = name.split(".")
        pieces = [".".join([*path, piece, leaf]) for piece in _FUSED.get(layer, [layer])]
        if all(piece in shapes for piece in pieces):
            readers |= _piece_readers(tensors, key, {piece: shapes[piece][0] for piece in pieces})
        elif not _BUFFERS.fullmatch(name):
            raise ValueError(
                f"The checkpoint has {key!r}, for which config.json leaves no place."
                f"{suggest(name, shapes)}"
            )
    if missing := [name for name in shapes if name not in readers]:
        raise ValueError(f"The checkpoint lacks {missing[0]!r} ({len(missing)} missing in all).")
    return readers


def _check_same(tensors: Mapping[str, Tensor], table: str, head: str) -> None:
    """A tied head that is stored as well is passed over, so it must be the table."""
    if table == head:
        return
    first: Any = tensors[table]
    second: Any = tensors[head]
    floats = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    if floats and not are_equal(tensors, table, head):
        raise ValueError(
            f"config.json ties {head} to {table}, but the checkpoint holds different values for "
            "them. Set tie_word_embeddings to false."
        )


def _piece_readers(
    tensors: Mapping[str, Tensor], key: str, sizes: dict[str, int]
) -> dict[str, Callable[[], Tensor]]:
    """Readers of the projections that one tensor holds, one after another along its outputs."""
    ends = np.cumsum(list(sizes.values())).tolist()

    def reader(size: int, end: int) -> Callable[[], Tensor]:
        if len(sizes) == 1:
            return lambda: tensors[key]
        return lambda: _slice_outputs(key, tensors[key], slice(end - size, end), ends[-1])

    return {name: reader(size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def _slice_outputs(name: str, tensor: Tensor, rows: slice, total: int) -> Tensor:
    if tensor.shape[:1] != (total,):
        raise ValueError(f"{name} has shape {tensor.shape}, but config.json implies {total} rows.")
    if not isinstance(tensor, PlainTensor):
        return tensor[rows]
    ends = [cut for cut in (rows.start, rows.stop) if 0 < cut < total]
    return to_tensor(name, split_packed(from_plain(tensor), ends, axis=0)[rows.start > 0])
