"""Calibrates a model's weights in the order in which it uses them.

The float model and the quantized one run side by side. Each layer is moved toward the weights that
would give the float model's outputs from the quantized model's inputs, and is then rounded.
"""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import QuantArray, with_spec
from jquant.array.ops.decode import dequantize
from jquant.calibration.balancing import balance, balance_unseen
from jquant.calibration.compensation import Curvature, curvature_of, quantize_compensated
from jquant.calibration.coupling import Coupling
from jquant.calibration.joint import quantize_jointly
from jquant.calibration.moments import Moments, Streams, curvature_of_rows
from jquant.calibration.observers import fit_inputs
from jquant.calibration.walk import Stream, check_finite, walk
from jquant.formats.activations import unobserved
from jquant.formats.scheme import FOREIGN_METHODS, Scheme, needs_data
from jquant.quantizer.inputs import Inputs
from jquant.quantizer.tree import quantize_layer
from jquant.tracing.members import Weight
from jquant.tracing.program import Product, program_of
from jquant.utils.errors import naming, printable
from jquant.utils.progress import Progress

# A fit to fewer rows than this is no better than plain rounding.
_LEAST_ROWS = 16


class _Matrix(NamedTuple):
    """A weight, or one member of a stack. If it is `joint`, `quantize_jointly` packs it."""

    weight: Weight
    member: int
    scheme: Scheme
    joint: bool
    coupling: Coupling | None

    @property
    def name(self) -> str:
        return self.weight.name + f".{self.member}" * (self.weight.members > 1)

    @property
    def keeps_codes(self) -> bool:
        """Whether its scheme has a way to round that must not be changed."""
        return self.scheme.method in FOREIGN_METHODS or self.scheme.rounding == "stochastic"

    def read(self) -> jax.Array:
        return self.weight.matrix(self.member)

    def rounded(self, key: jax.Array | None, inputs: Inputs | None = None) -> QuantArray:
        if self.joint:  # So that it has the same parts as the rest of a stack.
            return self.fitted(inputs, curvature_of(jnp.eye(self.weight.size[0]), 1, 0, True))
        return quantize_layer(self.name, self.read(), self.scheme, -2, key, inputs)

    def fitted(
        self, inputs: Inputs | None, curvature: Curvature, moments: Moments | None = None
    ) -> QuantArray:
        """With `moments`, it first moves to make up for the layers before it."""
        w = self.read() if inputs is None else inputs.map_weight(self.read())
        # A table that is also looked up has to stay where it is. NaN is refused below.
        if moments and self.weight.kind == "linear" and jnp.isfinite(w).all():
            w += moments.correction(w)
        scheme = dataclasses.replace(self.scheme, activations=None)
        with naming(self.weight.name):
            if self.joint and jnp.isfinite(w).all():
                q = quantize_jointly(w, curvature, self.coupling, scheme)
            else:
                q = quantize_compensated(w, curvature, scheme)
        return q if inputs is None else inputs.attach(q)


def calibrate(
    model: Callable[[list, Any], Any],
    weights: Sequence[Weight],
    schemes: Sequence[Scheme],
    batches: Sequence[Any],
    key: jax.Array | None = None,
    progress: Progress | None = None,
    couplings: Mapping[int, Coupling] | None = None,
) -> list[QuantArray]:
    """Packs each weight. `model` takes an array for each of them, and a batch.

    With `couplings`, by the weights' positions, it does all that it can: inputs are balanced, and
    `quantize_jointly` rounds. The schemes must suit that, and have no activations.
    """
    program, total = program_of(model, weights, batches[0]), sum(w.like.size for w in weights)
    thorough = couplings is not None
    matrices = {
        (index, member): _Matrix(
            weight, member, schemes[index], thorough, (couplings or {}).get(index)
        )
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

    streams = Streams(Stream(program, batches), Stream(program, batches, so_far))
    # The inputs parts of the experts that have had too few rows.
    waiting: dict[tuple[int, int], Inputs | None] = {}
    for group in walk(program, streams):
        if not (products := [product for product in group if product.matrix not in packed]):
            continue
        siblings = [matrices[product.matrix] for product in products]
        with naming(siblings[0].weight.name):
            parts: Sequence[Inputs | None] = (
                balance(products, weights, streams.ideal)
                if thorough
                else _observe(siblings, products, streams.ideal)
            )
        fit = _fit_routed if products[0].route else _fit
        found = fit(siblings, products, parts, streams, key)
        for product, inputs, q in zip(products, parts, found, strict=True):
            if q is None:
                waiting[product.matrix] = inputs
            else:
                keep(product.matrix, q)
    starved = {at: matrices[at] for at in sorted(waiting) if at not in packed}
    _report_starved(list(starved.values()))
    for at, matrix in missed.items():
        keep(at, matrix.rounded(key, balance_unseen(matrix.read()) if thorough else None))
    for at, matrix in starved.items():
        keep(at, matrix.rounded(key, waiting[at]))
    return [_stacked(w, [packed[i, m] for m in range(w.members)]) for i, w in enumerate(weights)]


def _observe(
    siblings: Sequence[_Matrix], products: Sequence[Product], ideal: Stream
) -> list[Inputs | None]:
    """The inputs parts of matrices that have one input, such as a block's q, k and v.

    Experts are observed on all their rows together, as a few rows' peak would clip later ones.
    """
    schemes = [matrix.scheme for matrix in siblings]
    check_finite(rows := ideal.rows(products[0]))
    if all(scheme.activations is None for scheme in schemes):
        return [None] * len(siblings)
    if any(map(needs_data, schemes)):
        rows += ideal.rows_of_reuses(products)
    floats = [matrix.read() for matrix in siblings]
    return fit_inputs(rows, floats, schemes, products[0].after_norm)


def _fit(
    siblings: Sequence[_Matrix],
    products: Sequence[Product],
    parts: Sequence[Inputs | None],
    streams: Streams,
    key: jax.Array | None,
) -> Iterator[QuantArray | None]:
    shared: dict[Any, Moments] = {}
    for matrix, product, inputs in zip(siblings, products, parts, strict=True):
        own = Moments(streams, product, inputs, matrix.joint)
        moments = shared.setdefault((id(inputs), product.residual), own)
        if matrix.keeps_codes:
            yield matrix.rounded(key, inputs)
        else:
            yield matrix.fitted(inputs, moments.curvature, moments)


def _fit_routed(
    siblings: Sequence[_Matrix],
    products: Sequence[Product],
    parts: Sequence[Inputs | None],
    streams: Streams,
    key: jax.Array | None,
) -> Iterator[QuantArray | None]:
    """Fits each expert to its own rows. None where those are too few.

    Experts are not moved first, which would gain little from their share of the rows.
    """
    rows, members = streams.real.routed(products[0])
    for matrix, inputs in zip(siblings, parts, strict=True):
        own = rows[(members == matrix.member).any(0)]
        if matrix.keeps_codes:
            yield matrix.rounded(key, inputs)
        elif len(own) < _LEAST_ROWS:
            yield None
        else:
            yield matrix.fitted(inputs, curvature_of_rows(own, inputs, matrix.joint))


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


def _report_starved(matrices: Sequence[_Matrix]) -> None:
    members = collections.defaultdict(list)
    for matrix in matrices:
        at = np.unravel_index(matrix.member, matrix.weight.stack_shape)
        members[matrix.weight.name].append(f"[{', '.join(map(str, at))}]")
    if members:
        listed = printable("; ".join(f"{name} {' '.join(each)}" for name, each in members.items()))
        warnings.warn(
            f"{listed}: rounded without calibration, as the batches send each of these experts no "
            f"rows, or fewer than {_LEAST_ROWS}. Give more batches, or more varied ones.",
            stacklevel=2,
        )


def _stacked(weight: Weight, members: Sequence[QuantArray]) -> QuantArray:
    def stack(*parts: jax.Array) -> jax.Array:
        return jnp.stack(parts).reshape(*weight.stack_shape, *parts[0].shape)

    q = jax.tree.map(stack, *members) if weight.stack_shape else members[0]
    return with_spec(q, transposed=weight.transposed).astype(weight.like.dtype)
