"""jquant's packed weights in PyTorch: layers, conversion both ways, and a transformers plug-in.

Importing this package registers the plug-in, if transformers is recent enough; the layers need no
transformers. Loading and running packed weights imports no JAX; quantizing does, and so do the
names that take or give JAX's arrays.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from jquant.utils import moved as _moved
from torch_bridge import peft_hooks as _peft_hooks  # noqa: F401  # It registers itself.
from torch_bridge.comparison import compare as compare
from torch_bridge.floats import dequantize_model as dequantize_model
from torch_bridge.layers import QuantEmbedding as QuantEmbedding
from torch_bridge.layers import QuantLinear as QuantLinear
from torch_bridge.model import quantize_model as quantize_model

if TYPE_CHECKING:
    from torch_bridge.jax_arrays import to_jax as to_jax
    from torch_bridge.jax_arrays import to_torch as to_torch
    from torch_bridge.jax_models.flax_variables import from_flax as from_flax
    from torch_bridge.jax_models.flax_variables import to_flax as to_flax
    from torch_bridge.jax_models.function import to_function as to_function
    from torch_bridge.loading import load_model as load_model
    from torch_bridge.plugin import JQuantConfig as JQuantConfig
    from torch_bridge.training import MoQ as MoQ

# With no transformers, or an old one, the names that need it raise this error when they are used.
with contextlib.suppress(ImportError):
    importlib.import_module("torch_bridge.plugin")

_HOMES = {
    "JQuantConfig": "plugin",
    "MoQ": "training",
    "from_flax": "jax_models.flax_variables",
    "load_model": "loading",
    "to_flax": "jax_models.flax_variables",
    "to_function": "jax_models.function",
    "to_jax": "jax_arrays",
    "to_torch": "jax_arrays",
}

# Paths that pickles from earlier releases hold.
_MOVED = {"exchange": "jax_arrays", "variables": "jax_models.flax_variables"}
for _old, _new in _MOVED.items():
    _moved.alias(f"torch_bridge.{_old}", f"torch_bridge.{_new}", renamed={})

__all__ = [
    "QuantEmbedding",
    "QuantLinear",
    "compare",
    "dequantize_model",
    "quantize_model",
    *_HOMES,
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torch_bridge' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torch_bridge.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
