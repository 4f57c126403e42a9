"""Weights that carry each thing that one can, and what they compute, in float64."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jquant
from jquant.formats.activations import Activations
from tests.inputs_reference import hadamard
from tests.reference import normal, random_weight

INPUTS, OUTPUTS = 64, 24


class Case(NamedTuple):
    q: jquant.QuantArray
    values: np.ndarray
    product: Callable[[np.ndarray], np.ndarray]


def carrying(traits, *stack, seed=0, inputs_seed=None):
    """A weight [*stack, in, out], by the formula in `jquant.formats.spec`.

    `traits` has any of the words order, zero, double, scale, shift, hadamard, static or dynamic,
    and adapter. Weights with one `inputs_seed` treat their inputs alike.
    """
    has, same = traits.split().__contains__, seed if inputs_seed is None else inputs_seed
    grids = dict(zero=np.uint8, offset=np.float16) if has("zero") else {}
    if has("double"):
        grids |= dict(scale=np.int8, outer_scale=np.float16, outer_tile=(32, 1))
    scheme = "int4-g16-asym" if has("zero") else "int4-g16"
    q, stored = random_weight(scheme, *stack, INPUTS, OUTPUTS, seed=seed, **grids)
    parts, rng = {}, np.random.default_rng(same)
    if has("order"):
        parts["order"] = np.int32(rng.random((*stack, INPUTS)).argsort())
        stored = np.take_along_axis(stored, parts["order"].argsort()[..., None], -2)
    ones = np.ones((*stack, INPUTS, 1), np.float32)
    scale, shift, bias, low_rank = ones, 0 * ones, 0, 0 * stored
    if has("scale"):
        scale = parts["input_scale"] = np.float32(rng.uniform(0.5, 2, ones.shape))
    if has("shift"):
        shift = parts["input_shift"] = np.float32(rng.normal(size=ones.shape))
        bias = parts["output_shift"] = normal(*stack, 1, OUTPUTS, seed=seed)
    if has("static"):
        parts["input_peak"] = np.float32(rng.uniform(3, 9, (*stack, 1, 1)))
    if has("adapter"):
        down, up = normal(*stack, INPUTS, 2, seed=seed), normal(*stack, 2, OUTPUTS, seed=seed + 1)
        parts["adapter"], low_rank = (down, up), np.float64(down) @ up
    how = Activations(
        "int8" if has("static") or has("dynamic") else None,
        "abs_max" if has("static") else "token",
        hadamard=16 * has("hadamard"),
    )
    turn = hadamard(how.hadamard or 1, INPUTS)

    def product(x):
        seen = (np.float64(x) - shift.swapaxes(-1, -2)) * scale.swapaxes(-1, -2) @ turn
        if how.format:
            step = parts.get("input_peak", np.abs(seen).max(-1, keepdims=True)) / np.float64(127)
            seen = np.rint(seen / step).clip(-127, 127) * step
        return seen @ stored + bias + x @ low_rank

    spec = q.spec._replace(activations=how.stored())
    q = dataclasses.replace(q, spec=spec, **jax.device_put(parts))
    return Case(q, scale * (turn @ stored) + low_rank, product)
