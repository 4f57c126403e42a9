"""Running a module on a user's sample batches."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn


def as_call(batch: Any) -> tuple[tuple, dict[str, Any]]:
    """A batch is the module's one argument, a tuple of them, or a mapping of keywords."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    # A named tuple, such as a `PackedSequence`, is one argument.
    return batch if type(batch) is tuple else (batch,), {}


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, with no gradients. Each submodule gets its own mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
