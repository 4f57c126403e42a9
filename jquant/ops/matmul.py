"""`matmul`: shapes and types, and the rules that carry a fused kernel through transformations."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.typing import ArrayLike

from jquant.array import QuantArray, check, float_dtype
from jquant.errors import check_choice
from jquant.ops import backends
from jquant.ops.backends import Weights

# "exact", "fast", or anything that `lax.dot_general` takes, which means exact.
Precision = lax.PrecisionLike
Product = Callable[[jax.Array, Weights], list[jax.Array]]

_PRECISIONS = (
    "exact",
    "fast",
    "default",
    "high",
    "highest",
    "bfloat16",
    "tensorfloat32",
    "float32",
)


def matmul(
    x: ArrayLike, q: QuantArray, *, implementation: str = "auto", precision: Precision = "exact"
) -> jax.Array:
    """`x @ dequantize(q)`, without building the float weight.

    Shapes broadcast and types promote as in `jnp.matmul`. Sums are float32.

    Args:
        x: Activations [..., in].
        q: A weight [in, out], or a stack of them.
        implementation: `"xla"`, or a fused back end (`"cpu"`), which raises if it cannot serve.
            `"auto"` takes the fused one for the platform, or else XLA with a warning.
        precision: `"exact"` differs from the float product only by float rounding. `"fast"` lets
            a back end round the activations to int8, in blocks of 32.
    """
    return matmul_each(x, [q], implementation=implementation, precision=precision)[0]


def matmul_each(
    x: ArrayLike, weights: Sequence[QuantArray], *, implementation: str, precision: Precision
) -> list[jax.Array]:
    """`matmul` of one x with each weight; in a single kernel, where the weights allow."""
    check_options(implementation, precision)
    x = jnp.asarray(x)
    plans = [_plan(x, q, implementation) for q in weights]
    options = implementation == "auto", precision == "fast"
    if len(set(plans)) == 1 and all(q.ndim == 2 and q.order is None for q in weights):
        return _matmul(x, tuple(weights), *plans[0], *options)
    return [_matmul(x, (q,), *plan, *options)[0] for q, plan in zip(weights, plans, strict=True)]


def check_options(implementation: str, precision: Precision) -> None:
    check_choice("implementation", implementation, backends.IMPLEMENTATIONS)
    if not isinstance(precision, lax.Precision | lax.DotAlgorithmPreset | tuple | None):
        check_choice("precision", precision, _PRECISIONS)


def _plan(x: jax.Array, q: QuantArray, implementation: str) -> tuple[jnp.dtype, tuple[str, ...]]:
    """The product's type, and the back ends that can compute it."""
    check(q)
    if x.ndim == 0 or x.shape[-1] != q.shape[-2]:
        raise ValueError(
            f"Cannot multiply shapes {x.shape} and {q.shape}: the last axis of x must have "
            f"{q.shape[-2]} features."
        )
    jnp.broadcast_shapes(x.shape[:-2], q.shape[:-2])
    dtype = float_dtype(jnp.result_type(x, q.dtype))
    return dtype, backends.choose(implementation, q, dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _matmul(
    x: jax.Array,
    weights: Weights,
    dtype: jnp.dtype,
    names: tuple[str, ...],
    fall_back: bool,
    fast: bool,
) -> list[jax.Array]:
    x = x.astype(dtype)
    if not names or x.size == 0 or weights[0].size == 0:
        return [backends.xla_matmul(x, q) for q in weights]
    kernel = functools.partial(_run, names=names, fall_back=fall_back, fast=fast)
    return _broadcast(_differentiable(_batchable(kernel)), x, weights)


def _run(x: jax.Array, weights: Weights, **options: Any) -> list[jax.Array]:
    if (order := weights[0].order) is not None:
        x = jnp.take_along_axis(x, order[..., None, :], axis=-1)
    return backends.run(x, tuple(dataclasses.replace(q, order=None) for q in weights), **options)


def _broadcast(product: Product, x: jax.Array, weights: Weights) -> list[jax.Array]:
    """Extends a product of [rows, in] and [in, out] to `jnp.matmul`'s shapes, by `vmap`."""
    q, inner = weights[0], functools.partial(_broadcast, product)
    if q.ndim == 2:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return [y.reshape(*x.shape[:-1], y.shape[-1]) for y in product(rows, weights)]
    if x.ndim != q.ndim:
        return jax.vmap(inner, (0, None) if x.ndim > q.ndim else (None, 0))(x, weights)
    if q.shape[0] == 1:
        return jax.vmap(inner, (0, None))(x, jax.tree.map(lambda part: part[0], weights))
    return jax.vmap(inner)(jnp.broadcast_to(x, (q.shape[0], *x.shape[1:])), weights)


def _batchable(kernel: Product) -> Product:
    """Under `vmap`, mapped activations become more rows, and a mapped weight a stack."""
    product = jax.custom_batching.custom_vmap(lambda x, weights: kernel(x, weights))

    @product.def_vmap
    def rule(size: int, mapped: list[Any], x: jax.Array, weights: Weights) -> tuple[list, list]:
        def with_axis(part: jax.Array, has_axis: bool) -> jax.Array:
            return part if has_axis else jnp.broadcast_to(part, (size, *part.shape))

        *stack, rows, inputs = x.shape[mapped[0] :]
        if size == 0:
            ys = [jnp.zeros((0, *stack, rows, q.shape[-1]), x.dtype) for q in weights]
        elif any(jax.tree.leaves(mapped[1])):
            ys = product(*jax.tree.map(with_axis, (x, weights), tuple(mapped)))
        else:
            ys = product(jnp.moveaxis(x, 0, -3).reshape(*stack, size * rows, inputs), weights)
            ys = [jnp.moveaxis(y.reshape(*stack, size, rows, -1), -3, 0) for y in ys]
        return ys, [True] * len(ys)

    return product


def _differentiable(kernel: Product) -> Product:
    """Gives the kernel the derivatives of the XLA definition."""
    product = jax.custom_jvp(lambda x, weights: kernel(x, weights))

    def rule(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[list, list]:
        (x, weights), (dx, dweights) = primals, tangents
        dys = [_tangent(x, q, dx, dq) for q, dq in zip(weights, dweights, strict=True)]
        return product(x, weights), dys

    product.defjvp(rule, symbolic_zeros=True)
    return product


def _tangent(x: jax.Array, q: QuantArray, dx: Any, dq: QuantArray) -> jax.Array:
    # The checkpoint makes a backward pass decode again, where it would keep the float weight.
    definition = jax.checkpoint(backends.xla_matmul)
    dy = jnp.zeros((*x.shape[:-1], q.shape[-1]), x.dtype) if _is_zero(dx) else definition(dx, q)
    if all(map(_is_zero, jax.tree.leaves(dq))):
        return dy
    dq = jax.tree.map(lambda d, part: zero_from_primal(part) if _is_zero(d) else d, dq, q)
    return dy + jax.jvp(functools.partial(definition, x), (q,), (dq,))[1]


def _is_zero(tangent: object) -> bool:
    return isinstance(tangent, SymbolicZero)
