"""The GPU product as a primitive, so that kernels are traced only when lowering for a GPU.

That is also the first moment at which the card is known, and so where fallbacks are decided.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jquant.array import QuantArray
from jquant.errors import notice_once
from jquant.gpu import support
from jquant.ops.definition import xla_matmul
from pallas_kernels import tiles

Product = Callable[[jax.Array, QuantArray], jax.Array]

_product = Primitive("jquant_gpu_matmul")


def matmul(x: jax.Array, weights: Sequence[QuantArray], fall_back: bool) -> list[jax.Array]:
    """The product of x [*stack, rows, in] with each weight [*stack, in, out]."""
    flat = [jax.tree.flatten(q.astype(x.dtype)) for q in weights]
    return [_product.bind(x, *leaves, tree=tree, fall_back=fall_back) for leaves, tree in flat]


def _choose(rows: int, q: QuantArray, partitioned: bool) -> Product | str:
    """What computes the product, or else why no kernel can."""
    if reason := support.unavailable():
        return reason
    from jquant.gpu import kernel, selfcheck

    card = support.card()
    chosen = tiles.choose(kernel.problem(rows, q), card)
    if chosen is None:
        return xla_matmul
    if partitioned:
        return (
            "a GPU kernel would gather its operands from every device; place the weight with "
            "jquant.shard, or multiply inside jax.shard_map"
        )
    if support.can_run() and (failure := selfcheck.failure(q, chosen, card)):
        return (
            f"on the {card.name}, the kernel for {q.scheme} and {q.dtype} {failure}; please "
            "report this with the output of `make gpu-check`"
        )
    return functools.partial(kernel.product, tiles=chosen, card=card)


def _lower(context: Any, *arguments: Any, tree: Any, fall_back: bool) -> Any:
    x, q = context.avals_in[0], tree.unflatten(context.avals_in[1:])
    product = _choose(x.shape[-2], q, _is_partitioned(context.module_context.axis_context))
    if isinstance(product, str):
        if not fall_back:
            raise ValueError(
                f"implementation='pallas' cannot multiply by {q!r}: {product}. "
                "implementation='auto' falls back to XLA."
            )
        notice_once(f"jquant multiplies in XLA, which is slower: {product}.")
        product = xla_matmul
    return mlir.lower_fun(_on_leaves(product, tree), multiple_results=False)(context, *arguments)


def _is_partitioned(axes: Any) -> bool:
    """Whether XLA may split the operands over devices, which it cannot do to a kernel."""
    if hasattr(axes, "manual_axes"):
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices > 1


@functools.lru_cache(maxsize=1024)
def _result_type(*types: Any, tree: Any, fall_back: bool) -> Any:
    """That of the definition, with its sharding and the mesh axes that it varies over."""
    return jax.make_jaxpr(_on_leaves(xla_matmul, tree))(*types).out_avals[0]


def _run_eagerly(*arguments: jax.Array, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_product.bind, **params))(*arguments)


def _on_leaves(product: Product, tree: Any) -> Callable[..., jax.Array]:
    return lambda x, *leaves: product(x, tree.unflatten(leaves))


_product.def_abstract_eval(_result_type)
_product.def_impl(_run_eagerly)
mlir.register_lowering(_product, _lower, platform="cuda")
