"""Reads the `quant_weight` tensors of PaddleNLP. Weights are [in, out], as it holds them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jquant.array import QuantArray, float_dtype, from_plain
from jquant.config.config import ConfigLike, as_config
from jquant.formats import bitstream
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme
from jquant.quantizer.foreign import flat_groups
from jquant.utils import values
from jquant.utils.errors import naming

__all__ = ["from_quant_weight", "load_state_dict"]

_FORMATS = {"weight_only_int8": "int8", "weight_only_int4": "int4", "nf4": "nf4", "fp4": "bnb_fp4"}
_ARCHS = (70, 75, 80, 86, 89, 90)
# Each tensor's names, from the newest release to the oldest.
_SCALE = ("weight_scale", "quant_scale")
_NESTED = (
    ("qweight_scale", "qquant_scale"),
    ("double_weight_scale", "double_quant_scale"),
    ("weight_scale_offset", "quant_scale_offset", "quant_sacle_offset"),
)


def from_quant_weight(
    quant_weight: Any,
    weight_scale: Any,
    algo: str,
    *,
    arch: int = 80,
    shape: Sequence[int] | None = None,
) -> QuantArray:
    """The weight in one layer's tensors. The group or block size follows from their sizes.

    Args:
        quant_weight: The packed codes.
        weight_scale: The scales.
        algo: `"weight_only_int8"`, `"weight_only_int4"`, `"llm.int8"`, `"nf4"` or `"fp4"`.
        arch: The GPU generation that weight-only codes were shuffled for. No file records it;
            70 differs from all of 75 to 90.
        shape: [in, out], which nf4 and fp4 do not record.

    Returns:
        A packed weight [in, out]. Nothing is rounded again.
    """
    data, scale = flat_groups.as_numpy(quant_weight), _scales(weight_scale)
    algo = values.choice("algo", algo, [*_FORMATS, "llm.int8"])
    shape = None if shape is None else [values.positive("shape", size) for size in shape]
    if data.dtype not in (np.int8, np.uint8) or data.ndim != 2 or not data.size:
        raise ValueError(f"quant_weight is {data.dtype}{list(data.shape)}, not a matrix of bytes.")
    data = np.ascontiguousarray(data).view(np.uint8)
    if algo == "llm.int8":
        tensor = _integers(data ^ 0x80, scale, "int8")
    elif algo.startswith("weight_only"):
        codes = _unshuffle(data, int(algo[-1]), values.integer("arch", arch, _ARCHS))
        tensor = _integers(codes, scale, _FORMATS[algo])
    else:
        tensor = _blocks(data, scale, _FORMATS[algo], shape)
    q = from_plain(dataclasses.replace(tensor, transposed=False))
    if shape is not None and q.shape != tuple(shape):
        raise ValueError(f"As {algo}, quant_weight holds shape {q.shape}, not {tuple(shape)}.")
    return q


def load_state_dict(
    state_dict: Mapping[str, Any],
    config: ConfigLike,
    shapes: Mapping[str, Any] | None = None,
    *,
    arch: int = 80,
) -> dict[str, QuantArray | np.ndarray]:
    """Reads the tensors of a model that PaddleNLP quantized.

    Args:
        state_dict: Tensors by name, as a safetensors file gives them.
        config: The Paddle config that packed them.
        shapes: Each `weight`'s shape in the float model. Only nf4 and fp4 need it.
        arch: As in `from_quant_weight`.

    Returns:
        Tensors by name. Each packed layer has a `QuantArray` as its `weight`, in place of its
        `quant_weight` and its scales. The rest are in NumPy.
    """
    config, algorithms = as_config(config), {name: algo for algo, name in _FORMATS.items()}
    tensors: dict[str, Any] = {
        name: flat_groups.as_numpy(tensor) for name, tensor in state_dict.items()
    }
    for prefix in [n.removesuffix("quant_weight") for n in tensors if n.endswith("quant_weight")]:
        with naming(f"{prefix}weight"):
            scheme = config.scheme_for(prefix[:-1])
            if scheme is None or scheme.method != "paddle" or scheme.format not in algorithms:
                raise ValueError(
                    "it is packed, but the config gives it no Paddle algorithm. Pass the config "
                    "that the model was quantized with."
                )
            data, scale = tensors.pop(f"{prefix}quant_weight"), _pop_scale(tensors, prefix, scheme)
            shape = None if shapes is None else flat_groups.shape_of(f"{prefix}weight", shapes)
            q = from_quant_weight(data, scale, algorithms[scheme.format], arch=arch, shape=shape)
        tensors[f"{prefix}weight"] = q
    return tensors


def _scales(tensor: Any) -> np.ndarray:
    scale = flat_groups.as_numpy(tensor)
    # Paddle hands bfloat16 to NumPy as uint16.
    scale = scale.view(ml_dtypes.bfloat16) if scale.dtype == np.uint16 else scale
    with naming("weight_scale"):
        return scale.astype(float_dtype(scale.dtype))


def _pop_scale(tensors: dict[str, Any], prefix: str, scheme: Scheme) -> np.ndarray:
    def pop(names: Sequence[str]) -> np.ndarray:
        for name in names:
            if prefix + name in tensors:
                return tensors.pop(prefix + name)
        raise ValueError(f"its {names[0]!r} is missing. Check the checkpoint and the config.")

    if not scheme.double_quant:
        return pop(_SCALE)
    codes, factors, mean = (pop(names).ravel() for names in _NESTED)
    if codes.dtype != np.uint8 or len(factors) != -(-len(codes) // scheme.double_quant):
        raise ValueError(
            f"{len(factors)} double scales do not fit {len(codes)} {codes.dtype} codes in blocks "
            f"of {scheme.double_quant}. Check 'qlora_weight_double_quant_block_size'."
        )
    return _dynamic_table()[codes] * factors[np.arange(len(codes)) // scheme.double_quant] + mean


def _dynamic_table() -> np.ndarray:
    """The 8-bit "dynamic" code of Dettmers et al. (2022)."""
    decades = [10.0 ** (e - 6) * (0.1 + 0.9 * (np.arange(2**e) + 0.5) / 2**e) for e in range(7)]
    positive = np.concatenate(decades)
    return np.sort([*-positive, 0, *positive, 1]).astype(np.float32)


def _unshuffle(data: np.ndarray, bits: int, arch: int) -> np.ndarray:
    """Codes [out, in], from the order in which that generation's kernels read them."""
    outputs, inputs, per_word = len(data) * 8 // bits, data.shape[1], 32 // bits
    if outputs % per_word or inputs % (1 if arch == 70 else 64):
        raise ValueError(f"Paddle packs no weight of shape {(inputs, outputs)} for sm{arch}.")
    fields = bitstream.unpack(data, bits, inputs * 8 // bits).astype(np.uint8)
    stream = fields.reshape(-1, 2, per_word // 2).swapaxes(1, 2)
    if arch == 70:
        return stream.reshape(inputs, outputs).T
    rows = stream.reshape(-1, inputs // 64, 16 // bits, 64).swapaxes(1, 2)
    return rows.reshape(-1, 4, per_word // 2, 2).swapaxes(1, 2).reshape(outputs, inputs)


def _integers(codes: np.ndarray, scale: np.ndarray, name: str) -> PlainTensor:
    (outputs, inputs), grid = codes.shape, np.atleast_2d(scale).T
    groups = grid.shape[-1]
    sizes = inputs, 64, 128, inputs // max(groups, 1) or 1
    group = next((size for size in sizes if -(-inputs // size) == groups), None)
    if group is None or grid.shape != (outputs, groups):
        raise ValueError(
            f"weight_scale has shape {scale.shape}, but an {name} weight of shape "
            f"{(inputs, outputs)} needs [{outputs}] or [groups, {outputs}]. Check the algorithm."
        )
    scheme = Scheme(name, (None if groups == 1 else group, 1))
    return flat_groups.plain(scheme, codes, scale.dtype, scale=np.ascontiguousarray(grid))


def _blocks(
    data: np.ndarray, scale: np.ndarray, name: str, shape: Sequence[int] | None
) -> PlainTensor:
    count = 2 * data.size
    if shape is None or len(shape) != 2 or math.prod(shape) != count:
        raise ValueError(f"These {count} codes need their shape [in, out], but it is {shape}.")
    if not scale.size or count % scale.size:
        raise ValueError(f"{scale.size} scales do not cut {count} codes into whole blocks.")
    shape, block = tuple(shape), count // scale.size
    codes, grid = (
        flat_groups.split_nibbles(data).reshape(shape),
        flat_groups.run_grid(scale, shape, block),
    )
    scheme = Scheme(name, flat_groups.run_tile(shape, block)[::-1])
    return flat_groups.plain(scheme, codes.T, np.float32, scale=np.ascontiguousarray(grid.T))
