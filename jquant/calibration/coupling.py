"""Rounding in which a layer's outputs make up for each other too, as in YAQA (Tseng et al., 2025).

Errors E [in, out] add about trace(E'HEG) to the final loss, where G is the second moment of that
loss's gradient at the outputs. Only blocks of G are kept: nearly all the gain is within the heads
of attention.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SIDE, _TURNS = 64, 8
_DAMPING = 0.15
# A smaller gain than this is mostly the sample's noise.
_MOST_LEFT = 0.9

# Takes some outputs' weights and the units of their scales, and gives their errors and scales.
Fit = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class Coupling(NamedTuple):
    """Each block's outputs are rounded in turns, the weightiest first.

    Attributes:
        order: [turns, blocks, outputs of a turn]; the output at each place.
        feedback: [turns, blocks, outputs of the block, outputs of a turn]; how far each moves for
            the errors of earlier turns.
        left: What share of the errors' cost that leaves.
    """

    order: np.ndarray
    feedback: np.ndarray
    left: float

    def in_turns(self, fit: Fit, w: jax.Array, units: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What `fit` gives, for all of w [in, out]."""
        _, blocks, width = self.order.shape

        def take_turn(errors: jax.Array, turn: tuple) -> tuple[jax.Array, tuple]:
            number, order, feedback = turn
            moves = jnp.einsum("ibs,bsw->ibw", errors, feedback, precision="highest")
            moves, columns = moves.reshape(len(w), -1), order.ravel()
            missed, scales = fit(w[:, columns] + moves, units[columns])
            own = (missed - moves).reshape(len(w), blocks, width)
            errors = lax.dynamic_update_slice_in_dim(errors, own, number * width, axis=2)
            return errors, (missed - moves, scales)

        turns = jnp.arange(len(self.order)), self.order, self.feedback
        _, found = lax.scan(take_turn, jnp.zeros_like(w).reshape(len(w), blocks, -1), turns)
        errors, scales = (jnp.hstack(each)[:, jnp.argsort(self.order.ravel())] for each in found)
        return errors, scales


@jax.jit
def block_moments(gradient: jax.Array) -> jax.Array:
    """[blocks, side, side], summed over the rows."""
    side = math.gcd(outputs := gradient.shape[-1], _SIDE)
    rows = gradient.reshape(-1, outputs // side, side)
    return jnp.einsum("rbi,rbj->bij", rows, rows, precision="highest")


def coupling_of(moments: jax.Array) -> Coupling | None:
    """None if it would gain little."""
    blocks, side, _ = moments.shape
    energy = np.einsum("bii->bi", wide := np.asarray(moments, np.float64))
    if side < _TURNS or not (typical := np.median(energy)) > 0:
        return None
    order, block = np.argsort(-energy), np.arange(blocks)[:, None]
    damped = wide + _DAMPING * (energy + typical)[..., None] * np.eye(side)
    damped = damped[block[..., None], order[..., None], order[:, None]]
    # The upper triangular U for which G = UU', and the part of it that lies within turns.
    root = np.linalg.cholesky(damped[:, ::-1, ::-1])[:, ::-1, ::-1]
    turn = np.arange(side) * _TURNS // side
    within = root * (turn[:, None] == turn)
    if (left := np.square(within).sum() / np.square(root).sum()) > _MOST_LEFT:
        return None
    feedback = ((root - within) @ np.linalg.inv(within)).reshape(blocks, side, _TURNS, -1)
    order = (order + side * block).reshape(blocks, _TURNS, -1)
    return Coupling(
        order.swapaxes(0, 1), np.moveaxis(feedback, 2, 0).astype(np.float32), float(left)
    )
