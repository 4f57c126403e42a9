"""Finds the quantized layers among a folder's tensors, and names them as the float model does."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jquant.architectures.tensors import has_bias
from jquant.checkpoint.hf import stacks
from jquant.checkpoint.hf.auto_round import AutoRound
from jquant.checkpoint.hf.awq import Awq, take_divisors, with_divided_inputs
from jquant.checkpoint.hf.bitsandbytes import BitsAndBytes
from jquant.checkpoint.hf.compressed import CompressedTensors
from jquant.checkpoint.hf.floats import FbgemmFp8, Fp8, Mxfp4, Mxfp8
from jquant.checkpoint.hf.gptq import Gptq
from jquant.checkpoint.hf.layer import DISAGREE, TELLTALES, Layer, Method, not_read
from jquant.checkpoint.hf.mlx import Mlx
from jquant.checkpoint.hf.modelopt import ModelOpt
from jquant.checkpoint.hf.settings import method_name
from jquant.checkpoint.safetensors_files import Entry
from jquant.formats.plain import PlainTensor, Readers

# AutoGPTQ's own name for a model's weights.
GPTQ_WEIGHTS = "gptq_model*.safetensors"


_METHODS: dict[str, type[Method]] = {
    "auto-round": AutoRound,
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": FbgemmFp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "mlx": Mlx,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "mxfp8": Mxfp8,
}


def weights_in(path: Path) -> Path:
    """The file in a folder that has AutoGPTQ's name; or else `path` itself."""
    files = [] if any(path.glob("model.safetensors*")) else list(path.glob(GPTQ_WEIGHTS))
    return files[0] if len(files) == 1 else path


def method_for(fields: object) -> Method:
    """The reader for a `quantization_config`. Raises if there is none."""
    if not isinstance(fields, dict):
        raise ValueError(f"quantization_config must be an object, not {fields!r:.80}.")
    name = method_name(fields)
    if name not in _METHODS:
        raise not_read(f"the quant_method {name!r}, only {', '.join(_METHODS)} and its own")
    return _METHODS[name](fields)


def import_tensors(
    config: Mapping[str, Any], entries: Mapping[str, Entry]
) -> tuple[Readers, dict[str, dict[str, Any]]]:
    """How to read each tensor; and, by layer, how the file asks for activations to be rounded."""
    method, rest = method_for(config["quantization_config"]), dict(entries)
    bare = stacks.name_as_layers(rest)
    layers = _take_layers(method, rest)
    activations = _take_activations(method, layers, rest)
    check_unquantized(rest)
    _check_float(rest)
    if not layers and not activations:
        raise ValueError(
            f"config.json has a quantization_config, but no tensor is quantized. {DISAGREE}"
        )
    if isinstance(method, Gptq | AutoRound):
        _drop_filler_biases(config, layers, rest)
    if isinstance(method, Mlx):
        method.check_inputs(config, layers)
    divisors = take_divisors({layer.name for layer in layers}, rest)
    readers: dict[str, Callable[[], Any]] = {name: entry.read for name, entry in rest.items()}
    for layer in layers:
        read = functools.partial(_read, method, layer, divisors.get(layer.name))
        readers[layer.name if layer.name in bare else layer.name + method.WEIGHT] = read
    return dict(sorted(readers.items())), activations


def check_unquantized(entries: Mapping[str, Entry]) -> None:
    """Refuses the parts of quantized layers that no config accounts for."""
    for name in entries:
        if name.endswith(TELLTALES):
            raise ValueError(
                f"{name!r} is part of a quantized layer, but config.json has no "
                f"quantization_config that describes it. {DISAGREE}"
            )


def _check_float(entries: Mapping[str, Entry]) -> None:
    for name, entry in entries.items():
        is_bytes = entry.dtype.itemsize == 1 and entry.dtype != np.bool_
        is_words = entry.dtype == np.uint32 and name.endswith(".weight")
        if len(entry.shape) > 1 and (is_bytes or is_words) and not name.endswith("bias"):
            raise ValueError(
                f"{name!r} holds {entry.dtype} codes, but their scale is missing, so the "
                "checkpoint is incomplete."
            )


def _read(method: Method, layer: Layer, divisors: Layer | None) -> PlainTensor:
    tensor = stacks.read(method, layer)
    return tensor if divisors is None else with_divided_inputs(tensor, divisors)


def _take_layers(method: Method, entries: dict[str, Entry]) -> list[Layer]:
    """Writers' lists of skipped layers differ, so a layer is quantized if its tensors say so."""
    names = {
        name.removesuffix(mark) for name in entries for mark in method.MARKS if name.endswith(mark)
    }
    suffixes = method.MARKS + method.PARTS
    return [
        Layer(name, {s: entries.pop(name + s) for s in suffixes if name + s in entries})
        for name in sorted(names)
    ]


def _take_activations(
    method: Method, layers: list[Layer], entries: dict[str, Entry]
) -> dict[str, dict[str, Any]]:
    asked = {layer.name: method.activations(layer.name) for layer in layers}
    asked["kv_cache"] = method.cache()
    found: dict[str, dict[str, Any]] = {
        name: {"rounding": how} for name, how in asked.items() if how
    }
    for name in [name for name in entries if name.endswith(method.STATIC_SCALES)]:
        layer, _, part = name.rpartition(".")
        found.setdefault(layer, {})[part] = entries.pop(name).read().astype(float).ravel().tolist()
    return found


def _drop_filler_biases(
    config: Mapping[str, Any], layers: list[Layer], entries: dict[str, Entry]
) -> None:
    """AutoGPTQ writes a bias of zeros for each layer that has none."""
    for name in (f"{layer.name}.bias" for layer in layers if not has_bias(config, layer.name)):
        if name in entries and not entries[name].read().any():
            del entries[name]
