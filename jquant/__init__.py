"""Quantized inference for JAX: packed low-bit weights, and fused kernels under `jit`.

The names here, subpackages included, are the public API. They load on first use, so that formats,
configs and checkpoints can be used without importing JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jquant import linen as linen
    from jquant import nnx as nnx
    from jquant import serving as serving
    from jquant import training as training
    from jquant.array import QuantArray as QuantArray
    from jquant.config import QuantConfig as QuantConfig
    from jquant.errors import FallbackWarning as FallbackWarning
    from jquant.formats import FORMATS as FORMATS
    from jquant.linen import QuantDense as QuantDense
    from jquant.linen import QuantEmbed as QuantEmbed
    from jquant.models.loading import load_model as load_model
    from jquant.ops.decode import dequantize as dequantize
    from jquant.ops.decode import take as take
    from jquant.ops.matmul import matmul as matmul
    from jquant.ops.relayout import relayout as relayout
    from jquant.pieces import concatenate as concatenate
    from jquant.pieces import split as split
    from jquant.pieces import update_slice as update_slice
    from jquant.quantizer.quantize import quantize as quantize
    from jquant.quantizer.tree import quantize_tree as quantize_tree
    from jquant.report import summary as summary
    from jquant.scheme import Scheme as Scheme
    from jquant.sharding.trees import shard as shard
    from jquant.storage import load as load
    from jquant.storage import save as save

_HOMES = {
    "FORMATS": "formats",
    "FallbackWarning": "errors",
    "QuantArray": "array",
    "QuantConfig": "config",
    "QuantDense": "linen",
    "QuantEmbed": "linen",
    "Scheme": "scheme",
    "concatenate": "pieces",
    "dequantize": "ops.decode",
    "load": "storage",
    "load_model": "models.loading",
    "matmul": "ops.matmul",
    "quantize": "quantizer.quantize",
    "quantize_tree": "quantizer.tree",
    "relayout": "ops.relayout",
    "save": "storage",
    "shard": "sharding.trees",
    "split": "pieces",
    "summary": "report",
    "take": "ops.decode",
    "update_slice": "pieces",
}
_SUBPACKAGES = ("linen", "nnx", "serving", "training")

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
