"""Runs an NNX model's methods through the transform, as functions of its state."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jquant.array import is_packed, trees
from jquant.nnx.layers import QuantEmbed, QuantLinear
from jquant.nnx.variables import Converted
from jquant.transform import tracing
from jquant.utils.errors import notice_once

# A converted layer of exactly these classes is an instance of its Quant twin.
_TWINS: dict[type, type] = {nnx.Linear: QuantLinear, nnx.Embed: QuantEmbed}
# Arguments that a call cannot change behind the trace's back.
_VALUES = jax.Array, np.ndarray, np.generic, np.dtype, int, float, str, type, jax.sharding.Sharding


def adopt(layer: nnx.Module) -> None:
    """Gives the layer a subclass, whose own methods run on packed weights."""
    object.__setattr__(layer, "__class__", converted_class(float_class(layer)))


def float_class(layer: nnx.Module) -> type:
    return vars(type(layer)).get("_float_class", type(layer))


@functools.cache
def converted_class(cls: type) -> type:
    methods = {
        name: _transformed(method)
        for name, method in inspect.getmembers_static(cls, inspect.isfunction)
        if name == "__call__" or not (name.startswith("_") or hasattr(nnx.Module, name))
    }
    members = dict(_float_class=cls, __module__=cls.__module__, __reduce_ex__=_reduce)
    return type(cls.__name__, (_TWINS.get(cls, cls),), methods | members)


def blank(cls: type) -> Any:
    """Pickles name this function, as the subclass has no name to be found by."""
    return object.__new__(converted_class(cls))


def _reduce(layer: nnx.Module, protocol: int) -> tuple:
    return blank, (float_class(layer),), *object.__reduce_ex__(layer, max(protocol, 2))[2:]


def _transformed(method: Callable[..., Any]) -> Callable[..., Any]:
    """Where the method runs as it is, each layer that it calls is transformed on its own."""

    @functools.wraps(method)
    def call(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        _refuse_stack(self, method)
        weights = [node for _, node in nnx.iter_graph(self, graph=True) if _is_packed(node)]
        if not weights:  # An outer call is being traced.
            return method(self, *args, **kwargs)
        # Outside `jit`, a model's Python code may do anything, so only its layers are traced.
        is_layer = set(map(id, weights)) <= set(map(id, vars(self).values()))
        if is_layer or any(map(_is_traced, jax.tree.leaves((weights, args, kwargs)))):
            try:
                return _traced_call(method, self, args, kwargs)
            except tracing.UNTRACEABLE as error:
                _warn_of_stacks(method, error, weights)
        return method(self, *args, **kwargs)

    return call


def _traced_call(method: Callable[..., Any], layer: nnx.Module, args: tuple, kwargs: Any) -> Any:
    """Runs on a copy, and then gives the variables that it changed their new values."""
    nodes = layer, args, kwargs
    if strangers := [leaf for leaf in _leaves((args, kwargs)) if not _is_value(leaf)]:
        raise tracing.ImpureError(f"it takes a {type(strangers[0]).__name__}, which is no array")
    graph, flat = nnx.flatten(nodes, graph=True)
    packed = dict.fromkeys(at for at, leaf in enumerate(flat.leaves) if _is_packed(leaf))

    def call(arrays: Sequence[Any]) -> Any:
        copies = [leaf.copy() if isinstance(leaf, nnx.Variable) else leaf for leaf in flat.leaves]
        for at, array in zip(packed, arrays, strict=True):
            copies[at].set_raw_value(array)
        before = list(map(_content, copies))
        given, given_args, given_kwargs = copy = nnx.unflatten(
            graph, copies, recreate_variables=False
        )
        result = method(given, *given_args, **given_kwargs)
        after, kept = nnx.flatten(copy, graph=True)
        if after != graph or any(a is not b for a, b in zip(kept.leaves, copies, strict=True)):
            raise tracing.ImpureError("it changes more than the values of variables")
        if any(isinstance(leaf, nnx.Variable | nnx.Pytree) for leaf in _leaves(result)):
            raise tracing.ImpureError("it returns a module or a variable")
        # NNX's own transforms write every variable back, and a packed one has to stay packed.
        now = {at: _content(leaf) for at, leaf in enumerate(copies) if at not in packed}
        changed = {at: new for at, new in now.items() if new is not before[at]}
        return result, changed

    weights = [flat.leaves[at].packed(_name(layer, flat.paths[at])) for at in packed]
    result, changed = tracing.run(call, weights)
    for at, value in changed.items():
        flat.leaves[at].set_raw_value(value)
    return result


def _refuse_stack(layer: nnx.Module, method: Callable[..., Any]) -> None:
    """One of Flax's layers would take the stack's axis for its inputs."""
    for weight in vars(layer).values() if method.__module__.startswith("flax.") else ():
        if type(weight) is Converted and weight.shape != weight.layer_shape:
            raise ValueError(
                f"{type(layer).__name__} was given a whole stack of weights, {weight.shape}. "
                "Packed weights are no nnx.Param: add jquant.nnx.Packed to the filter that scans "
                "or maps the parameters."
            )


def _warn_of_stacks(method: Callable[..., Any], error: Exception, weights: Sequence[Any]) -> None:
    """Layers that are called one by one lose nothing else. A direct read has its own warning."""
    if any(weight.get_raw_value().ndim > weight.packed_rank for weight in weights):
        cause = error if isinstance(error, tracing.ImpureError) else "it reads the values of arrays"
        notice_once(
            f"jquant cannot trace {method.__qualname__} as a whole, as {cause}. So a scan in it "
            "copies each layer's packed weights, which is slower."
        )


def _name(layer: nnx.Module, path: trees.Keys) -> str:
    return trees.dotted((type(layer).__name__, *path[1:]))


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable | nnx.Pytree))


def _is_value(leaf: object) -> bool:
    return isinstance(leaf, (*_VALUES, nnx.Variable, nnx.Pytree, jax.P))


def _is_packed(node: object) -> bool:
    return isinstance(node, Converted) and is_packed(node.get_raw_value())


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _content(leaf: Any) -> Any:
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf
