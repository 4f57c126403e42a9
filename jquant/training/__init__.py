"""Training toward low precision: MoQ, layers that round as they train, and QLoRA."""

from jquant.training import linen, nnx
from jquant.training.fake import fake_quantize
from jquant.training.hessian import eigenvalues
from jquant.training.lora import init_adapters, merge_adapters, with_adapters
from jquant.training.packing import moq_grids
from jquant.training.sites import straight_through
from jquant.training.transform import MoQState, moq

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
