"""Keeps `scan` from copying packed weights. NNX tells a variable nothing when it is scanned, so
each stack becomes an index (see `transform.stacks`) for the length of a call to the model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import errors, nnx

from jquant.array import is_packed
from jquant.nnx.variables import Converted
from jquant.transform import stacks


@functools.cache
def hoisting_class(cls: type) -> type:
    """A subclass whose own public methods run with the stacks hoisted."""
    methods = {
        name: _hoisting(method)
        for name, method in inspect.getmembers_static(cls, inspect.isfunction)
        if name == "__call__" or not (name.startswith("_") or hasattr(nnx.Module, name))
    }
    return type(cls.__name__, (cls,), {**methods, "__module__": cls.__module__})


def _hoisting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as hoisted:
            for _, node in nnx.iter_graph(self):
                if isinstance(node, Converted) and _is_traced(node) and node.stack_shape:
                    # A model that `jit` closes over cannot be changed, and is scanned as it is.
                    with contextlib.suppress(errors.TraceContextError):
                        hoisted.enter_context(_as_index(node))
            return method(self, *args, **kwargs)

    return call


def _is_traced(variable: Converted) -> bool:
    """A traced variable belongs to this call alone, so no other thread sees it change."""
    q = variable.get_raw_value()
    return is_packed(q) and isinstance(q.codes, jax.core.Tracer)


@contextlib.contextmanager
def _as_index(variable: Converted) -> Iterator[None]:
    q = variable.get_raw_value()
    variable.set_raw_value(stacks.hoist(q, len(variable.stack_shape)))
    try:
        yield
    finally:
        variable.set_raw_value(q)
