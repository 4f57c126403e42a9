"""Training toward low precision: MoQ, layers that round as they train, and QLoRA."""

import importlib
from typing import TYPE_CHECKING, Any

from jquant.training import linen
from jquant.training.fake import fake_quantize
from jquant.training.hessian import eigenvalues
from jquant.training.lora import init_adapters, merge_adapters, with_adapters
from jquant.training.packing import moq_grids
from jquant.training.sites import straight_through
from jquant.training.transform import MoQState, moq

if TYPE_CHECKING:
    from jquant.training import nnx

__all__ = [
    "MoQState",
    "eigenvalues",
    "fake_quantize",
    "init_adapters",
    "linen",
    "merge_adapters",
    "moq",
    "moq_grids",
    "nnx",
    "straight_through",
    "with_adapters",
]


def __getattr__(name: str) -> Any:
    """Loads `nnx` on first use, so that the rest works where `flax.nnx` does not import."""
    if name != "nnx":
        raise AttributeError(f"module 'jquant.training' has no attribute {name!r}")
    return importlib.import_module("jquant.training.nnx")


def __dir__() -> list[str]:
    return __all__
