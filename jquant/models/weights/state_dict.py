"""Between a checkpoint's tensors and a model's parameters."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jquant.architectures.description import HEAD, Architecture, Family
from jquant.architectures.registry import family_of
from jquant.architectures.tensors import (
    KINDS,
    TensorInfo,
    head_name,
    table_name,
    tensor_infos,
    ties_of,
)
from jquant.array import from_plain, is_packed
from jquant.array.ops.decode import dequantize
from jquant.array.ops.slicing import split as split_packed
from jquant.checkpoint.mapped import are_equal, take_rows
from jquant.checkpoint.reader import Tensor
from jquant.config.assign import Layer, assign
from jquant.config.config import QuantConfig, sparing_head
from jquant.formats import cuts
from jquant.formats.plain import PlainTensor, Readers
from jquant.formats.scheme import Scheme
from jquant.formats.spec import FLOAT_DTYPES
from jquant.models.placement.huge_pages import HugePages
from jquant.models.placement.mesh import Split
from jquant.params import sharded_reading
from jquant.params.storage import to_tensor
from jquant.quantizer.tree import quantize_layer
from jquant.utils import system
from jquant.utils.errors import naming
from jquant.utils.progress import Progress


def plan(model: Architecture, config: QuantConfig) -> dict[str, Scheme | None]:
    """The scheme of each layer."""
    if not config._rules:
        return {}
    layers = [Layer(s.layer, KINDS[s.kind]) for s in tensor_infos(model) if s.kind in KINDS]
    layers += [Layer(name, "linear", tied_to=owner) for name, owner in ties_of(model).items()]
    return assign(sparing_head(config, head_name(model)), layers)


def read_params(
    model: Architecture,
    tensors: Mapping[str, Tensor],
    schemes: Mapping[str, Scheme | None],
    dtype: np.dtype,
    progress: Progress | None = None,
    split: Split | None = None,
) -> dict[str, Any]:
    """Reads and quantizes a few tensors at a time, so the float model is never whole in memory."""
    infos = tensor_infos(model)
    readers = readers_of(model, infos, tensors)
    total, pages = sum(int(np.prod(info.shape)) for info in infos), HugePages()

    def read(info: TensorInfo) -> Any:
        scheme = schemes.get(info.layer) if info.kind in KINDS else None
        only_looked_up = info.kind == "embedding" and not model.tied
        if split is None:
            param = on_device(to_param(info, readers[info.name](), scheme), dtype, only_looked_up)
            param = jax.tree.map(pages.place, param)
        else:
            source = _to_source(info, _source(model, info, tensors, readers), scheme)
            source = source.then(lambda box: _converted(box, dtype, only_looked_up))
            each = split.cuts(info.keys) or list(map(cuts.whole, info.shape))
            param = sharded_reading.read_cut(source, split.mesh, each)
        if progress is not None:
            progress(info.layer, int(np.prod(info.shape)), total)
        return param

    with ThreadPoolExecutor(min(system.thread_count(), 4)) as threads:
        params = dict(zip((info.keys for info in infos), threads.map(read, infos), strict=True))
    return traverse_util.unflatten_dict(params)


def to_state_dict(
    model: Architecture, params: Mapping[str, Any], split: Split | None = None
) -> Iterator[tuple[str, Tensor]]:
    flat = traverse_util.flatten_dict(params)
    for info in tensor_infos(model):
        param = flat[info.keys] if split is None else split.whole(info.keys, flat[info.keys])
        yield info.name, to_tensor(info.name, param.T if info.kind == "linear" else param)


def to_param(info: TensorInfo, tensor: Tensor, scheme: Scheme | None) -> Any:
    with naming(info.name):
        weight = from_plain(tensor) if isinstance(tensor, PlainTensor) else tensor
        check_tensor(info, weight)
    if scheme is not None:
        weight = quantize_layer(info.name, weight, scheme, axis=-2 if info.kind == "conv1d" else -1)
    return weight.T if info.kind == "linear" else weight


def _source(
    model: Architecture, info: TensorInfo, tensors: Mapping[str, Tensor], readers: Readers
) -> sharded_reading.Source:
    """A tensor that holds several projections is read whole."""
    for key in info.name, info.name.removeprefix(f"{family_of(model).body}."):
        if key in tensors:
            return sharded_reading.source_of(tensors, key)
    return sharded_reading.in_memory(readers[info.name]())


def _to_source(
    info: TensorInfo, source: sharded_reading.Source, scheme: Scheme | None
) -> sharded_reading.Source:
    """As `to_param`, for each box that is read."""
    with naming(info.name):
        check_tensor(info, source)
    if scheme is not None:
        axis = -2 if info.kind == "conv1d" else -1
        pack = functools.partial(quantize_layer, info.name, scheme=scheme, axis=axis)
        source = sharded_reading.quantized(source, scheme, axis, pack)
    return source.T if info.kind == "linear" else source


def on_device(param: Any, dtype: np.dtype, only_looked_up: bool) -> Any:
    param = _converted(param, dtype, only_looked_up)
    return param if is_packed(param) else jax.device_put(param)


def _converted(param: Any, dtype: np.dtype, only_looked_up: bool) -> Any:
    """A float table that no product reads stays narrow, as only its chosen rows need widening."""
    if is_packed(param):
        return param.astype(dtype)
    narrow = only_looked_up and param.dtype.itemsize < dtype.itemsize
    return np.asarray(param, param.dtype if narrow else dtype, "C")


def check_tensor(info: TensorInfo, weight: Any) -> None:
    if weight.shape != info.shape:
        raise ValueError(
            f"the checkpoint has shape {weight.shape}, but config.json implies {info.shape}."
        )
    if weight.dtype not in (*FLOAT_DTYPES, np.float64):
        raise ValueError(f"the checkpoint has {weight.dtype}, where a float weight should be.")


def readers_of(
    model: Architecture, infos: Sequence[TensorInfo], tensors: Mapping[str, Tensor]
) -> dict[str, Callable[[], Tensor]]:
    """How to read each of the model's tensors. All must be found, and every stored one used."""
    family = family_of(model)
    tops = prefix, _ = f"{family.body}.", f"{HEAD}."
    stored = {name if name.startswith(tops) else prefix + name: name for name in tensors}
    if twins := set(tensors) - set(stored.values()):
        raise ValueError(f"The checkpoint has {min(twins)!r} both with and without {prefix!r}.")
    if model.tied and (head := stored.pop(f"{HEAD}.weight", None)):
        _check_same(tensors, stored.setdefault(f"{table_name(model)}.weight", head), head)
    shapes = {info.name: info.shape for info in infos}
    readers: dict[str, Callable[[], Tensor]] = {}
    for name, key in stored.items():
        names = _unfused(family, name)
        if all(each in shapes for each in names):
            readers |= _fused_readers(tensors, key, {each: shapes[each][0] for each in names})
        elif not name.endswith(family.buffers):
            raise ValueError(
                f"The checkpoint has {key!r}, for which config.json leaves no place. Fetch both "
                "from the same source, or take that tensor out if the model does not need it."
            )
    if missing := [name for name in shapes if name not in readers]:
        raise ValueError(f"The checkpoint lacks {missing[0]!r} ({len(missing)} missing in all).")
    return readers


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
    a, b = (
        np.asarray(dequantize(from_plain(x)) if isinstance(x, PlainTensor) else x, np.float32)
        for x in rows
    )
    return float(np.linalg.norm(a - b) / max(np.linalg.norm(a), np.float32(1e-30)))


def _fused_readers(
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
