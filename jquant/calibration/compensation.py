"""Rounding in which the weights make up for each other's errors, as in GPTQ (Frantar et al., 2022).

A column of errors e adds e'He to a layer's squared output error, where H is the second moment of
the inputs. Scales are fixed beforehand, so the inputs can be rounded in any order and groups stay
contiguous.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag, solve_triangular

from jquant.array import QuantArray, matrix_size
from jquant.array.ops.codes import encode, nearest_value
from jquant.formats.layout import BLOCK, LAYOUTS
from jquant.formats.scheme import Scheme, tile_sizes
from jquant.formats.spec import padding_for
from jquant.quantizer.quantize import quantize_weighted


class Curvature(NamedTuple):
    """H, with the inputs in the order of their energy and padded to whole blocks.

    Attributes:
        order: The input at each position.
        root: The upper triangular U for which H = UU'.
    """

    order: jax.Array
    matrix: jax.Array
    root: jax.Array

    @property
    def importance(self) -> jax.Array:
        """What each input's error costs, once the later inputs have made up for it."""
        return self.restored(jnp.diag(self.root) ** 2)

    def arranged(self, rows: jax.Array) -> jax.Array:
        return jnp.pad(rows[self.order], [(0, len(self.root) - len(self.order)), (0, 0)])

    def restored(self, rows: jax.Array) -> jax.Array:
        return rows[jnp.argsort(self.order)]

    @jax.jit
    def solve_agreed(self, first: jax.Array, second: jax.Array) -> jax.Array:
        """Solves Hx = b, given two independent estimates of b.

        Each direction counts as far as the two agree on it. The rest is the sample's noise.
        """
        # The first rows of this root span the strong directions, much as eigenvectors would.
        solve = functools.partial(solve_triangular, jnp.linalg.cholesky(self.matrix), lower=True)
        first, second = (solve(self.arranged(b)) for b in (first, second))
        mean = (first + second) / 2
        # Both are [padded in, out]. Their noises are independent, so the product of the two
        # estimates the energy of the signal alone, for each direction.
        signal, total = (first * second).sum(1), jnp.square(mean).sum(1)
        trusted = jnp.where(signal > 0, signal / total, 0)[:, None] * mean
        return self.restored(solve(trusted, trans="T"))


@jax.jit
def curvature_of(moment: jax.Array, rows: int) -> Curvature:
    """Damps the moment more when it comes from fewer rows, so that noise is not fitted."""
    energy = jnp.diag(moment)
    typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(energy > 0, energy, jnp.nan)), nan=1.0)
    share = 0.005 + 1.5 * len(moment) / rows
    # Not a share of the mean energy, which a few inputs of a language model dominate.
    damping = share * (energy + typical)
    order, padding = jnp.argsort(-energy), -len(moment) % BLOCK
    damped = (moment + jnp.diag(damping))[order][:, order]
    matrix = block_diag(damped, jnp.eye(padding))
    # Cholesky gives a lower triangle. Reversing both axes before and after gives the upper one.
    return Curvature(order, matrix, jnp.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1])


def quantize_compensated(w: jax.Array, curvature: Curvature, scheme: Scheme) -> QuantArray:
    """Packs a float32 matrix [in, out]."""
    return _recoded(quantize_weighted(w, scheme, curvature.importance), w, curvature, scheme)


@functools.partial(jax.jit, static_argnames="scheme")
def _recoded(q: QuantArray, w: jax.Array, curvature: Curvature, scheme: Scheme) -> QuantArray:
    w, scale, offset = map(curvature.arranged, (w, _factor(q, "scale"), _factor(q, "offset")))
    w, errors = w - offset, jnp.zeros_like(w)
    # First each input answers for those before it, and then once more for all the others.
    for coupling in curvature.root, curvature.matrix:
        # [padded in, padded in]: row j is how far input j should move for each other input's error.
        # From the root it is strictly lower triangular, and so sees only the earlier inputs.
        feedback = (coupling / jnp.diag(coupling) - jnp.eye(len(coupling))).T
        errors = _sweep(w, scale, errors, feedback, scheme)
    codes = encode(curvature.restored(_positions(w - errors, scale)), scheme, None)
    codes = jnp.pad(codes, [(0, extra) for extra in padding_for(*codes.shape)])
    return dataclasses.replace(q, codes=LAYOUTS[q.spec.layout].pack(codes, scheme.bits))


def _sweep(
    w: jax.Array, scale: jax.Array, errors: jax.Array, feedback: jax.Array, scheme: Scheme
) -> jax.Array:
    """In turn, rounds each row of w with `feedback @ errors` added, and updates its errors."""

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        rows, steps, old, ours = (
            lax.dynamic_slice_in_dim(whole, start, BLOCK) for whole in (w, scale, errors, feedback)
        )
        # One large product, [32, in] by [in, out], serves the block. Each row then needs only what
        # has changed within the block since: [32] by [32, out].
        targets = rows + jnp.matmul(ours, errors, precision="highest")
        within = lax.dynamic_slice_in_dim(ours, start, BLOCK, axis=1)

        def round_row(i: jax.Array, change: jax.Array) -> jax.Array:
            target = targets[i] + jnp.matmul(within[i], change, precision="highest")
            rounded = steps[i] * nearest_value(_positions(target, steps[i]), scheme)
            return change.at[i].set(rows[i] - rounded - old[i])

        change = lax.fori_loop(0, BLOCK, round_row, jnp.zeros_like(old))
        return lax.dynamic_update_slice_in_dim(errors, old + change, start, axis=0), None

    return lax.scan(round_block, errors, jnp.arange(0, len(w), BLOCK))[0]


def _positions(values: jax.Array, scale: jax.Array) -> jax.Array:
    return values / jnp.where(scale == 0, jnp.inf, scale)


def _factor(q: QuantArray, name: str) -> jax.Array:
    """Each weight's scale or offset."""
    inputs, outputs = size = matrix_size(q)
    factor = jnp.full(size, getattr(q, name) is not None, jnp.float32)
    for grid in name, f"outer_{name}":
        if (part := getattr(q, grid)) is not None:
            rows, columns = tile_sizes(q.spec.tile(grid), *size)
            factor *= part.astype(jnp.float32).repeat(rows, 0).repeat(columns, 1)[:inputs, :outputs]
    return factor
