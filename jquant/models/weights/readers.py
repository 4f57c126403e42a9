"""Finds each of a model's tensors in a checkpoint, however that names it and cuts it."""

import dataclasses
import functools
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jquant.architectures.description import HEAD, Architecture, Family
from jquant.architectures.registry import family_of
from jquant.architectures.tensors import TensorInfo, table_name
from jquant.array import from_plain
from jquant.array.ops.decode import dequantize
from jquant.array.ops.slicing import split as split_packed
from jquant.checkpoint import joining
from jquant.checkpoint.experts import place_in_stack, with_stacks
from jquant.checkpoint.hf.rounding import Notes, joined_notes
from jquant.checkpoint.mapped import are_equal, take_rows
from jquant.formats.plain import PlainTensor, Tensor
from jquant.params.storage import to_tensor
from jquant.utils.errors import notice_once

# A stack of float experts may come as a `FloatStack`.
Reader = Callable[[], Any]


def readers_of(
    model: Architecture, infos: Sequence[TensorInfo], tensors: Mapping[str, Tensor]
) -> dict[str, Reader]:
    """How to read each of the model's tensors. All must be found, and every stored one used."""
    family, keys = family_of(model), stored_names(model, tensors)
    if model.tied and (head := keys.pop(f"{HEAD}.weight", None)):
        _check_same(tensors, keys.setdefault(f"{table_name(model)}.weight", head), head)
    stored: Any = {name: functools.partial(tensors.__getitem__, key) for name, key in keys.items()}
    stored = with_stacks(stored, family.interleaved, _decoded) if model.experts else stored
    shapes = {info.name: info.shape for info in infos}
    readers: dict[str, Reader] = {}
    for name, read in stored.items():
        names, key = _unfused(family, name), keys.get(name, name)
        if all(each in shapes for each in names):
            readers |= _fused_readers(read, key, {each: shapes[each][0] for each in names})
        elif not name.endswith(family.buffers):
            raise ValueError(
                f"The checkpoint has {key!r}, for which config.json leaves no place. Fetch both "
                "from the same source, or take that tensor out if the model does not need it."
            )
    if missing := [name for name in shapes if name not in readers]:
        raise ValueError(f"The checkpoint lacks {missing[0]!r} ({len(missing)} missing in all).")
    return {info.name: functools.partial(_as_needed, info, readers[info.name]) for info in infos}


def stored_names(model: Architecture, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Each tensor's name in the checkpoint, by that which the model has for it today."""
    family, names = family_of(model), dict[str, str]()
    for key in tensors:
        if (name := _own_name(family, key)) is None:
            notice_once(
                "jquant loads this model's text part, and not its vision tower.", UserWarning
            )
        elif names.setdefault(name, key) != key:
            raise ValueError(f"The checkpoint has one tensor twice: {names[name]!r} and {key!r}.")
    return names


def own_notes(model: Architecture, notes: Notes) -> Notes:
    """Notes on a checkpoint's layers, under the model's names. A stack has all its experts'."""
    family, members = family_of(model), defaultdict[str, dict[int, Any]](dict)
    for layer, fields in notes.items():
        name = layer if layer == "kv_cache" else _own_name(family, f"{layer}.weight")
        for each in _unfused(family, name) if name else ():
            whole, _, number = place_in_stack(each) or (each, None, None)
            members[whole.removesuffix(".weight")][number or 0] = fields
    return {layer: joined_notes([own[n] for n in sorted(own)]) for layer, own in members.items()}


def _own_name(family: Family, name: str) -> str | None:
    if family.left_out and re.match(family.left_out, name):
        return None
    for pattern, replacement in family.renamed.items():
        name = re.sub(pattern, replacement, name)
    return name if name.startswith((f"{family.body}.", f"{HEAD}.")) else f"{family.body}.{name}"


def _as_needed(info: TensorInfo, read: Reader) -> Any:
    if not isinstance(tensor := read(), PlainTensor):
        return tensor
    if info.kind == "router":
        return _decoded(tensor)
    if not (info.is_stack and info.kind == "conv1d" and tensor.transposed):
        return tensor
    # Other libraries' files do not say which axis of a stack has the inputs. gpt-oss's MXFP4 files
    # hold [experts, out, in], and others the model's own [experts, in, out].
    if tensor.scheme.format == "mxfp4":
        return dataclasses.replace(tensor, transposed=False)
    if (turned := joining.turned(tensor)) is None:
        raise ValueError(
            f"{info.name} is packed along its outputs, as {tensor.scheme}. Start from floats."
        )
    return turned


def _decoded(tensor: PlainTensor) -> np.ndarray:
    return np.asarray(dequantize(from_plain(tensor)))


def _unfused(family: Family, name: str) -> list[str]:
    """The names of the tensors that a stored one holds, end to end."""
    layer, _, leaf = name.rpartition(".")
    for fused, roles in family.fused.items():
        if layer.endswith(fused):
            return [f"{layer.removesuffix(fused)}{family.block[role]}.{leaf}" for role in roles]
    return [name]


def _check_same(tensors: Mapping[str, Tensor], table: str, head: str) -> None:
    """A tied head that is stored as well is passed over, so it must be the table."""
    if table == head:
        return
    first, second = tensors[table], tensors[head]
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        error = 0 if are_equal(tensors, table, head) else math.inf
    else:
        error = _distance(first, second)
    # Even 2-bit codes come this near to their floats, and unrelated weights do not.
    if not error < 0.7:
        raise ValueError(
            f"config.json ties {head} to {table}, but the checkpoint holds different values for "
            "them. Set tie_word_embeddings to false."
        )
    if error:
        warnings.warn(
            f"{head} is passed over, as config.json ties it to {table}. They are quantized "
            "differently; to use both, set tie_word_embeddings to false.",
            stacklevel=2,
        )


def _distance(first: Tensor, second: Tensor) -> float:
    """The relative difference of two matrices' first rows."""
    if first.shape != second.shape or len(first.shape) != 2:
        return math.inf
    rows = (take_rows(each, 0, min(each.shape[0], 256)) for each in (first, second))
    a, b = (np.asarray(_decoded(x) if isinstance(x, PlainTensor) else x, np.float32) for x in rows)
    return float(np.linalg.norm(a - b) / max(np.linalg.norm(a), np.float32(1e-30)))


def _fused_readers(read: Reader, key: str, sizes: dict[str, int]) -> dict[str, Reader]:
    """Readers of the projections that one tensor holds, one after another along its outputs."""
    ends = np.cumsum(list(sizes.values())).tolist()

    def reader(size: int, end: int) -> Reader:
        if len(sizes) == 1:
            return read
        return lambda: _slice_outputs(key, read(), slice(end - size, end), ends[-1])

    return {name: reader(size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def _slice_outputs(name: str, tensor: Tensor, rows: slice, total: int) -> Tensor:
    if tensor.shape[:1] != (total,):
        raise ValueError(f"{name} has shape {tensor.shape}, but config.json implies {total} rows.")
    if not isinstance(tensor, PlainTensor):
        return tensor[rows]
    ends = [cut for cut in (rows.start, rows.stop) if 0 < cut < total]
    return to_tensor(name, split_packed(from_plain(tensor), ends, axis=0)[rows.start > 0])
