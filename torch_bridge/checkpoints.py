"""The targets of `jquant convert`."""

import torch_bridge.versions  # noqa: F401  # First, as it explains a transformers that is too old.

# isort: split
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights

import jquant
from jquant.checkpoint import destination, hub
from jquant.checkpoint.companions import CONFIG, TORCH_CONFIG, companions
from jquant.checkpoint.reader import stored_cache
from jquant.checkpoint.writer import write_checkpoint
from jquant.utils.textfiles import read_json
from torch_bridge.arrays import to_numpy
from torch_bridge.conversion import convert, packed_weights
from torch_bridge.loading import architecture, from_source
from torch_bridge.model import quantize_model
from torch_bridge.plugin import JQuantConfig, label, untied_state
from torch_bridge.sources import Source

_TABLE = re.compile(r"(^|\.)(\w*emb(ed(dings?|_tokens|_positions)?)?|wte|wpe|shared)$")
_CONVOLUTIONS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}


def write_jquant(source: str, out: Path, quant: str | None) -> None:
    """A folder that either `load_model` opens."""
    model, files = _open(source, out, quant)
    if hasattr(model, "hf_quantizer"):
        label(model)
    tensors = ((name, to_numpy(tensor)) for name, tensor in untied_state(model).items())
    write_checkpoint(out, tensors, files=_with_config(model, files, CONFIG))


def write_flax(source: str, out: Path, quant: str | None) -> None:
    """Linen variables, which `jquant.load` opens."""
    from torch_bridge.jax_models.flax_checkpoints import save_as_flax

    model, files = _open(source, out, quant)
    save_as_flax(out, model, _with_config(model, files, TORCH_CONFIG))


def write_transformers(source: str, out: Path, quant: str | None) -> None:
    """A float folder, which transformers opens without jquant."""
    model, files = _open(source, out, quant)
    if not hasattr(model, "config"):
        raise ValueError(f"{source} has no config.json, which a transformers folder needs.")
    vars(model.config).pop("quantization_config", None)
    write_checkpoint(out, _floats(model), files=_with_config(model, files, CONFIG))


def _open(name: str, out: Path, quant: str | None) -> tuple[Any, dict[str, bytes]]:
    """The source as a torch model, and the files to go with it."""
    destination.check(out)
    settings, source, others = JQuantConfig(quant), Source(name), hub.other_files(name)
    if "model_type" in source.config and not source.is_tree:
        return from_source(source, settings, source.widest_dtype()), others | source.files
    model = _from_variables(source) if source.is_tree else _skeleton(source)
    if quant is not None:
        quantize_model(model, quant)
    return model, others | companions(source.path)


def _with_config(model: Any, files: dict[str, bytes], name: str) -> dict[str, bytes]:
    if not hasattr(model, "config"):
        return files
    return files | {name: model.config.to_json_string().encode()}


def _floats(model: nn.Module) -> Iterator[tuple[str, np.ndarray]]:
    packed: dict[str, Any] = packed_weights(model)
    for name, tensor in untied_state(model).items():
        if name.rpartition(".")[0] not in packed:
            yield name, to_numpy(packed[name].dequantize() if name in packed else tensor)


def _from_variables(source: Source) -> nn.Module:
    from torch_bridge.jax_models.flax_variables import from_flax

    if not (file := source.path / TORCH_CONFIG).exists():
        raise ValueError(
            f"{source.path} holds Flax variables, and no {TORCH_CONFIG} to say of which torch "
            "model. Build that model in Python, and call torch_bridge.from_flax."
        )
    model_class, config = architecture(file, fields := read_json(file))
    with no_init_weights():
        model = model_class(config).to(source.widest_dtype())
    model.tie_weights()
    from_flax(jquant.load(source.path), model)
    if (cache := stored_cache(fields.get("quantization_config") or {})) is not None:
        convert(model, {}, cache)
    return model


def _skeleton(source: Source) -> nn.Module:
    """Modules that hold a lone `state_dict`. Each one's kind follows from its weight and name."""
    tensors = {name: source.read(name) for name in source.names()}
    root = _module("", tensors.get("weight"))
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        module = root
        for depth, word in enumerate(path, 1):
            if word not in dict(module.named_children()):
                layer = ".".join(path[:depth])
                module.add_module(word, _module(layer, tensors.get(f"{layer}.weight")))
            module = module.get_submodule(word)
        if tensor.is_floating_point() and not leaf.startswith("running_"):
            setattr(module, leaf, nn.Parameter(tensor, requires_grad=False))
        else:
            module.register_buffer(leaf, tensor)
    tables = [name for name, module in root.named_modules() if isinstance(module, nn.Embedding)]
    warnings.warn(
        f"{source.path} has no config.json, so its layers are judged by name. The embeddings are "
        f"{json.dumps(tables)}, and every other matrix is a Linear's, [out, in]. If that is wrong, "
        "convert the model in Python.",
        stacklevel=2,
    )
    convert(root, {})
    return root


def _module(name: str, weight: Tensor | None) -> nn.Module:
    with torch.device("meta"):
        if weight is None or weight.ndim not in (1, 2, *_CONVOLUTIONS):
            return nn.Module()
        if weight.ndim == 1:
            return nn.LayerNorm(len(weight), bias=False)
        if weight.ndim > 2:
            return _CONVOLUTIONS[weight.ndim](1, 1, 1, bias=False)
        rows, columns = weight.shape
        return (
            nn.Embedding(rows, columns) if _TABLE.search(name) else nn.Linear(columns, rows, False)
        )
