"""Runs a program on all batches in step, so that one layer's activations are held at a time."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jquant.tracing.jaxpr import type_of
from jquant.tracing.program import Product, Program, Step, Weight

# Gives a weight's member as float32 [in, out].
Matrices = Callable[[int, int], jax.Array]


class Stream:
    """The model's live variables for each batch, under one choice of weights."""

    def __init__(self, program: Program, batches: Sequence[Any], matrices: Matrices) -> None:
        self._program, self._batches, self._matrices = program, batches, matrices
        self._count = len(batches)
        leaves = zip(*map(jax.tree.leaves, batches), strict=True)
        self.values: dict[Var, Sequence[Any]] = dict(zip(program.inputs, leaves, strict=True))

    @classmethod
    def of_floats(
        cls, program: Program, batches: Sequence[Any], weights: Sequence[Weight]
    ) -> "Stream":
        return cls(program, batches, lambda index, member: weights[index].matrix(member))

    def __getitem__(self, var: Var) -> Sequence[jax.Array]:
        if places := self._program.places.get(var):
            values = places.values(lambda member: self._matrices(places.weight, member))
            return [values.astype(type_of(var).dtype)] * self._count
        if var in self._program.constants:
            return [self._program.constants[var]] * self._count
        return self.values[var]

    def advance(self, step: Step) -> None:
        arguments = [self[var] for var in step.inputs]
        results = [step.function(*(each[i] for each in arguments)) for i in range(self._count)]
        # Otherwise the steps would queue up, each holding its activations.
        jax.block_until_ready(results)
        self.values |= zip(step.outputs, zip(*results, strict=True), strict=True)

    def rows(self, product: Product) -> list[jax.Array]:
        """The inputs of a product, as [samples, rows, in] for each batch."""
        return [product.operand.rows(jnp.asarray(x)) for x in self[product.x]]

    def rows_of_reuses(self, firsts: Sequence[Product]) -> list[jax.Array]:
        """The inputs of these matrices' later products, from a run of its own."""
        matrices = {product.matrix for product in firsts}
        later = {_source(p): [p] for p in self._program.products if p.matrix in matrices}
        del later[_source(firsts[0])]
        ahead = Stream(self._program, self._batches, self._matrices)
        return [x for (each,) in _walk(self._program, [ahead], later) for x in ahead.rows(each)]


def walk(program: Program, streams: Sequence[Stream]) -> Iterator[list[Product]]:
    """Pauses before the first product of each matrix, and yields it with those that share its x."""
    return _walk(program, streams, _first_products(program))


def _walk(
    program: Program, streams: Sequence[Stream], pending: dict[Any, list[Product]]
) -> Iterator[list[Product]]:
    last_use = {var: index for index, step in enumerate(program.steps) for var in step.inputs}
    for index, step in enumerate(program.steps):
        yield from filter(None, [pending.pop(_source(each), None) for each in step.products])
        if not pending:
            return
        for stream in streams:
            stream.advance(step)
            stream.values = {v: x for v, x in stream.values.items() if last_use.get(v, 0) > index}


def _first_products(program: Program) -> dict[Any, list[Product]]:
    firsts: dict[tuple[int, int], Product] = {}
    siblings = collections.defaultdict(list)
    for product in program.products:
        if firsts.setdefault(product.matrix, product) is product:
            siblings[_source(product)].append(product)
    return dict(siblings)


def _source(product: Product) -> Any:
    _, axes, batch, order = product.operand
    return product.x, axes, batch, order.tobytes()
