"""Fits shifts, smoothing and static peaks to a layer's sample inputs, as PaddleSlim does."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jquant.formats.activations import Activations, check_blocks
from jquant.formats.scheme import Scheme
from jquant.quantizer.inputs import Inputs
from jquant.utils.errors import briefly

_LEAST_DIVISOR = 1e-5


EMPTY_BATCHES = "The calibration batches are empty. Give some of the model's real inputs."


def listed_batches(batches: Any) -> list[Any]:
    """What either framework's `calibrate=` was given, checked."""
    lone = hasattr(batches, "shape") or isinstance(batches, Mapping | str)
    if lone or not isinstance(batches, Iterable):
        raise ValueError(
            f"calibrate= takes a list of batches, not {briefly(batches)}. A batch is the model's "
            "argument, or a tuple of its arguments. Only `jquant.load_model` takes 'quick', "
            "'self' or text."
        )
    if not (listed := list(batches)):
        raise ValueError("calibrate= holds no batch. Give some of the model's real inputs.")
    return listed


def fit_inputs(
    batches: Sequence[jax.Array],
    weights: Sequence[jax.Array],
    schemes: Sequence[Scheme | None],
    after_norm: bool,
) -> list[Inputs | None]:
    """The inputs part of each of the layers that share one input.

    Args:
        batches: Float32 [samples, rows, in].
        weights: Each layer's, as float32 [in, out].
        schemes: Each layer's. Those with the same activations get the same shift and smoothing.
        after_norm: Whether the input is a norm's output.
    """
    asked = [scheme.activations if scheme else None for scheme in schemes]
    shared = {}
    for how in filter(None, dict.fromkeys(asked)):
        alike = [w for w, other in zip(weights, asked, strict=True) if other == how]
        shared[how] = _fit(batches, alike, how, after_norm or not how.only_after_norms)
    pairs = zip(asked, weights, strict=True)
    return [None if how is None else with_output_shift(shared[how], w) for how, w in pairs]


def _fit(
    batches: Sequence[jax.Array], weights: Sequence[jax.Array], how: Activations, moves: bool
) -> Inputs:
    """Each step is measured on the inputs as the steps before it leave them."""
    check_blocks(how.hadamard, len(weights[0]))
    parts: dict[str, jax.Array] = {}
    if how.shift and moves:
        parts["input_shift"] = functools.reduce(lambda a, b: (a + b) / 2, map(_middle, batches))
    if how.smooth and moves:
        shifted = _sample_peaks(batches, Inputs(Activations(), dict(parts)))
        parts["input_scale"] = _smoothing(jnp.concatenate(shifted), weights, how.smooth)
    if how.is_static:
        parts["input_peak"] = _observe(_sample_peaks(batches, Inputs(how, dict(parts))), how.scale)
    if not all(jnp.isfinite(part).all() for part in parts.values()):
        raise ValueError("its sample inputs hold NaN or infinity. Calibrate on finite ones.")
    return Inputs(how, parts)


@jax.jit
def _middle(x: jax.Array) -> jax.Array:
    return (x.min((0, 1)) + x.max((0, 1))) / 2


def _sample_peaks(batches: Sequence[jax.Array], inputs: Inputs) -> list[jax.Array]:
    """For each batch, [samples, in]."""
    return [_peaks(x, inputs) for x in batches]


@jax.jit
def _peaks(x: jax.Array, inputs: Inputs) -> jax.Array:
    return jnp.abs(inputs.map_inputs(x)).max(1)


@jax.jit
def _smoothing(peaks: jax.Array, weights: Sequence[jax.Array], alpha: float) -> jax.Array:
    """One over SmoothQuant's divisor. A feature that no weight reads is left as it is."""
    rows = functools.reduce(jnp.maximum, [jnp.abs(w).max(1) for w in weights])
    divisor = jnp.maximum(peaks.max(0) ** alpha / rows ** (1 - alpha), _LEAST_DIVISOR)
    return jnp.where(rows > 0, 1 / divisor, 1)


@functools.partial(jax.jit, static_argnames="observer")
def _observe(peaks: Sequence[jax.Array], observer: str) -> jax.Array:
    if observer == "avg":
        return jnp.stack([batch.max(1).mean() for batch in peaks]).mean(keepdims=True)
    each = jnp.concatenate(peaks).max(0)
    return each if observer == "abs_max_channel_wise" else each.max(keepdims=True)


def with_output_shift(inputs: Inputs, w: jax.Array) -> Inputs:
    """Adds what gives back to a product with w [in, out] that which the shift took out."""
    if "input_shift" not in inputs.parts:
        return inputs
    lost = jnp.matmul(inputs.parts["input_shift"], w, precision="highest")
    return Inputs(inputs.how, {**inputs.parts, "output_shift": lost})
