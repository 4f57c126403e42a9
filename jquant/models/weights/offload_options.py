"""Reads `load_model`'s `memory_budget` and `offload`."""

import math
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jquant.config.config import QuantConfig
from jquant.config.deepspeed import Placement
from jquant.models.weights.offload import Offload
from jquant.utils.system import cache_folder

Size = int | float | str
Place = str | os.PathLike[str]

_SIZE = re.compile(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", re.ASCII)


def offload_for(
    budget: Size | None, place: Place | None, config: QuantConfig | None, mesh: object
) -> Offload | None:
    """How to offload, if the arguments or else the config ask for it."""
    asked = Placement() if config is None else config._placement
    if place is None:
        place = asked.offload if asked.folder is None else Path(asked.folder)
    if budget is None and place is None:
        return None
    if mesh is not None:
        raise ValueError("A model is either offloaded or spread over a mesh. Leave one out.")
    return Offload(None if budget is None else _bytes(budget), _folder(place))


def _bytes(size: Size) -> int:
    value: Any = size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        value = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    if not (is_number and 1 <= value < math.inf):
        raise ValueError(f"memory_budget is {size!r}, but must be bytes or a size such as '2GB'.")
    return int(value)


def _folder(place: Place | None) -> Path | None:
    on_cpu = jax.default_backend() == "cpu"
    if place == "host" and on_cpu:
        warnings.warn(
            "On a CPU, weights offloaded to host memory take as much room as before, and run "
            "slower. Offload to 'disk', which DeepSpeed calls 'nvme'.",
            stacklevel=4,
        )
    if place == "host" or (place is None and not on_cpu):
        return None
    if place is None or place == "disk":
        return cache_folder()
    if not isinstance(place, str | os.PathLike) or not Path(place).expanduser().is_dir():
        raise ValueError(
            f"Cannot offload to {str(place)!r}. Choose 'host', 'disk' or a folder that exists."
        )
    return Path(place).expanduser()
