"""The layers that vLLM runs as one matrix, and the NVFP4 global scale that they must share.

vLLM keeps one global scale for such a matrix, and does not correct the other layers' block scales.
Per-tensor fp8 scales need no such care: in a weight-only model it spreads each over its own rows.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from jquant.architectures.tensors import TensorInfo
from jquant.array import to_plain
from jquant.checkpoint.hf.floats import E4M3
from jquant.checkpoint.mapped import take_rows
from jquant.formats.plain import PlainTensor, Tensor
from jquant.formats.scheme import Scheme
from jquant.models.weights.chunked import ChunkedReader
from jquant.quantizer.tree import quantize_layer

_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FIRST = {f"{name}.weight": names[0] for names in _FUSED for name in names}
# Block scales span 2^-6 to 448 at full precision. A layer needs some of that range for itself.
_MOST_RATIO = 2**14


def fused_sets(names: Iterable[str]) -> list[list[str]]:
    """The names of tensors, with those that vLLM fuses together, and every other alone."""
    sets: dict[Any, list[str]] = defaultdict(list)
    for name in names:
        words = name.split(".")
        first = _FIRST.get(".".join(words[-2:]))
        sets[name if first is None else (*words[:-2], first)].append(name)
    return list(sets.values())


def quantized_together(reader: ChunkedReader) -> dict[str, Tensor]:
    """The float weights that are to share a global scale. Fitted to it, they are rounded once."""
    infos = {i.name: i for i in reader.infos if (s := reader.scheme(i)) and s.row.two_level}
    tensors: dict[str, Tensor] = {}
    for names in fused_sets(infos):
        if len(names) > 1:
            tensors |= _as_one_matrix(reader, [infos[name] for name in names])
    return tensors


def _as_one_matrix(reader: ChunkedReader, infos: list[TensorInfo]) -> dict[str, Tensor]:
    """Nothing, for those that cannot be; they are then packed alone, and rescaled."""
    scheme, *others = {reader.scheme(info) for info in infos}
    weights: list[Any] = [reader.stored(info)() for info in infos]
    if others or not _is_standard(scheme) or any(isinstance(w, PlainTensor) for w in weights):
        return {}
    peaks = np.array([np.abs(w.astype(np.float32)).max() for w in weights])
    if not peaks.max() <= peaks.min() * _MOST_RATIO < math.inf:
        return {}
    assert scheme is not None
    matrix = np.concatenate(weights, dtype=np.float32)
    whole = to_plain(quantize_layer(infos[0].name, matrix, scheme, axis=-1))
    ends = itertools.pairwise([0, *itertools.accumulate(map(len, weights))])
    return {info.name: take_rows(whole, *rows) for info, rows in zip(infos, ends, strict=True)}


def _is_standard(scheme: Scheme | None) -> bool:
    return scheme is not None and scheme.tile == (scheme.row.group, 1) and not scheme.activations


def with_one_global_scale(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], float]:
    """A fused set with the same codes, and the most by which a weight of it has moved, in norm.

    Block scales take up the change. They stay exact in a layer whose own global scale differs by a
    power of two, so each layer's is tried.
    """
    members = {
        name: tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, PlainTensor) and tensor.scheme.row.two_level
    }
    outers = sorted({tensor.parts["outer_scale"].item() for tensor in members.values()})
    if len(outers) < 2:
        return dict(tensors), 0
    top = max(np.abs(_scales(tensor)).max() for tensor in members.values())
    least = top / float(ml_dtypes.finfo(E4M3).max)
    tries = [x * 2.0 ** math.ceil(math.log2(least / x)) if least else x for x in outers if x > 0]

    def errors(outer: float) -> list[float]:
        return [_error(tensor, _rescaled(tensor, outer)) for tensor in members.values()]

    best = min(tries or [1], key=lambda outer: math.hypot(*errors(outer)))
    rescaled = {name: _rescaled(tensor, best) for name, tensor in members.items()}
    return {**tensors, **rescaled}, max(errors(best))


def _scales(tensor: PlainTensor) -> np.ndarray:
    return tensor.parts["scale"].astype(np.float64) * tensor.parts["outer_scale"].item()


def _rescaled(tensor: PlainTensor, outer: float) -> PlainTensor:
    parts = {"scale": (_scales(tensor) / outer).astype(E4M3)}
    parts["outer_scale"] = np.full((1, 1), outer, np.float32)
    return dataclasses.replace(tensor, parts={**tensor.parts, **parts})


def _error(old: PlainTensor, new: PlainTensor) -> float:
    """Blocks fill their range alike, so the scales tell the weights' relative error."""
    return float(np.linalg.norm(_scales(new) - _scales(old)) / (np.linalg.norm(_scales(old)) or 1))
