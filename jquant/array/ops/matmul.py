"""`matmul`: its arguments, shapes and types."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jquant.array.ops import adapters, backends
from jquant.array.ops.gather import check_index, gathered_matmul
from jquant.array.ops.inputs import prepared_gather, prepared_matmul
from jquant.array.ops.rules import Plan, planned_matmul
from jquant.array.quant_array import QuantArray, check, float_dtype, has_inputs, input_parts
from jquant.utils.errors import check_choice
from jquant.utils.forks import check_not_forked

# "exact", "fast", or anything that `lax.dot_general` takes, which means exact.
Precision = lax.PrecisionLike

_LAX_PRECISIONS = ("default", "high", "highest", "bfloat16", "tensorfloat32", "float32")


def matmul(
    x: ArrayLike,
    q: QuantArray,
    *,
    implementation: str = "auto",
    precision: Precision = "exact",
    index: ArrayLike | None = None,
) -> jax.Array:
    """`x @ dequantize(q)`, without building the float weight.

    Shapes broadcast and types promote as in `jnp.matmul`. Sums are float32. If the weight was
    packed with `activations`, x goes through those first, at any precision.

    Args:
        x: Activations [..., in].
        q: A weight [in, out], or a stack of them.
        implementation: `"xla"`, or a fused back end (`"cpu"`, `"pallas"`), which raises if it
            cannot serve. `"auto"` takes the fused one for the platform, or else XLA with a warning.
        precision: `"exact"` differs from the float product only by float rounding. `"fast"` lets
            a back end round the activations, and a table such as nf4's: on a CPU to int8, in
            blocks of 32, and on a GPU from float32 to bfloat16.
        index: For a stack [members, in, out], the member that each row multiplies: integers that
            broadcast to `x.shape[:-1]`. As in `take`, one out of range gives NaN.

    Returns:
        The product [..., out], in the type that `x` and `q.dtype` promote to.

    Examples:
        >>> x, q = jnp.ones((2, 64)), jquant.quantize(jnp.eye(64), "int8")
        >>> y = jquant.matmul(x, q)  # Or `x @ q`.
        >>> y.shape, bool(jnp.allclose(y, x, atol=0.01))
        ((2, 64), True)
    """
    if index is None:
        return matmul_each(x, [q], implementation=implementation, precision=precision)[0]
    check_not_forked()
    x = jnp.asarray(x)
    plan, index = plan_for(x, q, implementation, precision), jnp.asarray(index)
    check_index(x, q, index)
    return indexed_matmul(x, q, index, plan._replace(most_members=index.size))


def indexed_matmul(x: jax.Array, q: QuantArray, index: jax.Array, plan: Plan) -> jax.Array:
    """`matmul` with an index, once its arguments are checked."""
    y = (prepared_gather if _prepares(q) else gathered_matmul)(x, adapters.frozen(q), index, plan)
    return adapters.add_product(y, x, q, index)


def matmul_each(
    x: ArrayLike, weights: Sequence[QuantArray], *, implementation: str, precision: Precision
) -> list[jax.Array]:
    """`matmul` of one x with each weight; in a single kernel, where the weights allow."""
    check_not_forked()
    x = jnp.asarray(x)
    plans = [plan_for(x, q, implementation, precision) for q in weights]
    if len(set(plans)) == 1 and all(_shares_inputs(q, weights[0]) for q in weights):
        return _product(x, tuple(weights), plans[0])
    jnp.broadcast_shapes(x.shape[:-2], *(q.shape[:-2] for q in weights))
    return [_product(x, (q,), plan)[0] for q, plan in zip(weights, plans, strict=True)]


def check_options(implementation: str, precision: Precision) -> None:
    check_choice("implementation", implementation, backends.IMPLEMENTATIONS)
    if not isinstance(precision, lax.Precision | lax.DotAlgorithmPreset | tuple | None):
        check_choice("precision", precision, ("exact", "fast", *_LAX_PRECISIONS))


def _product(x: jax.Array, weights: tuple[QuantArray, ...], plan: Plan) -> list[jax.Array]:
    product = prepared_matmul if _prepares(weights[0]) else planned_matmul
    ys = product(x, tuple(map(adapters.frozen, weights)), plan)
    return [adapters.add_product(y, x, q) for y, q in zip(ys, weights, strict=True)]


def _prepares(q: QuantArray) -> bool:
    """A product that contracts the outputs has no inputs to treat, and decodes the weight."""
    return has_inputs(q) and not q.spec.transposed


def _shares_inputs(q: QuantArray, first: QuantArray) -> bool:
    alike = q.spec.activations == first.spec.activations and _prepares(q) == _prepares(first)
    return alike and q.ndim == 2 and q.order is None and not input_parts(q)


def plan_for(x: jax.Array, q: QuantArray, implementation: str, precision: Precision) -> Plan:
    check(q)
    check_options(implementation, precision)
    if x.ndim == 0 or x.shape[-1] != q.shape[-2]:
        raise ValueError(
            f"Cannot multiply shapes {x.shape} and {q.shape}: the last axis of x must have "
            f"{q.shape[-2]} features."
        )
    dtype = float_dtype(jnp.result_type(x, q.dtype))
    fast = precision == "fast"
    names = backends.choose(implementation, q, dtype, fast)
    return Plan(dtype, names, fall_back=implementation == "auto", fast=fast)


QuantArray.__rmatmul__ = lambda q, x: matmul(x, q)
