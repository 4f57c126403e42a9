"""Rewrites packed weights, with no change to what they compute, until they can be joined.

An axis counts as the parts hold it: -2 is the inputs and -1 the outputs.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array.ops import retiling
from jquant.array.ops.adapters import frozen
from jquant.array.ops.decode import dequantize
from jquant.array.ops.relayout import relayout
from jquant.array.quant_array import QuantArray, matrix_size, parts, with_spec
from jquant.formats.activations import Activations
from jquant.formats.spec import GRIDS
from jquant.utils.errors import notice_once

Weights = list[QuantArray]


def aligned(weights: Weights, axis: int) -> Weights:
    """Weights with the same kinds of parts. Joined along their outputs, they also share inputs."""
    weights = _with_same_parts(_with_same_table(_with_same_activations(weights, axis)))
    if axis == -1:
        weights = _with_same_inputs(weights)
    dtype = jnp.result_type(*(q.dtype for q in weights))
    mixed = [n for n in GRIDS if len({getattr(getattr(q, n), "dtype", 0) for q in weights}) > 1]
    return [_widened(q, mixed).astype(dtype) for q in weights]


def unpermuted(q: QuantArray) -> QuantArray:
    new = retiling.without_order(q)
    if new.scale.size > q.scale.size:
        notice_once(
            f"jquant undoes the order of a {q.scheme} weight's inputs, which gives each input "
            "scales of its own, and can take more memory than floats. To keep the order, cut along "
            "the outputs, and join weights of one order outside of jit."
        )
    return new


def shift_products(q: QuantArray, start: int = 0, stop: int | None = None) -> jax.Array:
    """What the shifts of these inputs take out of a product, as [..., 1, out]."""
    assert q.input_shift is not None
    w = dequantize(with_spec(frozen(q), transposed=False), jnp.float32)
    return (q.input_shift * w)[..., start:stop, :].sum(-2, keepdims=True)


def _with_same_activations(weights: Weights, axis: int) -> Weights:
    """Static peaks that differ can become a peak for each input."""
    hows = [q.spec.activations for q in weights]
    all_static = all(how and how.is_static for how in hows)
    if all_static and (len(set(hows)) > 1 or (axis == -2 and not _equal(weights, "input_peak"))):
        weights = list(map(_with_peak_per_input, weights))
    for q in weights:
        if q.spec.activations != weights[0].spec.activations:
            raise _refusal(weights[0], q, "activations")
    return weights


def _with_peak_per_input(q: QuantArray) -> QuantArray:
    assert q.spec.activations is not None
    assert q.input_peak is not None
    how = dataclasses.replace(q.spec.activations, scale="abs_max_channel_wise")
    peak = jnp.broadcast_to(q.input_peak, (*q.shape[:-2], matrix_size(q)[0], 1))
    return with_spec(dataclasses.replace(q, input_peak=peak), activations=how)


def _with_same_table(weights: Weights) -> Weights:
    if len({q.spec.layout for q in weights}) > 1:
        weights = relayout(weights)
    if len({q.scheme.symmetric for q in weights}) > 1:
        weights = [_asymmetric(q) if q.scheme.symmetric else q for q in weights]
    return weights


def _asymmetric(q: QuantArray) -> QuantArray:
    """Signed integers are unsigned ones, less a zero point."""
    zero: Any = retiling.with_parts(q, ["zero"]).zero
    q = dataclasses.replace(q, zero=zero.astype(jnp.float32) - float(q.scheme.table[0]))
    return with_spec(q, scheme=dataclasses.replace(q.scheme, symmetric=False))


def _with_same_parts(weights: Weights) -> Weights:
    names = {name for q in weights for name in parts(q)}
    return [retiling.with_parts(q, names) for q in weights]


def _with_same_inputs(weights: Weights) -> Weights:
    """What differs moves from the inputs into the weights, where no rounding stands between."""
    how = weights[0].spec.activations or Activations()
    if not _equal(weights, "order"):
        weights = list(map(unpermuted, weights))
    if not (how.format or _equal(weights, "input_shift")):
        weights = list(map(_unshifted, weights))
    if not (how.format or how.hadamard or _equal(weights, "input_scale")):
        weights = list(map(retiling.without_input_scale, weights))
    for name in "input_shift", "input_scale", "input_peak":
        if not _equal(weights, name):
            weights = [_sharing(weights, name), *weights[1:]]
    return weights


def _unshifted(q: QuantArray) -> QuantArray:
    assert q.input_shift is not None
    assert q.output_shift is not None
    zeros, shift = jnp.zeros_like(q.input_shift), q.output_shift - shift_products(q)
    return dataclasses.replace(q, input_shift=zeros, output_shift=shift)


def _sharing(weights: Weights, name: str) -> QuantArray:
    """The first weight, whose part all must have. Under `jit` nothing can raise, so NaN tells."""
    first, part = weights[0], getattr(weights[0], name)
    for q in weights[1:]:
        same = jnp.array_equal(part, getattr(q, name))
        if not isinstance(same, jax.core.Tracer) and not same:
            raise _refusal(first, q, name)
        part = jnp.where(same, part, jnp.nan)
    return dataclasses.replace(first, **{name: part})


def _equal(weights: Weights, name: str) -> bool:
    """Whether all are known to have the same part, or none has it."""
    first, *others = (getattr(q, name) for q in weights)
    if all(other is first for other in others):
        return True
    traced = any(isinstance(part, jax.core.Tracer) for part in (first, *others))
    return not traced and all(np.array_equal(first, other) for other in others)


def _widened(q: QuantArray, grids: list[str]) -> QuantArray:
    return dataclasses.replace(q, **{name: getattr(q, name).astype(jnp.float32) for name in grids})


def _refusal(a: QuantArray, b: QuantArray, trait: str) -> ValueError:
    return ValueError(
        f"Cannot join {a!r} and {b!r}, which differ in their {trait}: one weight rotates and "
        "rounds its inputs in one way. Keep them apart, or join the float weights and pack those."
    )
