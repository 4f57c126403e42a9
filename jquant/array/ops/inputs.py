"""A product with a weight that has an inputs part, as `jquant.formats.spec` defines it."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jquant.array.ops import backends
from jquant.array.ops.backends import Weights
from jquant.array.ops.gather import gathered_matmul
from jquant.array.ops.rounding import rotated, rounded, to_codes
from jquant.array.ops.rules import Plan, planned_matmul
from jquant.array.quant_array import QuantArray, input_parts, with_spec, without_inputs
from jquant.array.quant_array import parts as all_parts
from jquant.array.sharding.auto_axes import has_auto_axes
from jquant.array.sharding.placement import all_gather, is_sharded
from jquant.cpu import describe
from jquant.formats.activations import Activations

Product = Callable[[jax.Array, Weights, Plan], list[jax.Array]]


@functools.partial(jax.jit, static_argnames="plan")
def prepared_matmul(x: jax.Array, weights: tuple[QuantArray, ...], plan: Plan) -> list[jax.Array]:
    """As `planned_matmul`. If there are several weights, they treat their inputs alike."""
    first, rows = weights[0], jnp.atleast_2d(x)
    ys = _apply(planned_matmul, rows, weights, _rows(first), _batch_axes(rows, first), plan)
    return [y[..., 0, :] if x.ndim == 1 else y for y in ys]


@functools.partial(jax.jit, static_argnames="plan")
def prepared_gather(x: jax.Array, q: QuantArray, index: jax.Array, plan: Plan) -> jax.Array:
    """As `gathered_matmul`. Each row goes through the inputs part of the member that it names."""

    def product(x: jax.Array, weights: Weights, plan: Plan) -> list[jax.Array]:
        return [gathered_matmul(x, weights[0], index, plan)]

    # A row that names no member gets its NaN from the product. Here it would spoil a shared scale.
    take = functools.partial(jnp.take, indices=index, axis=0, fill_value=0)
    parts = {name: take(all_gather(part)[:, 0]) for name, part in _rows(q).items()}
    return _apply(product, x, (q,), parts, tuple(range(x.ndim - 1)), plan)[0]


def transformed(x: jax.Array, parts: Mapping[str, jax.Array], hadamard: int) -> jax.Array:
    """Float32 inputs as they are just before rounding. The parts are rows."""
    x = x.astype(jnp.float32)
    x = x - parts["input_shift"] if "input_shift" in parts else x
    x = x * parts["input_scale"] if "input_scale" in parts else x
    return rotated(x, hadamard)


def _batch_axes(x: jax.Array, q: QuantArray) -> tuple[int, ...]:
    """The axes along which rows meet the same member of the weight."""
    stack = range(x.ndim - q.ndim, x.ndim - 2)
    return tuple(axis for axis in range(x.ndim - 1) if axis not in stack)


def _rows(q: QuantArray) -> dict[str, jax.Array]:
    """Each part as [..., 1, features], to broadcast against rows."""
    return {n: p.mT if n.startswith("input") else p for n, p in input_parts(q).items()}


def _apply(
    product: Product,
    x: jax.Array,
    weights: Weights,
    parts: Mapping[str, jax.Array],
    batch: tuple[int, ...],
    plan: Plan,
) -> list[jax.Array]:
    how, inner = weights[0].spec.activations or Activations(), _widened(plan)
    fused = _core_rotates(x, weights, inner)
    x = transformed(all_gather(x, axis=-1), parts, 0 if fused else how.hadamard)
    weights = tuple(
        with_spec(without_inputs(q), activations=how if fused else None) for q in weights
    )
    if how.format is None:
        ys = product(x, weights, inner)
    elif how.has_integer_product and inner.dtype == jnp.float32:
        # The CPU's int8 kernel takes whole numbers from -127 to 127 as they are.
        exact = not how.full_range and all(q.scheme.row.kind == "int" for q in weights)
        codes, step = to_codes(x, _peaks(x, how, parts, batch), how)
        ys = [y * step for y in product(codes, weights, inner._replace(fast=plan.fast or exact))]
    else:
        ys = product(_rounded_values(x, how, parts, batch), weights, inner._replace(fast=False))
    ys = [y + parts["output_shift"] if "output_shift" in parts else y for y in ys]
    return [y.astype(plan.dtype) for y in ys]


def _core_rotates(x: jax.Array, weights: Weights, plan: Plan) -> bool:
    """As ops of XLA, rotations would take a fifth of a small model's decoding step.

    The weights then keep their rotation. To XLA's product, they decode with it undone.
    """
    on_core = "cpu" in plan.backends and backends.default_platform() == "cpu"
    is_split = any(is_sharded(q, x) or has_auto_axes(x, q) for q in weights)
    return on_core and not is_split and describe.rotates(weights[0].spec, all_parts(weights[0]))


def _widened(plan: Plan) -> Plan:
    """In float32, unless the GPU's kernels, which take only 16 bits, are to run."""
    if "pallas" in plan.backends and not (plan.fall_back and backends.default_platform() == "cpu"):
        return plan
    names = tuple(name for name in plan.backends if name != "pallas")
    return plan._replace(dtype=jnp.dtype(jnp.float32), backends=names)


def _rounded_values(
    x: jax.Array, how: Activations, parts: Mapping[str, jax.Array], batch: tuple[int, ...]
) -> jax.Array:
    if not how.threshold:
        return rounded(x, _peaks(x, how, parts, batch), how)
    large = jnp.abs(x) > how.threshold
    peaks = _peaks(jnp.where(large, 0, x), how, parts, batch)
    # As in LLM.int8, a feature that is large in one row stays float in all: [..., 1, in].
    return jnp.where(large.any(batch, keepdims=True), x, rounded(x, peaks, how))


def _peaks(
    x: jax.Array, how: Activations, parts: Mapping[str, jax.Array], batch: tuple[int, ...]
) -> jax.Array:
    if how.is_static:
        return parts["input_peak"]
    if not how.group:
        axes = (*batch, -1) if how.scale == "tensor" else -1
        return jnp.abs(x).max(axes, keepdims=True, initial=0)
    *lead, inputs = x.shape
    group = min(how.group, inputs)
    padded = jnp.pad(jnp.abs(x), [(0, 0)] * len(lead) + [(0, -inputs % group)])
    peaks = padded.reshape(*lead, -(-inputs // group), group).max(-1)
    return peaks.repeat(group, -1)[..., :inputs]
