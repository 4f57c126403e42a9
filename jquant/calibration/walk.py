"""Runs a program on all batches in step, so that one layer's activations are held at a time."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jquant.tracing.members import members_by_row
from jquant.tracing.program import Product, Program, Step

# Gives a weight's member as float32 [in, out].
Matrices = Callable[[int, int], jax.Array]


class Stream:
    """The model's live variables for each batch, with these matrices or else its own."""

    def __init__(
        self, program: Program, batches: Sequence[Any], matrices: Matrices | None = None
    ) -> None:
        self._program, self._batches = program, batches
        self._matrices = matrices or (lambda index, member: program.weights[index].matrix(member))
        leaves = zip(*map(jax.tree.leaves, batches), strict=True)
        self.values: dict[Var, Sequence[Any]] = dict(zip(program.inputs, leaves, strict=True))

    def __getitem__(self, var: Var) -> Sequence[jax.Array]:
        return list(self._arrays(var))

    def advance(self, step: Step) -> None:
        is_move = any(var in self._program.refs for var in step.outputs)
        arguments = map(self._held if is_move else self._arrays, step.inputs)
        # A step may have no input.
        calls = zip(self._batches, *arguments, strict=True)
        # Otherwise the calls would queue up, each holding its activations.
        results = [jax.block_until_ready(step.function(*args)) for _, *args in calls]
        self.values |= zip(step.outputs, zip(*results, strict=True), strict=True)

    def rows(self, product: Product) -> list[jax.Array]:
        """The inputs of a product, as [samples, rows, in] for each batch."""
        return [product.operand.rows(jnp.asarray(x)) for x in self[product.x]]

    def routed(self, product: Product) -> tuple[np.ndarray, np.ndarray]:
        """All the batches' rows [rows, in], and the members that get them [members a row, rows]."""
        assert product.route is not None
        weight, (variables, found) = self._program.weights[product.weight], product.route
        routes = zip(*map(self._held, variables), strict=True)
        members = [members_by_row(weight, ref, found, *groups) for ref, *groups in routes]
        return np.hstack(self.rows(product))[0], np.hstack(members)

    def rows_of_reuses(self, firsts: Sequence[Product]) -> list[jax.Array]:
        """The inputs of these matrices' later products, from a run of its own."""
        matrices = {product.matrix for product in firsts}
        later = {_source(p): [p] for p in self._program.products if p.matrix in matrices}
        del later[_source(firsts[0])]
        ahead = Stream(self._program, self._batches, self._matrices)
        return [x for (each,) in _walk(self._program, [ahead], later) for x in ahead.rows(each)]

    def _held(self, var: Var) -> Sequence[Any]:
        """Arrays, or references."""
        if var in self.values:
            return self.values[var]
        fixed = self._program.refs if var in self._program.refs else self._program.constants
        return [fixed[var]] * len(self._batches)

    def _arrays(self, var: Var) -> Iterable[jax.Array]:
        if (ref := self._program.refs.get(var)) is None:
            return self._held(var)
        weight = self._program.weights[ref.weight]
        matrix = functools.cache(functools.partial(self._matrices, ref.weight))
        if var in self.values:
            # A matrix for each token is large, so each batch's are read only when its turn comes.
            return (weight.array(each, matrix) for each in self.values[var])
        return [weight.array(ref, matrix)] * len(self._batches)


def walk(program: Program, streams: Sequence[Stream]) -> Iterator[list[Product]]:
    """Pauses before the first product of each matrix, and yields it with those that share its x.

    A product with a route may give a matrix no rows, so that matrix's next is yielded too.
    """
    return _walk(program, streams, _first_products(program))


def check_finite(rows: Sequence[jax.Array]) -> None:
    for index, x in enumerate(rows):
        if not jnp.isfinite(x).all():
            raise ValueError(
                f"in batch {index}, the float model gives this layer NaN or infinity. Repair that "
                "batch, or the weights before this layer."
            )


def _walk(
    program: Program, streams: Sequence[Stream], pending: dict[Any, list[Product]]
) -> Iterator[list[Product]]:
    last_use = {var: index for index, step in enumerate(program.steps) for var in step.inputs}
    for index, step in enumerate(program.steps):
        yield from filter(None, [pending.pop(_source(each), None) for each in step.products])
        if not pending:
            return
        chosen: dict[Var, Any] = {}
        for stream in streams:
            stream.advance(step)
            # One token sent to another expert would shift the rows after it, and the streams' rows
            # would no longer be pairs. So all choose as the first does.
            chosen = chosen or {var: stream.values[var] for var in step.choices}
            stream.values |= chosen
            stream.values = {v: x for v, x in stream.values.items() if last_use.get(v, 0) > index}


def _first_products(program: Program) -> dict[Any, list[Product]]:
    served, siblings = set(), collections.defaultdict(list)
    for product in program.products:
        if product.matrix not in served:
            siblings[_source(product)].append(product)
        if product.route is None:
            served.add(product.matrix)
    return dict(siblings)


def _source(product: Product) -> Any:
    return product.x, product.operand, product.route
