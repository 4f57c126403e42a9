"""Between a checkpoint's tensors and a model's parameters."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jquant.architectures.description import Architecture
from jquant.architectures.tensors import (
    KINDS,
    TensorInfo,
    head_name,
    tensor_infos,
    ties_of,
)
from jquant.array import QuantArray, from_plain, is_packed
from jquant.checkpoint import joining
from jquant.checkpoint.experts import FloatStack
from jquant.checkpoint.mapped import mapped
from jquant.checkpoint.reader import Tensor
from jquant.config.assign import Layer, assign
from jquant.config.config import QuantConfig, is_named, sparing_head
from jquant.formats import cuts
from jquant.formats.plain import PlainTensor, Readers
from jquant.formats.scheme import Scheme
from jquant.formats.spec import FLOAT_DTYPES
from jquant.models.placement.huge_pages import HugePages
from jquant.models.placement.mesh import Split
from jquant.models.weights.readers import readers_of, stored_names
from jquant.params import sharded_reading
from jquant.params.storage import to_tensor
from jquant.quantizer.inputs import Inputs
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
    # A router stays in float, and a rule may say so.
    routers = (info.layer for info in tensor_infos(model) if info.kind == "router")
    layers += [
        Layer(r, "linear") for r in routers if is_named(config, r) and not config.scheme_for(r)
    ]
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
    readers, keys = readers_of(model, infos, tensors), stored_names(model, tensors)
    if stacks := [info for info in infos if info.is_stack and schemes.get(info.layer)]:
        lazy = readers_of(model, infos, mapped(tensors))  # An expert at a time.
        readers |= {info.name: lazy[info.name] for info in stacks}
    total, pages = sum(int(np.prod(info.shape)) for info in infos), HugePages()

    def read(info: TensorInfo) -> Any:
        scheme = schemes.get(info.layer) if info.kind in KINDS else None
        only_looked_up = info.kind == "embedding" and not model.tied
        if split is None:
            param = on_device(to_param(info, readers[info.name](), scheme), dtype, only_looked_up)
            param = jax.tree.map(pages.place, param)
        else:
            source = _to_source(info, _source(info, tensors, keys, readers), scheme)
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
        tensor = to_tensor(info.name, turned(info, param))
        is_padded = info.is_stack and isinstance(tensor, PlainTensor)  # As a mesh may have it.
        yield info.name, joining.members(tensor, slice(info.shape[0])) if is_padded else tensor  # type: ignore[arg-type]


def turned(info: TensorInfo, weight: Any) -> Any:
    """Between a checkpoint's order of axes and Flax's, either way."""
    if info.kind != "linear":
        return weight
    return weight.mT if isinstance(weight, np.ndarray | jax.Array) else weight.T


def to_param(
    info: TensorInfo, tensor: Any, scheme: Scheme | None, inputs: Sequence[Inputs] = ()
) -> Any:
    """Any `inputs` are those that calibration found, one for each matrix."""
    with naming(info.name):
        weight: Any = from_plain(tensor) if isinstance(tensor, PlainTensor) else tensor
        check_tensor(info, weight)
    axis = -2 if info.kind == "conv1d" else -1
    if scheme is None:
        return turned(info, np.asarray(weight) if isinstance(weight, FloatStack) else weight)

    def pack(name: str, matrix: Any, member: int = 0) -> QuantArray:
        return quantize_layer(name, matrix, scheme, axis, None, inputs[member] if inputs else None)

    if is_packed(weight) or not info.is_stack:
        return turned(info, pack(info.name, weight))
    # A layer's float experts may be gigabytes.
    each = (pack(f"{info.name}.{n}", weight[n], n) for n in range(info.shape[0]))
    return turned(info, jax.tree.map(lambda *parts: np.stack(parts), *each))


def _source(
    info: TensorInfo, tensors: Mapping[str, Tensor], keys: Mapping[str, str], readers: Readers
) -> sharded_reading.Source:
    """A tensor that its reader cuts, joins or turns is read whole."""
    is_changed = info.kind == "router" or (info.is_stack and info.kind == "conv1d")
    if info.name in keys and not is_changed:
        return sharded_reading.source_of(tensors, keys[info.name])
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
            f"the checkpoint has shape {weight.shape}, but config.json implies {info.shape}. "
            "Fetch both from the same source."
        )
    if weight.dtype not in (*FLOAT_DTYPES, np.float64):
        raise ValueError(f"the checkpoint has {weight.dtype}, where a float weight should be.")
