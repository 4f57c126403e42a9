"""A GPU kernel as a primitive, so that it is imported and traced only when lowering for a GPU.

That is also the first moment at which the card is known, and so where fallbacks are decided.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jquant.array.ops.gpu import support

Function = Callable[..., Any]


class Op(NamedTuple):
    """A function of trees of arrays, which a kernel may compute.

    Attributes:
        definition: The function in XLA.
        choose: Gives the function to lower. It is called with why no kernel at all can run, or
            None, and then with the types of the arguments.
    """

    definition: Function
    choose: Callable[..., Function]


def call(op: Op, *args: Any) -> Any:
    """The op, in a program for CUDA. It has no rules for `vmap` or derivatives."""
    leaves, tree = jax.tree.flatten(args)
    _, results = _traced(op, tree, *map(jax.typeof, leaves))
    return results.unflatten(_primitive.bind(*leaves, op=op, tree=tree))


def _lower(context: Any, *operands: Any, op: Op, tree: Any) -> Any:
    function = op.choose(_unsupported_reason(context), *tree.unflatten(context.avals_in))
    # Pallas refuses to write to an array that varies over a mesh, which no longer matters here.
    types = [jax.core.ShapedArray(t.shape, t.dtype, sharding=t.sharding) for t in context.avals_in]
    return _lowering(function, tree)(context.replace(avals_in=types), *operands)


def _lower_elsewhere(context: Any, *operands: Any, op: Op, tree: Any) -> Any:
    """An export for several platforms may lower the CUDA branch for each of them."""
    return _lowering(op.definition, tree)(context, *operands)


def _lowering(function: Function, tree: Any) -> Function:
    return mlir.lower_fun(lambda *leaves: jax.tree.leaves(function(*tree.unflatten(leaves))))


def _unsupported_reason(context: Any) -> str | None:
    if reason := support.unavailable():
        return reason
    if _is_partitioned(context.module_context.axis_context):
        return (
            "a GPU kernel would gather its operands from every device; place the weight with "
            "jquant.shard, or multiply inside jax.shard_map"
        )
    if any(support.is_symbolic(each.shape) for each in context.avals_in):
        return "a GPU kernel is compiled for fixed sizes; export with no symbolic dimension"
    return None


def _is_partitioned(axes: Any) -> bool:
    """Whether XLA may split the operands over devices, which it cannot do to a kernel."""
    if hasattr(axes, "manual_axes"):
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices > 1


@functools.lru_cache(maxsize=1024)
def _traced(op: Op, tree: Any, *types: Any) -> tuple[list[Any], Any]:
    """The definition's results: their types, with shardings and varying axes, and their tree."""
    jaxpr, shapes = jax.make_jaxpr(op.definition, return_shape=True)(*tree.unflatten(types))
    return jaxpr.out_avals, jax.tree.structure(shapes)


def _run_eagerly(*leaves: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_primitive.bind, **params))(*leaves)


_primitive = Primitive("jquant_gpu_kernel")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *types, op, tree: _traced(op, tree, *types)[0])
_primitive.def_impl(_run_eagerly)
mlir.register_lowering(_primitive, _lower, platform="cuda")
mlir.register_lowering(_primitive, _lower_elsewhere)
