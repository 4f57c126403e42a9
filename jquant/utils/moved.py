"""Keeps a module's old path working, since a pickle names each class by its module."""

import importlib
import sys
import types
from collections.abc import Mapping
from typing import Any


def alias(old: str, new: str, renamed: Mapping[str, str]) -> None:
    """Makes `old` importable. `new` is imported only when one of its names is asked for."""

    def attribute(name: str) -> Any:
        if name.startswith("__"):  # Tools ask every loaded module for its `__file__`.
            raise AttributeError(name)
        return getattr(importlib.import_module(new), renamed.get(name, name))

    module = sys.modules[old] = types.ModuleType(old, f"Now `{new}`.")
    vars(module)["__getattr__"] = attribute
