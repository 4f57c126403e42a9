"""Calibrates a model's weights in the order in which it uses them.

The float model and the quantized one run side by side. Each layer is moved toward the weights that
would give the float model's outputs from the quantized model's inputs, and is then rounded.
"""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jquant.array import QuantArray, with_spec
from jquant.array.ops.decode import dequantize
from jquant.calibration.compensation import quantize_compensated
from jquant.calibration.moments import Moments, Streams
from jquant.calibration.observers import fit_inputs
from jquant.calibration.walk import Stream, walk
from jquant.formats.activations import unobserved
from jquant.formats.scheme import FOREIGN_METHODS, Scheme, needs_data
from jquant.quantizer.inputs import Inputs
from jquant.quantizer.tree import quantize_layer
from jquant.tracing.program import Product, Weight, program_of
from jquant.utils.errors import naming, printable
from jquant.utils.progress import Progress


class _Matrix(NamedTuple):
    """A weight, or one member of a stack."""

    weight: Weight
    member: int
    scheme: Scheme

    def read(self) -> jax.Array:
        return self.weight.matrix(self.member)

    def rounded(self, key: jax.Array | None, inputs: Inputs | None = None) -> QuantArray:
        name = self.weight.name + f".{self.member}" * (self.weight.members > 1)
        return quantize_layer(name, self.read(), self.scheme, -2, key, inputs)


def calibrate(
    model: Callable[[list, Any], Any],
    weights: Sequence[Weight],
    schemes: Sequence[Scheme],
    batches: Sequence[Any],
    key: jax.Array | None = None,
    progress: Progress | None = None,
) -> list[QuantArray]:
    """Packs each weight. `model` takes an array for each of them, and a batch."""
    program, total = program_of(model, weights, batches[0]), sum(w.like.size for w in weights)
    matrices = {
        (index, member): _Matrix(weight, member, schemes[index])
        for index, weight in enumerate(weights)
        for member in range(weight.members)
    }
    followed = {product.matrix for product in program.products}
    missed = {at: matrix for at, matrix in matrices.items() if at not in followed}
    _report_missed(list(missed.values()))
    packed: dict[tuple[int, int], QuantArray] = {}

    def so_far(index: int, member: int) -> jax.Array:
        at = index, member
        return dequantize(packed[at]) if at in packed else matrices[at].read()

    def keep(at: tuple[int, int], q: QuantArray) -> None:
        packed[at] = q
        if progress is not None:
            progress(matrices[at].weight.name, q.size, total)

    streams = Streams(Stream.of_floats(program, batches, weights), Stream(program, batches, so_far))
    for products in walk(program, streams):
        siblings = [matrices[product.matrix] for product in products]
        for product, q in zip(products, _fit(siblings, products, streams, key), strict=True):
            keep(product.matrix, q)
    for at, matrix in missed.items():
        keep(at, matrix.rounded(key))
    return [_stacked(w, [packed[i, m] for m in range(w.members)]) for i, w in enumerate(weights)]


def _fit(
    siblings: Sequence[_Matrix],
    products: Sequence[Product],
    streams: Streams,
    key: jax.Array | None,
) -> Iterator[QuantArray]:
    """Packs matrices that have one input, such as a block's q, k and v."""
    first, floats = products[0], [matrix.read() for matrix in siblings]
    with naming(siblings[0].weight.name):
        _check_finite(rows := streams.ideal.rows(first))
        if any(needs_data(matrix.scheme) for matrix in siblings):
            rows += streams.ideal.rows_of_reuses(products)
        parts = fit_inputs(rows, floats, [matrix.scheme for matrix in siblings], first.after_norm)
    shared: dict[Any, Moments] = {}
    for matrix, product, w, inputs in zip(siblings, products, floats, parts, strict=True):
        scheme = dataclasses.replace(matrix.scheme, activations=None)
        if scheme.method in FOREIGN_METHODS or scheme.rounding == "stochastic":
            yield matrix.rounded(key, inputs)
            continue
        own = Moments(streams, product, inputs)
        moments = shared.setdefault((id(inputs), product.residual), own)
        w = w if inputs is None else inputs.map_weight(w)
        # A table that is also looked up has to stay where it is. NaN is refused below.
        if matrix.weight.kind == "linear" and jnp.isfinite(w).all():
            w += moments.correction(w)
        with naming(matrix.weight.name):
            q = quantize_compensated(w, moments.curvature, scheme)
        yield q if inputs is None else inputs.attach(q)


def _check_finite(rows: Sequence[jax.Array]) -> None:
    for index, x in enumerate(rows):
        if not jnp.isfinite(x).all():
            raise ValueError(
                f"in batch {index}, the float model gives this layer NaN or infinity. Repair that "
                "batch, or the weights before this layer."
            )


def _report_missed(matrices: Sequence[_Matrix]) -> None:
    cause = (
        "the model does not multiply by the whole matrix, or does so only inside cond, while_loop "
        "or shard_map"
    )
    for matrix in matrices:
        if needs_data(matrix.scheme):
            with naming(matrix.weight.name):
                raise unobserved(cause)
    names = dict.fromkeys(each.weight.name for each in matrices if each.weight.kind == "linear")
    if names:
        listed = printable(", ".join(names)) or "The weight"
        warnings.warn(f"{listed}: rounded without calibration, as {cause}.", stacklevel=2)


def _stacked(weight: Weight, members: Sequence[QuantArray]) -> QuantArray:
    def stack(*parts: jax.Array) -> jax.Array:
        return jnp.stack(parts).reshape(*weight.stack_shape, *parts[0].shape)

    q = jax.tree.map(stack, *members) if weight.stack_shape else members[0]
    return with_spec(q, transposed=weight.transposed).astype(weight.like.dtype)
