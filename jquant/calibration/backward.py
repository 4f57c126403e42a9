"""Backpropagation through a program a step at a time, so that one float weight is held at once."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jquant.calibration.walk import Stream
from jquant.tracing.jaxpr import type_of
from jquant.tracing.program import Program, Step


def forward(program: Program, stream: Stream) -> jax.Array:
    """The program's one result, for a stream of one batch. The stream keeps all its variables."""
    for step in program.steps:
        stream.advance(step)
    return stream[program.outputs[0]][0]


def backward(
    program: Program, stream: Stream, gradient: jax.Array
) -> Iterator[tuple[Step, dict[Var, jax.Array]]]:
    """Each step from the last, with the gradients at its results and at any table that it looks up.

    `stream` has been through `forward`, and `gradient` is at the program's result.
    """
    pending = {program.outputs[0]: gradient}
    for step in reversed(program.steps):
        found = {var: pending.pop(var) for var in step.outputs if var in pending}
        passed_over = program.refs if step.products else ()
        wanted = [var for var in step.inputs if _varies(program, var) and var not in passed_over]
        for var, own in _pulled_back(step, stream, found, wanted):
            total = found if var in program.refs else pending
            total[var] = total[var] + own if var in total else own
        yield step, found


def _varies(program: Program, var: Var) -> bool:
    return var not in program.constants and jnp.issubdtype(type_of(var).dtype, jnp.floating)


def _pulled_back(
    step: Step, stream: Stream, gradients: dict[Var, jax.Array], wanted: list[Var]
) -> list[tuple[Var, jax.Array]]:
    known = {i: gradients[var] for i, var in enumerate(step.outputs) if var in gradients}
    if not (known and wanted):
        return []
    args = [stream[var][0] for var in step.inputs]
    found = _pull_back(step.function, tuple(map(step.inputs.index, wanted)), args, known)
    return list(zip(wanted, jax.block_until_ready(found), strict=True))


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
