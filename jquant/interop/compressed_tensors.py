"""`jquant convert --to compressed-tensors`."""

import dataclasses
import itertools
import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jquant.architectures.description import HEAD
from jquant.architectures.tensors import is_table
from jquant.array import from_plain
from jquant.array.ops.decode import dequantize
from jquant.checkpoint import atomic, hub, safetensors_files
from jquant.checkpoint.companions import CONFIG
from jquant.checkpoint.hf.compressed import LAYOUTS
from jquant.checkpoint.hf.floats import E4M3
from jquant.checkpoint.reader import Checkpoint
from jquant.formats import bitstream
from jquant.formats.plain import PlainTensor, Tensor
from jquant.formats.scheme import Scheme
from jquant.formats.spec import FLOAT_DTYPES
from jquant.interop.export import (
    cannot_hold,
    check_vacant,
    fits,
    float_config,
    load_source,
    refuse_rounding,
    spread,
)
from jquant.interop.fusion import fused_sets, with_one_global_scale
from jquant.utils.errors import naming

_TARGET = "compressed-tensors"
_FP4_SCALES = {"mxfp4": "torch.uint8", "nvfp4": "torch.float8_e4m3fn"}
# The scheme that stands in for each format that compressed-tensors lacks.
_STAND_INS = {"fp4": "nvfp4-g16", "fp6": "int6-g32", "fp8_e5m2": "fp8-channel", "fp12": "int8-g32"}


def export(source: str, out: Path, quant: str | None) -> None:
    check_vacant(out)
    tensors: Mapping[str, Tensor]
    if quant is None:
        tensors = checkpoint = Checkpoint(hub.weights_path(source))
        refuse_rounding({}, checkpoint.kv_cache)
        files = checkpoint.files()
    else:
        tensors, files = load_source(source, quant, fused=True)
    write(out, tensors, hub.other_files(source) | files)


def write(out: Path, tensors: Mapping[str, Tensor], files: Mapping[str, bytes]) -> None:
    config = float_config(files)
    targets: dict[Scheme, list[str]] = defaultdict(list)
    ignored = {HEAD}

    def stored(name: str, tensor: Tensor) -> dict[str, np.ndarray]:
        layer = name.removesuffix(".weight")
        if not isinstance(tensor, PlainTensor):
            ignored.update([layer] * (tensor.ndim == 2))
            return {name: _narrowed(tensor)}
        if is_table(layer):
            return {name: _decoded(layer, tensor)}
        targets[tensor.scheme].append(layer)
        return {layer + suffix: part for suffix, part in _parts(tensor).items()}

    with atomic.replacing(out) as draft:
        draft.mkdir()
        groups = itertools.starmap(stored, _fit_to_fuse(tensors))
        safetensors_files.write(draft, groups, {"format": "pt"})
        config["dtype"] = _model_dtype(config, targets)
        config.pop("torch_dtype", None)
        config["quantization_config"] = _quantization_config(targets, ignored)
        for name, content in {**files, CONFIG: json.dumps(config, indent=2).encode()}.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)


def _fit_to_fuse(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor, checked, and with the global scale of the set that vLLM fuses it with."""
    mixed, errors = [], [0.0]
    for names in fused_sets(tensors):
        members, error = with_one_global_scale({n: _checked(n, tensors[n]) for n in names})
        errors.append(error)
        if len({getattr(tensor, "scheme", None) for tensor in members.values()}) > 1:
            mixed.append(names)
        yield from members.items()
    if max(errors) > 1e-6:
        warnings.warn(
            "The NVFP4 layers that vLLM fuses now share a global scale. Rounding their block "
            f"scales to it moved a weight by up to {max(errors):.1%} of its norm. Where the source "
            "is packed, converting the float model with '--quant' avoids that.",
            stacklevel=2,
        )
    if mixed:
        warnings.warn(
            f"{' and '.join(mixed[0])} differ in their schemes. transformers loads that, but vLLM "
            "fuses them, and needs one scheme for all.",
            stacklevel=2,
        )


def _checked(name: str, tensor: Tensor) -> Tensor:
    refuse_rounding({name: tensor})
    if isinstance(tensor, PlainTensor) and not is_table(name.removesuffix(".weight")):
        with naming(name):
            _check(name, tensor := _one_level(tensor))
    return tensor


def _model_dtype(config: Mapping[str, Any], schemes: Iterable[Scheme]) -> str:
    """compressed-tensors decodes its 4-bit floats to bfloat16, whatever the model's type."""
    if any(scheme.format in _FP4_SCALES for scheme in schemes):
        return "bfloat16"
    return config.get("dtype") or config.get("torch_dtype") or "float32"


def _narrowed(values: np.ndarray) -> np.ndarray:
    narrow = values.dtype == np.float32 and fits(values, ml_dtypes.bfloat16)
    return values.astype(ml_dtypes.bfloat16) if narrow else values


def _decoded(layer: str, table: PlainTensor) -> np.ndarray:
    warnings.warn(
        f"{layer} is written in float32, with the values that its codes stand for: transformers "
        "cannot load a packed embedding.",
        stacklevel=2,
    )
    return np.asarray(dequantize(from_plain(table), np.float32))


def _one_level(tensor: PlainTensor) -> PlainTensor:
    """Multiplies out scales in two levels, where only NVFP4 may have them."""
    (group, height), inputs = tensor.scheme.tile, tensor.shape[-1]
    if "outer_scale" not in tensor.parts or tensor.scheme.row.two_level or len(tensor.shape) > 2:
        return tensor
    if not group or height != 1 or inputs % group or (tensor.outer_tile[0] or inputs) % group:
        return tensor
    parts = {name: part for name, part in tensor.parts.items() if name != "outer_scale"}
    return dataclasses.replace(tensor, parts=parts | {"scale": spread(tensor, "scale", group)})


def _check(name: str, tensor: PlainTensor) -> None:
    if len(tensor.shape) != 2 or not tensor.transposed or not name.endswith(".weight"):
        raise cannot_hold(_TARGET, tensor, "it is not a Linear's weight", None)
    if reason := _unsupported_reason(tensor):
        raise cannot_hold(_TARGET, tensor, reason, _nearest(tensor))


def _unsupported_reason(tensor: PlainTensor) -> str | None:
    scheme, parts = tensor.scheme, tensor.parts
    group, height = scheme.tile
    if scheme.format not in LAYOUTS:
        return "it has no format with these codes"
    if "order" in parts:
        return "its current versions refuse reordered inputs (act-order)"
    if "offset" in parts:
        return "it has integer zero points, but no real offsets"
    if group and height == 1 and tensor.shape[1] % group:
        return f"its {tensor.shape[1]} inputs are not whole groups"
    if scheme.format in _FP4_SCALES:
        usual = scheme.tile == (scheme.row.group, 1) and tensor.outer_tile == (None, None)
        usual &= parts["scale"].dtype == scheme.row.scale_dtype
        usual &= ("outer_scale" in parts) == scheme.row.two_level and "zero" not in parts
        return None if usual else f"it has {scheme.format} only with the standard groups and scales"
    if "outer_scale" in parts:
        return "it has no scales in two levels"
    if "zero" in parts and (scheme.symmetric or height != 1 or parts["zero"].dtype != np.uint8):
        return "it has zero points only as codes, for each group or channel"
    return None


def _nearest(tensor: PlainTensor) -> str:
    scheme, inputs = tensor.scheme, tensor.shape[1]
    stand_in = Scheme.parse(
        _STAND_INS.get(scheme.format, scheme.format if scheme.format in LAYOUTS else "int4")
    )
    if stand_in.format in _FP4_SCALES:
        return str(stand_in) if inputs % stand_in.row.group == 0 else "int4-channel-sym"
    group = next((size for size in (scheme.tile[0], 32) if size and inputs % size == 0), None)
    return str(Scheme(stand_in.format, (group, 1)))


def _parts(tensor: PlainTensor) -> dict[str, np.ndarray]:
    scheme, codes, scale = tensor.scheme, tensor.parts["codes"], tensor.parts["scale"]
    if scheme.format == "mxfp4":
        return {".weight_packed": codes, ".weight_scale": scale.view(np.uint8)}
    if scheme.format == "nvfp4":
        divisor = 1 / tensor.parts["outer_scale"].astype(np.float32).ravel()
        return {".weight_packed": codes, ".weight_scale": scale, ".weight_global_scale": divisor}
    scale = scale if scale.dtype in FLOAT_DTYPES else scale.astype(np.float32)
    parts = {".weight_scale": scale.ravel() if scheme.tile == (None, None) else scale}
    if scheme.format == "fp8":
        return parts | {".weight": codes.view(E4M3)}
    if "zero" in tensor.parts:
        parts[".weight_zero_point"] = _words(bitstream.pack(tensor.parts["zero"].T, scheme.bits)).T
    return parts | {
        ".weight_packed": _words(codes),
        ".weight_shape": np.array(tensor.shape, np.int64),
    }


def _words(stream: np.ndarray) -> np.ndarray:
    return np.pad(stream, [(0, 0), (0, -stream.shape[1] % 4)]).view("<i4")


def _quantization_config(targets: Mapping[Scheme, list[str]], ignored: set[str]) -> dict[str, Any]:
    if not targets:
        raise ValueError("The model has no quantized weight. Choose a scheme with '--quant'.")
    groups = {
        f"group_{number}": {
            "targets": layers,
            "format": LAYOUTS[scheme.format],
            "weights": _weights(scheme),
        }
        for number, (scheme, layers) in enumerate(targets.items())
    }
    layouts = {LAYOUTS[scheme.format] for scheme in targets}
    return {
        "quant_method": _TARGET,
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": sorted(ignored.difference(*targets.values())),
    }


def _weights(scheme: Scheme) -> dict[str, Any]:
    fields: dict[str, Any] = dict(
        type=scheme.row.kind, num_bits=scheme.bits, symmetric=scheme.symmetric, dynamic=False
    )
    inputs, outputs = scheme.tile
    if inputs is None:
        return fields | {"strategy": "channel" if outputs else "tensor"}
    if outputs != 1:
        return fields | {"strategy": "block", "block_structure": [outputs, inputs]}
    if scheme.format in _FP4_SCALES:
        fields["scale_dtype"] = _FP4_SCALES[scheme.format]
    strategy = "tensor_group" if scheme.row.two_level else "group"
    return fields | {"strategy": strategy, "group_size": inputs}
