"""Keeps a module's old path working, since a pickle names each class by its module."""

import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from typing import Any


def alias(old: str, new: str, renamed: Mapping[str, str]) -> None:
    """Makes `old` importable. `new` is imported only when one of its names is asked for."""

    def attribute(name: str) -> Any:
        if name == "__all__":
            return [key for key in vars(importlib.import_module(new)) if not key.startswith("_")]
        if name.startswith("__"):  # Tools ask every loaded module for its `__file__`.
            raise AttributeError(name)
        return getattr(importlib.import_module(new), renamed.get(name, name))

    module = sys.modules[old] = importlib.util.module_from_spec(ModuleSpec(old, loader=None))
    vars(module).update(__doc__=f"Now `{new}`.", __getattr__=attribute)
    parent, _, child = old.rpartition(".")
    setattr(importlib.import_module(parent), child, module)
