"""Quantized inference for JAX: packed low-bit weights, and fused kernels under `jit`.

The names here, subpackages included, are the public API. They load on first use, so that formats,
configs and checkpoints can be used without importing JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jquant.utils import forks as _forks  # noqa: F401  # Its hook must precede any fork.
from jquant.utils import moved as _moved

if TYPE_CHECKING:
    from jquant import linen as linen
    from jquant import nnx as nnx
    from jquant import serving as serving
    from jquant import training as training
    from jquant.array import QuantArray as QuantArray
    from jquant.array.ops.decode import dequantize as dequantize
    from jquant.array.ops.decode import take as take
    from jquant.array.ops.matmul import matmul as matmul
    from jquant.array.ops.relayout import relayout as relayout
    from jquant.array.ops.slicing import concatenate as concatenate
    from jquant.array.ops.slicing import split as split
    from jquant.array.ops.slicing import update_slice as update_slice
    from jquant.config import QuantConfig as QuantConfig
    from jquant.formats import FORMATS as FORMATS
    from jquant.formats.scheme import Scheme as Scheme
    from jquant.linen import QuantDense as QuantDense
    from jquant.linen import QuantEmbed as QuantEmbed
    from jquant.models.loading import load_model as load_model
    from jquant.params.report import summary as summary
    from jquant.params.shard import shard as shard
    from jquant.params.storage import load as load
    from jquant.params.storage import save as save
    from jquant.quantizer.quantize import quantize as quantize
    from jquant.quantizer.tree import quantize_tree as quantize_tree
    from jquant.transform.function import quantize_function as quantize_function
    from jquant.utils.errors import FallbackWarning as FallbackWarning

_HOMES = {
    "FORMATS": "formats",
    "FallbackWarning": "utils.errors",
    "QuantArray": "array",
    "QuantConfig": "config",
    "QuantDense": "linen",
    "QuantEmbed": "linen",
    "Scheme": "formats.scheme",
    "concatenate": "array.ops.slicing",
    "dequantize": "array.ops.decode",
    "load": "params.storage",
    "load_model": "models.loading",
    "matmul": "array.ops.matmul",
    "quantize": "quantizer.quantize",
    "quantize_function": "transform.function",
    "quantize_tree": "quantizer.tree",
    "relayout": "array.ops.relayout",
    "save": "params.storage",
    "shard": "params.shard",
    "split": "array.ops.slicing",
    "summary": "params.report",
    "take": "array.ops.decode",
    "update_slice": "array.ops.slicing",
}
_SUBPACKAGES = ("linen", "nnx", "serving", "training")

# Paths that pickles, warning filters and docs from earlier releases hold. A row is never removed.
_MOVED = {
    "activations": "formats.activations",
    "contraction": "transform.packed",
    "errors": "utils.errors",
    "gpu": "array.ops.gpu",
    "gpu.kernel": "array.ops.gpu.kernel",
    "models.architecture": "architectures.description",
    "models.cache": "models.network.cache",
    "models.decoder": "models.network.decoder",
    "models.parts": "models.network.layers",
    "models.rope": "architectures.rope",
    "models.text": "models.generation.tokenizer",
    "ops": "array.ops",
    "ops.decode": "array.ops.decode",
    "ops.matmul": "array.ops.matmul",
    "ops.relayout": "array.ops.relayout",
    "pieces": "array.ops.slicing",
    "report": "params.report",
    "scheme": "formats.scheme",
    "sharding": "array.sharding",
    "sharding.cuts": "formats.cuts",
    "sharding.trees": "params.shard",
    "spec": "formats.spec",
    "storage": "params.storage",
}
for _old, _new in _MOVED.items():
    _moved.alias(f"jquant.{_old}", f"jquant.{_new}", renamed={"Text": "Tokenizer"})

__all__ = [*_HOMES, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"jquant.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jquant' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jquant.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
