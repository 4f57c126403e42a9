"""Scales and rotates a layer's inputs, so that rounding costs about the same at each of them.

An error in a weight costs as much as its input has energy, and is as large as its group's weights
are. A scale for each input evens out both, and a Hadamard rotation then spreads what is left over
the group. Neither gains much without the other.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jquant.calibration.compensation import typical
from jquant.calibration.walk import Stream, check_finite
from jquant.formats.activations import Activations
from jquant.formats.layout import BLOCK
from jquant.quantizer.inputs import Inputs
from jquant.tracing.members import Weight
from jquant.tracing.program import Product

# With exact energies and no compensation, both would be 1/4. Measured ones earn less trust.
_ENERGY_POWER, _WEIGHT_POWER = 1 / 6, 1 / 4
# An expert's energies are drawn toward those of its whole layer, as if by this many more rows.
_PRIOR_ROWS = 32


def balance(products: Sequence[Product], weights: Sequence[Weight], stream: Stream) -> list[Inputs]:
    """For matrices that have one input. They share a scale, unless they are experts."""
    check_finite(stream.rows(products[0]))
    sizes = (_sizes(weights[each.weight].matrix(each.member)) for each in products)
    if products[0].route is None:
        energy = sum(_squares(x).sum(0) for x in stream.rows(products[0]))
        return [_balanced(energy, sum(sizes))] * len(products)
    rows, members = stream.routed(products[0])
    squares = np.asarray(_squares(rows))
    prior = _PRIOR_ROWS * squares.mean(0)
    energies = (prior + squares[(members == each.member).any(0)].sum(0) for each in products)
    return list(map(_balanced, energies, sizes))


def balance_unseen(w: jax.Array) -> Inputs:
    """By the weights [in, out] alone, as for a table that is only looked up."""
    return _balanced(jnp.ones(len(w)), _sizes(w))


def rotation_for(inputs: int) -> Activations:
    """Larger blocks gain nothing, with a scale for each 32 weights."""
    side = min(inputs & -inputs, BLOCK)
    return Activations(hadamard=side if side > 1 else 0)


@jax.jit
def _squares(x: jax.Array) -> jax.Array:
    """[rows, in]. A rare row that is far larger than the rest, as a first token's is, is shrunk."""
    squares = jnp.square(x.reshape(-1, x.shape[-1]))
    totals = squares.sum(1, keepdims=True)
    most = 16 * typical(totals)
    return squares * jnp.where(totals > most, most / totals, 1)


@jax.jit
def _sizes(w: jax.Array) -> jax.Array:
    """Each input's share of the squared weights, summed over the outputs."""
    squares = jnp.square(jnp.where(jnp.isfinite(w), w, 0))  # The quantizer says where they are.
    totals = squares.sum(0)
    return squares @ jnp.where(totals > 0, 1 / totals, 0)


@jax.jit
def _balanced(energy: jax.Array, sizes: jax.Array) -> Inputs:
    # The floors keep an input that was idle in the sample from being given up altogether.
    energy, sizes = (jnp.log(each / typical(each) + 0.02) for each in (energy, sizes))
    logs = _WEIGHT_POWER * sizes - _ENERGY_POWER * energy
    return Inputs(rotation_for(len(energy)), {"input_scale": jnp.exp(logs - logs.mean())})
