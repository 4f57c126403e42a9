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
from jquant.array.ops.rounding import rotated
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


@functools.partial(jax.jit, static_argnames=("hadamard", "in_groups"))
def curvature_of(moment: jax.Array, rows: int, hadamard: int, in_groups: bool) -> Curvature:
    """Damps the moment more when it comes from fewer rows, so that noise is not fitted.

    Args:
        hadamard: The side of the blocks in which the inputs were rotated, or zero.
        in_groups: Whether the order must keep each group of 32 inputs together.
    """

    def turned(square: jax.Array) -> jax.Array:
        return rotated(rotated(square, hadamard), hadamard, axis=0) / (hadamard or 1)

    # It is the inputs' own energies that differ from text to text, not those of their mixtures.
    energy = jnp.diag(turned(moment))
    share = (4 if hadamard else 1) * (0.005 + 1.5 * len(moment) / rows)
    # Not a share of the mean energy, which a few inputs of a language model dominate.
    damped = moment + turned(jnp.diag(share * (energy + typical(energy))))
    order = _by_groups(jnp.diag(damped)) if in_groups else jnp.argsort(-jnp.diag(moment))
    damped, padding = damped[order][:, order], -len(moment) % BLOCK
    matrix = block_diag(damped, jnp.eye(padding))
    # Cholesky gives a lower triangle. Reversing both axes before and after gives the upper one.
    return Curvature(order, matrix, jnp.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1])


def typical(values: jax.Array) -> jax.Array:
    """The median of the positive ones, or else 1."""
    return jnp.nan_to_num(jnp.nanmedian(jnp.where(values > 0, values, jnp.nan)), nan=1.0)


def _by_groups(energy: jax.Array) -> jax.Array:
    """The groups by their energy, and the inputs of each by theirs. A partial group comes last."""
    groups = jnp.pad(energy, (0, -len(energy) % BLOCK), constant_values=-jnp.inf).reshape(-1, BLOCK)
    ranks = jnp.argsort(jnp.argsort(-groups.sum(1))).repeat(BLOCK)
    return jnp.lexsort((-energy, ranks[: len(energy)]))


def quantize_compensated(w: jax.Array, curvature: Curvature, scheme: Scheme) -> QuantArray:
    """Packs a float32 matrix [in, out]."""
    return _recoded(quantize_weighted(w, scheme, curvature.importance), w, curvature, scheme)


@functools.partial(jax.jit, static_argnames="scheme")
def _recoded(q: QuantArray, w: jax.Array, curvature: Curvature, scheme: Scheme) -> QuantArray:
    w, scale, offset = map(curvature.arranged, (w, _factor(q, "scale"), _factor(q, "offset")))
    w, errors = w - offset, jnp.zeros_like(w)
    # First each input answers for those before it, and then once more for all the others.
    for links in curvature.root, curvature.matrix:
        errors = sweep(w, scale, errors, feedback_of(links), scheme)
    codes = encode(curvature.restored(positions(w - errors, scale)), scheme, None)
    codes = jnp.pad(codes, [(0, extra) for extra in padding_for(*codes.shape)])
    return dataclasses.replace(q, codes=LAYOUTS[q.spec.layout].pack(codes, scheme.bits))


def feedback_of(links: jax.Array) -> jax.Array:
    """Row j is how far input j should move for each other input's error.

    From a curvature's root it is strictly lower triangular, and so sees only the earlier inputs.
    """
    return (links / jnp.diag(links) - jnp.eye(len(links))).T


def sweep(
    w: jax.Array, scale: jax.Array, errors: jax.Array, feedback: jax.Array, scheme: Scheme
) -> jax.Array:
    """In turn, rounds each row of w with `feedback @ errors` added, and updates its errors."""

    def sweep_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        rows, steps, old, ours = (
            lax.dynamic_slice_in_dim(whole, start, BLOCK) for whole in (w, scale, errors, feedback)
        )
        # One large product, [32, in] by [in, out], serves the block.
        targets = rows + jnp.matmul(ours, errors, precision="highest")
        within = lax.dynamic_slice_in_dim(ours, start, BLOCK, axis=1)
        change = round_block(rows - old, targets, steps, within, scheme)
        return lax.dynamic_update_slice_in_dim(errors, old + change, start, axis=0), None

    return lax.scan(sweep_block, errors, jnp.arange(0, len(w), BLOCK))[0]


def round_block(
    rows: jax.Array, targets: jax.Array, steps: jax.Array, within: jax.Array, scheme: Scheme
) -> jax.Array:
    """`rows` [32, out] less their rounded targets, each of which moves by `within` for the rest."""

    def round_row(i: jax.Array, change: jax.Array) -> jax.Array:
        target = targets[i] + jnp.matmul(within[i], change, precision="highest")
        rounded = steps[i] * nearest_value(positions(target, steps[i]), scheme)
        return change.at[i].set(rows[i] - rounded)

    return lax.fori_loop(0, BLOCK, round_row, jnp.zeros_like(rows))


def positions(values: jax.Array, scale: jax.Array) -> jax.Array:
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
