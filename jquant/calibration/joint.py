"""Compensated rounding in which each group's scale is searched when the group's turn comes.

Compensation moves a weight by about a step, so a scale that was chosen beforehand no longer suits
it. Here each candidate scale rounds the group with compensation, and the cheapest is kept. Scales
take 8 bits, and a panel of outputs shares their float32 factor.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.array import QuantArray
from jquant.array.ops.codes import encode
from jquant.calibration.compensation import Curvature, feedback_of, positions, round_block, sweep
from jquant.calibration.coupling import Coupling
from jquant.formats.layout import BLOCK, LAYOUTS, PANEL
from jquant.formats.scheme import Scheme, stored
from jquant.formats.spec import Spec, padding_for

_TRIES = 16  # For each end of the table.
# Outputs searched at once. All their tries then fit a core's cache.
_WIDTH = 128
_TOP = 127


def packed_bytes(inputs: int, outputs: int, scheme: Scheme) -> int:
    """Of what `quantize_jointly` gives."""
    groups, panels = -(-inputs // BLOCK), -(-outputs // PANEL)
    return groups * (4 * scheme.bits * panels * PANEL + outputs) + 4 * panels


@functools.partial(jax.jit, static_argnames="scheme")
def quantize_jointly(
    w: jax.Array, curvature: Curvature, coupling: Coupling | None, scheme: Scheme
) -> QuantArray:
    """Packs a finite float32 matrix [in, out], by a symmetric scheme with groups of 32.

    The curvature's order must keep each group together.
    """
    inputs, outputs = w.shape
    peaks = jnp.pad(jnp.abs(w).max(0), (0, -outputs % PANEL)).reshape(-1, PANEL).max(1)
    outer = peaks / (_TOP * np.abs(_peak_targets(scheme)).min())
    w, units = curvature.arranged(w), outer.repeat(PANEL)[:outputs]
    fit = functools.partial(_fit, curvature=curvature, scheme=scheme)
    errors, steps = fit(w, units) if coupling is None else coupling.in_turns(fit, w, units)
    steps = steps.repeat(BLOCK, 0)
    codes = encode(curvature.restored(positions(w - errors, steps * units)), scheme, None)
    codes = jnp.pad(codes, [(0, extra) for extra in padding_for(inputs, outputs)])
    spec = Spec(stored(scheme), w.dtype, False, (inputs, outputs), outer_tile=(inputs, PANEL))
    scale = curvature.restored(steps)[::BLOCK].astype(jnp.int8)
    return QuantArray(spec, LAYOUTS[spec.layout].pack(codes, scheme.bits), scale, outer[None])


def _fit(
    w: jax.Array, units: jax.Array, curvature: Curvature, scheme: Scheme
) -> tuple[jax.Array, jax.Array]:
    """The errors [in, out], and the scales [groups, out] as whole numbers of `units` [out]."""
    feedback, prices = feedback_of(curvature.root), jnp.diag(curvature.root) ** 2

    def fit_group(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=BLOCK)
        targets = cut(w) + jnp.matmul(cut(feedback), errors, precision="highest")
        search = functools.partial(_search, cut(cut(feedback), axis=1), cut(prices), scheme)
        own, steps = _in_strips(search, cut(w), targets, units[None])
        return lax.dynamic_update_slice_in_dim(errors, own, start, axis=0), steps[0]

    errors, steps = lax.scan(fit_group, jnp.zeros_like(w), jnp.arange(0, len(w), BLOCK))
    scale = (steps * units).repeat(BLOCK, 0)
    return sweep(w, scale, errors, feedback_of(curvature.matrix), scheme), steps


def _search(
    within: jax.Array,
    prices: jax.Array,
    scheme: Scheme,
    rows: jax.Array,
    targets: jax.Array,
    units: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """One group's errors [32, out] and scales [1, out]."""
    low, high = targets.min(0), targets.max(0)
    peak = positions(jnp.where(high >= -low, high, low), units)
    tries = peak / _peak_targets(scheme)[:, None]
    # At 8 bits all tries are one whole number, which must not clip the peak by several steps.
    tries = jnp.sign(tries) * jnp.ceil(jnp.abs(tries)) if scheme.bits == 8 else jnp.rint(tries)
    tries = jnp.clip(tries, -_TOP, _TOP)
    # The tries stand side by side, as more outputs: [32, tries * out].
    rows, targets = (jnp.tile(each, len(tries)) for each in (rows, targets))
    scales = jnp.broadcast_to((tries * units).ravel(), rows.shape)
    errors = round_block(rows, targets, scales, within, scheme)
    misses = targets - rows + jnp.matmul(within + jnp.eye(BLOCK), errors, precision="highest")
    best = (prices @ jnp.square(misses)).reshape(tries.shape).argmin(0)[None]
    errors = jnp.take_along_axis(errors.reshape(BLOCK, *tries.shape), best[None], 1)[:, 0]
    return errors, jnp.take_along_axis(tries, best, 0)


def _peak_targets(scheme: Scheme) -> np.ndarray:
    """Where a group's largest weight may go: from under a step short of each end, to one past."""
    values, beyond = np.sort(scheme.table), np.linspace(-0.6, 1, _TRIES)
    ends = (end + (end - inner) * beyond for end, inner in (values[:2], values[:-3:-1]))
    return np.concatenate(list(ends), dtype=np.float32)


def _in_strips(function: Callable[..., Any], *arrays: jax.Array) -> list[jax.Array]:
    """Applies a function of [rows, outputs] to `_WIDTH` outputs at a time."""
    width = min(outputs := arrays[0].shape[1], _WIDTH)

    def strips(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, 0), (0, -outputs % width)])
        return padded.reshape(len(array), -1, width).swapaxes(0, 1)

    results = lax.map(lambda each: function(*each), list(map(strips, arrays)))
    return [each.swapaxes(0, 1).reshape(each.shape[1], -1)[:, :outputs] for each in results]
