"""Predicts what each scheme would cost each layer of a language model, in KL divergence.

To second order, an error e in a layer's outputs costs half the mean of (g . e)^2, where g is the
gradient there of the loss on tokens that are drawn from the model's own predictions.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jquant.array.ops.decode import dequantize
from jquant.calibration.moments import measure_curvature
from jquant.calibration.walk import Stream, walk
from jquant.formats.scheme import Scheme
from jquant.quantizer.quantize import quantize_weighted
from jquant.tracing.jaxpr import type_of
from jquant.tracing.members import Weight
from jquant.tracing.program import Program, Step, program_of
from jquant.utils.progress import Progress

# Each scheme is tried on this many of a layer's outputs.
_TRIED = 128


class _Gradients:
    """For each weight, sums over the tokens.

    Attributes:
        inputs: For each input, its square times the squared gradient at all outputs.
        outputs: For each output, its squared gradient.
        lookups: The squared gradient at the rows that are taken from a table.
    """

    def __init__(self, program: Program, weights: Sequence[Weight]) -> None:
        self._program = program
        self.inputs = [np.zeros(weight.size[0]) for weight in weights]
        self.outputs = [np.zeros(weight.size[1]) for weight in weights]
        self.lookups = np.zeros(len(weights))

    def add(self, ids: np.ndarray, key: jax.Array) -> None:
        stream = Stream(self._program, [ids])
        for step in self._program.steps:
            stream.advance(step)
        (logits,) = self._program.outputs
        gradients = {logits: _loss_gradient(stream[logits][0], key)}
        for step in reversed(self._program.steps):
            # The experts of a stack share one product, with all their rows.
            for product in {product.weight: product for product in step.products}.values():
                squares = _squares(stream.rows(product)[0], gradients[step.outputs[0]])
                self.inputs[product.weight] += squares[0]
                self.outputs[product.weight] += squares[1]
            for var, gradient in self._pulled_back(step, stream, gradients):
                if ref := self._program.refs.get(var):
                    self.lookups[ref.weight] += jnp.vdot(gradient, gradient)
                else:
                    gradients[var] = gradients[var] + gradient if var in gradients else gradient

    def _pulled_back(
        self, step: Step, stream: Stream, gradients: dict[Var, jax.Array]
    ) -> Iterator[tuple[Var, jax.Array]]:
        def varies(var: Var) -> bool:
            fixed = var in self._program.constants or (step.products and var in self._program.refs)
            return not fixed and jnp.issubdtype(type_of(var).dtype, jnp.floating)

        known = {i: gradients.pop(var) for i, var in enumerate(step.outputs) if var in gradients}
        wanted = tuple(i for i, var in enumerate(step.inputs) if varies(var))
        if known and wanted:
            args = [stream[var][0] for var in step.inputs]
            found = _pull_back(step.function, wanted, args, known)
            yield from zip((step.inputs[i] for i in wanted), found, strict=True)


def predicted_costs(
    model: Callable[[list, Any], jax.Array],
    weights: Sequence[Weight],
    batches: Sequence[np.ndarray],
    schemes: Sequence[Scheme],
    progress: Progress | None = None,
) -> np.ndarray:
    """[weights, schemes]."""

    def advance(name: str, work: int = 1) -> None:
        if progress is not None:
            progress(name, work, len(weights) * (len(batches) + 1))

    program = program_of(model, weights, batches[0])
    gradients = _Gradients(program, weights)
    for index, ids in enumerate(batches):
        gradients.add(ids, jax.random.key(index))
        advance(f"batch {index + 1}", len(weights))
    costs = np.zeros((len(weights), len(schemes)))
    for index, importance, left in _importances(program, weights, batches):
        # [in]: what a unit of squared error costs at each input. Compensation lowers that for
        # products, but not for lookups.
        prices = left * gradients.inputs[index] + gradients.lookups[index] / len(importance)
        # [in, _TRIED]. Outputs are drawn by their squared gradients, so a plain mean weighs them.
        w = weights[index].matrix(0)[:, _in_proportion(gradients.outputs[index])]
        costs[index] = [prices @ _errors(w, importance, scheme) for scheme in schemes]
        advance(weights[index].name)
    return costs / (2 * len(batches) * math.prod(type_of(program.outputs[0]).shape[:-1]))


def _importances(
    program: Program, weights: Sequence[Weight], batches: Sequence[np.ndarray]
) -> Iterator[tuple[int, jax.Array, jax.Array | float]]:
    """Each weight's index, its inputs' importance, and what share of their errors will be left."""
    stream, tables = Stream(program, batches), set(range(len(weights)))
    for products in walk(program, [stream]):
        curvature = measure_curvature(stream.rows(products[0]))
        left = curvature.importance / curvature.restored(jnp.diag(curvature.matrix))
        for index in dict.fromkeys(product.weight for product in products):
            yield index, curvature.importance, left
            tables.discard(index)
    yield from ((index, jnp.ones(weights[index].size[0]), 0.0) for index in sorted(tables))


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
def _squares(x: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, gradient = (jnp.square(each.reshape(-1, each.shape[-1])) for each in (x, gradient))
    return gradient.sum(1) @ x, gradient.sum(0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pull_back(
    function: Callable[..., list], wanted: tuple[int, ...], args: list, known: dict[int, jax.Array]
) -> tuple[jax.Array, ...]:
    """The gradients at the `wanted` arguments, from those at some of the results."""

    def of_wanted(*values: jax.Array) -> dict[int, jax.Array]:
        chosen = dict(zip(wanted, values, strict=True))
        results = function(*(chosen.get(i, arg) for i, arg in enumerate(args)))
        return {i: results[i] for i in known}

    return jax.vjp(of_wanted, *(args[i] for i in wanted))[1](known)
