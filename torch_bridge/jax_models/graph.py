"""Runs a graph of `torch.export` on JAX's arrays."""

import collections
import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch_bridge.arrays import numpy_dtype
from torch_bridge.jax_models.aten import OPS, name_of
from torch_bridge.jax_models.aten.reductions import widened
from torch_bridge.jax_models.aten.shapes import strided_positions

_ASSERT = torch.ops.aten._assert_scalar.default
_PLACEMENT = "device", "layout", "pin_memory", "memory_format", "non_blocking"
# Arithmetic on shapes, where `operator`'s would not serve JAX's symbolic sizes.
_OF_SIZES: dict[Any, Callable[..., Any]] = {
    torch.sym_max: jax.core.max_dim,
    torch.sym_min: jax.core.min_dim,
    torch.sym_float: lambda size: size * 1.0,
    torch.sym_not: operator.not_,
    torch.sym_sum: sum,
    **{function: function for function in (math.ceil, math.floor, math.trunc)},
}


def check_supported(module: fx.GraphModule) -> None:
    """Names every operator that cannot run, with the modules that use it."""
    users: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for node in _needed_by(module.graph.output_node()):
        if cause := _unsupported(node):
            users[cause][_module_of(node)] = None
    if users:
        lines = (f"\n  {op} in {', '.join(list(names)[:3])}" for op, names in users.items())
        raise ValueError(
            f"to_function cannot run these operators in JAX:{''.join(lines)}\nWrite those modules "
            "with other operators, or convert the parts of the model around them."
        )


def check_sizes(module: fx.GraphModule, ranges: Mapping[Any, Any], inputs: Sequence[Any]) -> None:
    """A graph holds only for some sizes, and symbolic ones must be sure to be among those."""
    sizes = {
        theirs.node.expr: ours
        for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        for theirs, ours in zip(node.meta["val"].shape, x.shape, strict=False)
        if isinstance(theirs, torch.SymInt)
    }
    for symbol, size in sizes.items():
        low, high = ranges[symbol].lower, ranges[symbol].upper
        if low > 2:  # torch starts every range at 2, though its graphs serve a size of 1.
            _require(f"{size} >= {low}", functools.partial(operator.ge, size, int(low)))
        if high < 2**31 - 1:
            _require(f"{size} <= {high}", functools.partial(operator.le, size, int(high)))
    for check in module.graph.find_nodes(op="call_function", target=_ASSERT):
        if not has_free_unbacked_symbols(claim := check.all_input_nodes[0].meta["val"]):
            _require(f"{claim} for {sizes}", functools.partial(_run, module.graph, inputs, check))


def run(module: fx.GraphModule, inputs: Sequence[Any]) -> Sequence[Any]:
    return _run(module.graph, inputs, module.graph.output_node())


def apply(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], like: Any) -> Any:
    """One of torch's operators, with its rules for types. `like` is what it gives in torch."""
    options = {name: value for name, value in kwargs.items() if name not in _PLACEMENT}
    if options.pop("dtype", None) and isinstance(args[0], jax.Array):
        args = [typed(args[0], like), *args[1:]]
    if torch.Tag.pointwise in op.tags and like.dtype != torch.bool and not like.dtype.is_complex:
        args = [_operand(arg, like) for arg in args]
    result = OPS[name_of(op)](*map(_narrowed, args), **options)
    return list(map(typed, result, like)) if isinstance(like, tuple | list) else typed(result, like)


def typed(value: Any, like: Any) -> Any:
    """An array of the type that JAX has for the tensor's."""
    if value is None or not isinstance(like, torch.Tensor):
        return value
    return jnp.asarray(value).astype(jax.dtypes.canonicalize_dtype(numpy_dtype(like.dtype)))


def check_fits(name: str, value: Any) -> None:
    """JAX would narrow 64-bit integers with no word, and keep only their low bits."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        own = jax.dtypes.canonicalize_dtype(value.dtype)
        if own != value.dtype and (lost := value[value.astype(own) != value]).size:
            raise ValueError(
                f"{name} holds {lost[0]}, which does not fit JAX's {own}. Keep 64 bits with "
                'jax.config.update("jax_enable_x64", True).'
            )


def _require(claim: str, holds: Callable[[], bool]) -> None:
    with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
        if holds():
            return
    raise ValueError(
        f"The module's trace holds only if {claim}. Give jax.export.symbolic_shape that as one of "
        "its constraints, or export for fixed sizes."
    )


def _run(graph: fx.Graph, inputs: Sequence[Any], last: fx.Node) -> Any:
    """The first argument of `last`."""
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in _needed_by(last):
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        try:
            values[node] = _call(node, args, kwargs)
        except Exception as error:
            error.add_note(f"jquant was running {name_of(node.target)} in {_module_of(node)}.")
            raise
    return fx.map_arg(last.args[0], values.__getitem__)


def _call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    op: Any = node.target
    if _is_python(op):
        return _OF_SIZES.get(op, op)(*args, **kwargs)
    if op is torch.ops.aten.as_strided.default:
        args = _over_storage(node.all_input_nodes[0].meta["val"], *args, **kwargs)
        kwargs = {}
    return apply(op, args, kwargs, node.meta["val"])


def _operand(value: Any, like: torch.Tensor) -> Any:
    is_real = isinstance(value, jax.Array) and not jnp.iscomplexobj(value)
    if jax.export.is_symbolic_dim(value) or is_real:
        return widened(typed(value, like))
    return float(value) if type(value) is int and like.is_floating_point() else value


def _narrowed(value: Any) -> Any:
    """Models write the ends of a 64-bit type for "no limit", and for what a mask hides."""
    if type(value) not in (int, float):
        return value
    info: Any = np.iinfo if type(value) is int else np.finfo
    wide, own = info(type(value)), info(jax.dtypes.canonicalize_dtype(type(value)))
    return type(value)({wide.max: own.max, wide.min: own.min}.get(value, value))


def _over_storage(
    like: torch.Tensor, x: jax.Array, size: Any, stride: Any, storage_offset: Any = None
) -> tuple:
    """The arguments of `as_strided`, with x as torch holds it in memory."""
    view = like.shape, like.stride(), like.storage_offset()
    offset = view[2] if storage_offset is None else storage_offset
    if not all(isinstance(n, int) for n in (*view[0], *view[1], *size, *stride, offset)):
        if like.is_contiguous() and view[2] == 0:
            return x, size, stride, offset
        raise ValueError("its input is a view of a symbolic shape. Export for fixed shapes.")
    with jax.ensure_compile_time_eval():
        held, read = np.asarray(strided_positions(*view)), strided_positions(size, stride, offset)
    if not np.isin(read, held).all():
        raise ValueError("it reads memory outside of its input. Give it the whole tensor.")
    if not (like.is_contiguous() and view[2] == 0):
        x = jnp.zeros(held.max(initial=0) + 1, x.dtype).at[strided_positions(*view)].set(x)
    return x, size, stride, offset


def _needed_by(last: fx.Node) -> Iterator[fx.Node]:
    """The calls that lead to it. So checks of values are left out, as `jit` cannot raise."""
    needed = set(last.all_input_nodes)
    for node in reversed(last.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    return (node for node in last.graph.nodes if node in needed and node.op == "call_function")


def _is_python(op: Any) -> bool:
    return op in _OF_SIZES or op.__module__ == "_operator"


def _unsupported(node: fx.Node) -> str | None:
    op: Any = node.target
    if _is_python(op):
        return None
    if _is_sized_by_data(node) and not any(map(_is_sized_by_data, node.all_input_nodes)):
        return f"{name_of(op)} (the shape of its result depends on the data)"
    if name_of(op) in OPS:
        return None
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return name_of(op) + " (it draws random numbers)" * is_random


def _is_sized_by_data(node: fx.Node) -> bool:
    results = jax.tree.leaves(node.meta.get("val"))
    return any(has_free_unbacked_symbols(x.shape) for x in results if isinstance(x, torch.Tensor))


def _module_of(node: fx.Node) -> str:
    path, kind = list(node.meta.get("nn_module_stack", {"": ("", "module")}).values())[-1]
    name = path.partition(".")[2]  # The first word is the wrapper's.
    return f"{name} ({kind.rpartition('.')[2]})" if name else kind.rpartition(".")[2]
