"""Runs a torch function past a tensor subclass, which still sees the calls that it makes."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch


def _on_older_torch(func: Callable, types: Any, args: tuple, kwargs: dict) -> Any:
    if func is torch.nn.functional.multi_head_attention_forward:
        # Only this one hands a weight on to `F.linear`. A copy of it skips its own check.
        names = func.__globals__ | {"has_torch_function": lambda _: False}
        return FunctionType(func.__code__.replace(), names, None, func.__defaults__)(
            *args, **kwargs
        )
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


redispatch = getattr(torch.overrides, "redispatch_function", _on_older_torch)
