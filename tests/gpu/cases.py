"""Weights for every path through the kernels, and their comparison with float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from jquant.array import from_plain, parts, to_plain
from jquant.gpu import kernel
from jquant.scheme import grid_shape
from tests import reference

DTYPES = jnp.bfloat16, jnp.float16

# By name, as (scheme, arguments of `random_weight`): each format, then each kind of grid.
FORMATS = {name: (name, {}) for name in jquant.FORMATS}
GRIDS = {
    **{name: (name, {}) for name in ("int8-g512-asym", "int4-channel", "fp8-b128x48")},
    **{
        "+".join([scheme, *options]): (scheme, options)
        for scheme, options in reference.VARIANTS
        if "order" not in options  # It is applied to x before any back end is called.
    },
}
WEIGHTS = FORMATS | GRIDS


def shaped(name, inputs, outputs, dtype):
    """The named weight at this size, with no data."""
    scheme, options = WEIGHTS[name]
    q = reference.random_weight(scheme, 32, 16, **options)[0].astype(dtype)
    codes = jax.ShapeDtypeStruct((inputs // 32, outputs * q.scheme.bits), q.codes.dtype)
    grids = {
        name: jax.ShapeDtypeStruct(grid_shape(q.spec.tile(name), inputs, outputs), part.dtype)
        for name, part in parts(q).items()
        if name != "codes"
    }
    spec = q.spec._replace(size=(inputs, outputs))
    return dataclasses.replace(q, spec=spec, codes=codes, **grids)


def with_every_code(name, inputs, outputs):
    """The named weight, holding each finite code at least once, and its value."""
    scheme, options = WEIGHTS[name]
    tensor = to_plain(reference.random_weight(scheme, inputs, outputs, **options)[0])
    finite = np.flatnonzero(np.isfinite(reference.TABLES[tensor.scheme.format]))
    assert inputs * outputs >= len(finite)
    codes = np.random.default_rng(0).permutation(np.resize(finite, inputs * outputs))
    stream = reference.write_codes(codes.reshape(outputs, inputs), tensor.scheme.bits)
    tensor = dataclasses.replace(tensor, parts={**tensor.parts, "codes": stream})
    return from_plain(tensor), reference.decode(tensor)


def worst_weight(name, dtype, tiles, card):
    """Reads each weight back by multiplying with the identity. Above 1 is more than rounding."""
    inputs, outputs = (560 if "g512" in name else 2 * tiles.inputs + 24), 70
    q, want = with_every_code(name, inputs, outputs)
    got = np.asarray(kernel.product(jnp.eye(inputs, dtype=dtype), q, tiles, card), np.float64)
    return float(np.max(np.abs(got - want) / _rounding(q, want, jnp.finfo(dtype))))


def _rounding(q, want, info):
    """Three roundings of half a unit, for the table, the scale and their product."""
    terms = np.abs(want)
    if q.offset is not None:
        tensor = to_plain(q)
        rest = {**tensor.parts, "offset": np.zeros_like(tensor.parts["offset"])}
        scaled = reference.decode(dataclasses.replace(tensor, parts=rest))
        terms = np.abs(scaled) + np.abs(want - scaled)
    # Values are scaled to the largest weight, so that is what the smallest ones underflow against.
    floor = float(info.smallest_subnormal) * max(1, np.abs(want).max())
    return 1.5 * float(info.eps) * terms + floor
