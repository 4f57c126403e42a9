"""DeepSpeed's packed tensors, written and read. Weights are [..., out, in], as it holds them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jquant.array import QuantArray, float_dtype, from_plain, is_packed
from jquant.array.ops.decode import dequantize
from jquant.config.config import ConfigLike, QuantConfig, as_config
from jquant.config.deepspeed import FP_FORMATS, FP_GROUP_SIZE, INT_BITS
from jquant.formats import FORMATS, Format, bitstream
from jquant.formats.scheme import Scheme
from jquant.quantizer.foreign import deepspeed, flat_groups
from jquant.utils import values
from jquant.utils.errors import naming

__all__ = ["from_flat_param", "from_fp_bytes", "load_state_dict", "to_flat_param", "to_fp_bytes"]

_SCALE_BYTES = 4


def to_fp_bytes(
    w: Any,
    bits: int,
    group_size: int = FP_GROUP_SIZE,
    *,
    mantissa_bits: int | None = None,
    legacy: bool = False,
) -> np.ndarray:
    """Packs a weight as `FP_Quantize` does.

    Args:
        w: A float array, from NumPy, JAX or torch. A packed one is decoded, and rounded again.
        bits: 4, 6, 8 or 12.
        group_size: A multiple of 8 that divides the size of `w`.
        mantissa_bits: 2 chooses e5m2 at 8 bits.
        legacy: Writes no subnormals, which DeepSpeed before 0.20 misreads.

    Returns:
        The buffer, as uint8 [groups, bytes]. Each row is a group's codes, then its float32 scale.
    """
    w, row = _floats(w), _fp_format(bits, mantissa_bits)
    groups = w.reshape(_fp_groups(w.shape, values.positive("group_size", group_size)), -1)
    codes, scale = deepspeed.small_floats(groups, row, (1,), legacy)
    return np.hstack([bitstream.pack(codes, row.bits), scale.astype("<f4").view(np.uint8)])


def from_fp_bytes(
    data: Any,
    shape: Sequence[int],
    bits: int,
    group_size: int = FP_GROUP_SIZE,
    *,
    mantissa_bits: int | None = None,
) -> QuantArray:
    """Reads a buffer from any version of `FP_Quantize`, without rounding again.

    Args:
        data: Its bytes, as uint8 or int8, from NumPy, JAX or torch.
        shape: Of the float weight, [..., out, in], which the buffer does not record.
        bits, group_size, mantissa_bits: Those that it was packed with; see `to_fp_bytes`.

    Returns:
        A packed weight of that shape. It decodes to float32.
    """
    data, shape, row = flat_groups.as_numpy(data), _matrices(shape), _fp_format(bits, mantissa_bits)
    group_size = values.positive("group_size", group_size)
    count, width = _fp_groups(shape, group_size), group_size * row.bits // 8 + _SCALE_BYTES
    if data.dtype not in (np.uint8, np.int8) or data.size != count * width:
        raise ValueError(
            f"The buffer is {data.dtype}{list(data.shape)}, but shape {shape} at {bits} bits in "
            f"groups of {group_size} takes uint8{[count, width]}. Check those settings."
        )
    stream, scale = np.split(data.view(np.uint8).reshape(count, width), [-_SCALE_BYTES], axis=1)
    codes = bitstream.unpack(stream, row.bits, group_size).reshape(shape)
    scale = flat_groups.run_grid(scale.copy().view("<f4"), shape, group_size)
    scheme = Scheme(row.name, flat_groups.run_tile(shape, group_size))
    return from_plain(flat_groups.plain(scheme, codes, np.float32, scale=scale))


def to_flat_param(w: Any, bits: int, group_size: int, group_dim: int) -> np.ndarray:
    """Packs a weight as DeepSpeed's `weight_quantization` does, in asymmetric integers.

    Args:
        w: A float array, from NumPy, JAX or torch. A packed one is decoded, and rounded again.
        bits: 4 or 8.
        group_size: The weights to a multiplier and a minimum. It must divide the grouped axis.
        group_dim: That axis, from 0 up. In a matrix [out, in], 1 groups along the inputs.

    Returns:
        DeepSpeed's one-axis parameter, in `w`'s type: codes, then multipliers, then minima. The
        codes' bytes often look like NaNs, so never cast it.
    """
    w = _floats(w)
    bits, group_size, group_dim = _int_settings(w.ndim, bits, group_size, group_dim)
    groups = w.reshape(_int_groups(w.shape, w.dtype, bits, group_size, group_dim))
    codes, multiplier, low = deepspeed.integers(groups, bits, (group_dim + 1,))
    codes = codes.ravel()
    data = codes if bits == 8 else codes[::2] << 4 | codes[1::2]
    return np.concatenate([data.view(w.dtype), multiplier.ravel(), low.ravel()])


def from_flat_param(
    flat: Any, shape: Sequence[int], bits: int, group_size: int, group_dim: int
) -> QuantArray:
    """Reads a parameter that DeepSpeed's `weight_quantization` packed, without rounding again.

    Args:
        flat: The one-axis parameter, from NumPy, JAX or torch.
        shape: Of the float weight, [..., out, in], which the parameter does not record.
        bits, group_size, group_dim: Those that it was packed with; see `to_flat_param`.

    Returns:
        A packed weight of that shape. It decodes to `flat`'s type.
    """
    flat, shape = flat_groups.as_numpy(flat), _matrices(shape)
    bits, group_size, group_dim = _int_settings(len(shape), bits, group_size, group_dim)
    _int_groups(shape, float_dtype(flat.dtype), bits, group_size, group_dim)
    words, groups = math.prod(shape) * bits // (8 * flat.itemsize), math.prod(shape) // group_size
    if flat.shape != (words + 2 * groups,):
        raise ValueError(
            f"The flat parameter has shape {flat.shape}, but shape {shape} at {bits} bits in "
            f"groups of {group_size} takes {(words + 2 * groups,)}. Check those settings."
        )
    data = np.ascontiguousarray(flat[:words]).view(np.uint8)
    codes = (data if bits == 8 else flat_groups.split_nibbles(data)).reshape(shape)
    multiplier, low = flat[words:].reshape(2, *shape[:group_dim], -1, *shape[group_dim + 1 :])
    grids = {"scale": deepspeed.step(multiplier), "offset": low}
    tile = {1: (group_size, 1), 2: (1, group_size)}.get(len(shape) - group_dim)
    if tile is None:  # The groups cross a stack, so each weight of a matrix has its own scale.
        grids = {name: np.repeat(grid, group_size, group_dim) for name, grid in grids.items()}
    scheme = Scheme(f"int{bits}", tile or (1, 1), symmetric=False)
    return from_plain(flat_groups.plain(scheme, codes, flat.dtype, **grids))


def load_state_dict(
    state_dict: Mapping[str, Any], config: ConfigLike, shapes: Mapping[str, Any]
) -> dict[str, QuantArray | np.ndarray]:
    """Reads the `state_dict` of a model that DeepSpeed quantized.

    Args:
        state_dict: NumPy, JAX or torch tensors, by name.
        config: The `weight_quantization` or DeepSpeedFP config that packed them.
        shapes: Each tensor's shape in the float model, or that model's own `state_dict`.

    Returns:
        The same names, with a `QuantArray` for each packed weight, and the rest in NumPy.
    """
    config = as_config(config)
    loaded: dict[str, Any] = {
        name: flat_groups.as_numpy(tensor) for name, tensor in state_dict.items()
    }
    packed = {name: t for name, t in loaded.items() if _is_packed(name, t, shapes, config)}
    # A tied weight is listed under each of its names, of which the config may know only one.
    for name in sorted(packed, key=lambda name: _scheme(config, name) is None):
        with naming(name):
            shape = flat_groups.shape_of(name, shapes)
            done = (other for other in packed if loaded[other].shape == shape)
            twin = next((other for other in done if _same(packed[name], packed[other])), None)
            loaded[name] = loaded[twin] if twin else _read(packed[name], shape, config, name)
    return loaded


def _scheme(config: QuantConfig, name: str) -> Scheme | None:
    layer, _, leaf = name.rpartition(".")
    return config.scheme_for(layer) if leaf == "weight" else None


def _is_packed(
    name: str, tensor: np.ndarray, shapes: Mapping[str, Any], config: QuantConfig
) -> bool:
    if name not in shapes:
        return _scheme(config, name) is not None
    return tensor.shape != flat_groups.shape_of(name, shapes)


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def _read(tensor: np.ndarray, shape: tuple[int, ...], config: QuantConfig, name: str) -> QuantArray:
    scheme = _scheme(config, name)
    if scheme is None or scheme.method != "deepspeed":
        raise ValueError(
            f"it has shape {tensor.shape}, not {shape}, but the config does not pack it in a "
            "DeepSpeed format. Pass the config that the model was quantized with."
        )
    inputs, outputs = (side or 1 for side in scheme.tile)
    if scheme.row.kind == "float":
        return from_fp_bytes(tensor, shape, scheme.bits, inputs)
    return from_flat_param(tensor, shape, scheme.bits, inputs * outputs, int(outputs == 1))


def _floats(w: Any) -> np.ndarray:
    # torch's packed tensor is known by its face, as nothing here may import torch.
    spec = w.spec if is_packed(w) else getattr(getattr(w, "packed", None), "spec", None)
    if spec is not None:
        if spec.activations is not None and spec.activations.format:
            raise ValueError(
                f"{w!r} rounds its inputs ({spec.activations}), which DeepSpeed's formats cannot "
                "say. To write only its values, dequantize it first."
            )
        w = dequantize(w) if is_packed(w) else w.dequantize()
    w = flat_groups.as_numpy(w)
    return w.astype(np.float32 if w.dtype == np.float64 else float_dtype(w.dtype), copy=False)


def _matrices(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) < 2:
        raise ValueError(f"A packed weight has two or more axes, not shape {tuple(shape)}.")
    return tuple(values.positive("shape", size) for size in shape)


def _fp_format(bits: int, mantissa_bits: int | None) -> Format:
    row = FORMATS[FP_FORMATS[values.integer("bits", bits, FP_FORMATS)]]
    rows = {None: row, row.mantissa_bits: row} | (
        {2: FORMATS["ds_fp8_e5m2"]} if row.bits == 8 else {}
    )
    if mantissa_bits not in rows:
        raise ValueError(f"At {bits} bits, mantissa_bits is in {list(rows)}, not {mantissa_bits}.")
    return rows[mantissa_bits]


def _fp_groups(shape: tuple[int, ...], group_size: int) -> int:
    count, rest = divmod(math.prod(shape), group_size)
    if rest or not count or group_size % 8:
        raise ValueError(
            f"FP_Quantize needs a group_size that is a multiple of 8 and divides the size of "
            f"{shape}, not {group_size}."
        )
    return count


def _int_settings(rank: int, bits: int, group_size: int, group_dim: int) -> tuple[int, int, int]:
    """They often come straight from a config, so `"4"` and `4.0` are 4."""
    return (
        values.integer("bits", bits, INT_BITS),
        values.positive("group_size", group_size),
        values.integer("group_dim", group_dim, range(rank)),
    )


def _int_groups(
    shape: tuple[int, ...], dtype: np.dtype, bits: int, group_size: int, group_dim: int
) -> tuple[int, ...]:
    """The shape with its grouped axis split in two."""
    count, rest = divmod(shape[group_dim], group_size)
    if rest or not count:
        raise ValueError(f"group_size={group_size} must divide axis {group_dim} of shape {shape}.")
    if shape[-1] % (per_word := 8 * dtype.itemsize // bits):
        raise ValueError(
            f"At {bits} bits in {dtype}, the last axis of {shape} must be a multiple of {per_word}."
        )
    return *shape[:group_dim], count, group_size, *shape[group_dim + 1 :]
