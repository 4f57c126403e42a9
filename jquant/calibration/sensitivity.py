"""Predicts what each scheme would cost each layer of a language model, in KL divergence.

To second order, an error e in a layer's outputs costs half the mean of (g . e)^2, where g is the
gradient there of the loss on tokens that are drawn from the model's own predictions.
"""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array.ops.decode import dequantize
from jquant.calibration.backward import backward, forward
from jquant.calibration.balancing import balance, balance_unseen
from jquant.calibration.coupling import Coupling, block_moments, coupling_of
from jquant.calibration.moments import measure_curvature
from jquant.calibration.walk import Stream, walk
from jquant.formats.scheme import Scheme
from jquant.quantizer.inputs import Inputs
from jquant.quantizer.quantize import quantize_weighted
from jquant.tracing.jaxpr import type_of
from jquant.tracing.members import Weight
from jquant.tracing.program import Program, program_of
from jquant.utils.errors import naming
from jquant.utils.progress import Progress

# Each scheme is tried on this many of a layer's outputs.
_TRIED = 128
# The pass over all batches, like the trial of all schemes, takes about so many batches' gradients.
_WORK_OF_WALK = 4


class Sensitivity(NamedTuple):
    """Of some weights.

    Attributes:
        costs: [weights, schemes].
        couplings: By their positions, those of the weights that would gain from one.
    """

    costs: np.ndarray
    couplings: dict[int, Coupling]


class _Rounding(NamedTuple):
    """How a weight will be rounded.

    Attributes:
        importance: Of each input, once they are balanced.
        left: What share of each one's error is left after compensation.
    """

    inputs: Inputs
    importance: jax.Array
    left: jax.Array | float


class _Gradients:
    """For each weight, sums over the tokens.

    Attributes:
        inputs: For each input, its square times the squared gradient at all outputs.
        outputs: For each output, its squared gradient.
        blocks: The products of the gradients within blocks of outputs.
        lookups: For each input, the squared gradient at the rows that are taken from a table.
    """

    def __init__(self, program: Program, roundings: Mapping[int, _Rounding]) -> None:
        self._program, self._roundings = program, roundings
        self.inputs = [np.zeros(weight.size[0]) for weight in program.weights]
        self.outputs = [np.zeros(weight.size[1]) for weight in program.weights]
        self.lookups = [np.zeros(weight.size[0]) for weight in program.weights]
        self.blocks = collections.defaultdict[int, Any](float)

    def add(self, ids: np.ndarray, key: jax.Array) -> None:
        program, stream = self._program, Stream(self._program, [ids])
        gradient = _loss_gradient(forward(program, stream), key)
        for step, gradients in backward(program, stream, gradient):
            # The experts of a stack share one product, with all their rows.
            for index, product in {each.weight: each for each in step.products}.items():
                self._add_product(index, stream.rows(product)[0], gradients[step.outputs[0]])
            for var in gradients.keys() & program.refs:
                index = program.refs[var].weight
                squares = _squares(gradients[var], self._roundings[index].inputs)
                self.lookups[index] += squares.sum(0)

    def _add_product(self, index: int, x: jax.Array, gradient: jax.Array) -> None:
        weight, squares = self._program.weights[index], _squares(gradient)
        self.inputs[index] += squares.sum(1) @ _squares(x, self._roundings[index].inputs)
        self.outputs[index] += squares.sum(0)
        if weight.kind == "linear" and weight.members == 1:
            self.blocks[index] += block_moments(gradient)


def sensitivity_of(
    model: Callable[[list, Any], jax.Array],
    weights: Sequence[Weight],
    batches: Sequence[np.ndarray],
    schemes: Sequence[Scheme],
    progress: Progress | None = None,
) -> Sensitivity:
    """For weights that will be balanced, and rounded with compensation."""

    def advance(name: str, work: int = 1) -> None:
        if progress is not None:
            progress(name, work, len(weights) * (len(batches) + 2 * _WORK_OF_WALK))

    program, roundings = program_of(model, weights, batches[0]), {}
    for index, rounding in _roundings(program, batches):
        roundings[index] = rounding
        advance(weights[index].name, _WORK_OF_WALK)
    gradients = _Gradients(program, roundings)
    for index, ids in enumerate(batches):
        gradients.add(ids, jax.random.key(index))
        advance(f"batch {index + 1}", len(weights))
    costs = np.zeros((len(weights), len(schemes)))
    for index, (inputs, importance, left) in roundings.items():
        # [in]: what a unit of squared error costs at each input. Compensation lowers that for
        # products, but not for lookups.
        prices = left * gradients.inputs[index] + gradients.lookups[index]
        # [in, _TRIED]. Outputs are drawn by their squared gradients, so a plain mean weighs them.
        w = weights[index].matrix(0)[:, _in_proportion(gradients.outputs[index])]
        costs[index] = [prices @ _errors(inputs.map_weight(w), importance, s) for s in schemes]
        advance(weights[index].name, _WORK_OF_WALK)
    costs /= 2 * len(batches) * math.prod(type_of(program.outputs[0]).shape[:-1])
    couplings = {i: each for i, blocks in gradients.blocks.items() if (each := coupling_of(blocks))}
    for index, coupling in couplings.items():
        costs[index] *= coupling.left**0.5  # About half of the gain holds on other text.
    return Sensitivity(costs, couplings)


def _roundings(program: Program, batches: Sequence[np.ndarray]) -> Iterator[tuple[int, _Rounding]]:
    """With each weight's index. A stack's first member stands for all."""
    stream, tables = Stream(program, batches), dict(enumerate(program.weights))
    for products in walk(program, [stream]):
        with naming(program.weights[products[0].weight].name):
            inputs = balance(products, program.weights, stream)[0]
        rows = list(map(inputs.map_inputs, stream.rows(products[0])))
        curvature = measure_curvature(rows, inputs, in_groups=True)
        left = curvature.importance / curvature.restored(jnp.diag(curvature.matrix))
        for index in dict.fromkeys(product.weight for product in products):
            yield index, _Rounding(inputs, curvature.importance, left)
            del tables[index]
    for index, table in tables.items():
        yield index, _Rounding(balance_unseen(table.matrix(0)), jnp.ones(table.size[0]), 0.0)


def _in_proportion(shares: np.ndarray) -> np.ndarray:
    """Evenly spaced draws of positions, each as likely as its share."""
    ends = np.cumsum(shares if shares.any() else np.ones_like(shares))
    return np.searchsorted(ends, (np.arange(_TRIED) + 0.5) / _TRIED * ends[-1])


def _errors(w: jax.Array, importance: jax.Array, scheme: Scheme) -> jax.Array:
    """Each input's mean squared error."""
    return jnp.square(w - dequantize(quantize_weighted(w, scheme, importance))).mean(1)


@jax.jit
def _loss_gradient(logits: jax.Array, key: jax.Array) -> jax.Array:
    chances = jax.nn.softmax(logits)
    draws = jax.random.uniform(key, (*logits.shape[:-1], 1))
    # Cross-entropy's gradient, [..., vocabulary], for the token at which the chances add up to the
    # draw.
    return chances - jax.nn.one_hot((chances.cumsum(-1) < draws).sum(-1), logits.shape[-1])


@jax.jit
def _squares(x: jax.Array, inputs: Inputs | None = None) -> jax.Array:
    """[rows, features]."""
    return jnp.square(x if inputs is None else inputs.map_inputs(x)).reshape(-1, x.shape[-1])
