"""A torch model as a checkpoint of linen variables."""

from collections.abc import Mapping
from pathlib import Path

from torch import nn

from jquant.params.storage import save_with
from torch_bridge.jax_models.flax_variables import to_flax


def save_as_flax(path: Path, model: nn.Module, files: Mapping[str, bytes]) -> None:
    save_with(path, to_flax(model), files)
