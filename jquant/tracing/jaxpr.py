"""A function as a flat list of JAX's equations, and runs of them as compiled functions."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var, jaxpr_as_fun

from jquant.array.ops.grouped import float_grouped

# The primitives that only wrap a function, and the parameter that holds it.
_WRAPPERS = dict.fromkeys(("jit", "remat2"), "jaxpr") | dict.fromkeys(
    ("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"
)


class Equation(Protocol):
    """One of JAX's, with no literal among its operands."""

    primitive: Primitive
    params: dict[str, Any]
    effects: Any
    invars: list[Var]
    outvars: list[Var]


class Trace(NamedTuple):
    """Equations over variables alone: each literal is one of the `constants`."""

    inputs: list[Var]
    equations: list[Equation]
    outputs: list[Var]
    constants: dict[Var, Any]


def trace(function: Callable[..., Any], *args: Any) -> Trace:
    # Without jit, a scan is a Python loop, so each of its layers gets equations of its own.
    with jax.disable_jit():
        closed = jax.make_jaxpr(function)(*args)
    flat = Trace([Var(var.aval) for var in closed.jaxpr.invars], [], [], {})
    flat.outputs.extend(_inline(closed, flat.inputs, flat))
    return flat


def type_of(var: Var | Literal) -> Any:
    """Its shape and dtype."""
    return var.aval


def _inline(closed: Any, args: Sequence[Var], flat: Trace) -> list[Var]:
    def constant(atom: Any, value: Any) -> Var:
        flat.constants[var := Var(atom.aval)] = value
        return var

    def read(atom: Any) -> Var:
        if isinstance(atom, Literal):
            return constant(atom, np.asarray(atom.val, type_of(atom).dtype))
        return names[atom]

    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    names = {var: constant(var, value) for var, value in zip(jaxpr.constvars, consts, strict=True)}
    names |= zip(jaxpr.invars, args, strict=True)
    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        if wrapped := _WRAPPERS.get(equation.primitive.name):
            outputs = _inline(equation.params[wrapped], inputs, flat)
        else:
            outputs = [Var(var.aval) for var in equation.outvars]
            flat.equations.append(equation.replace(invars=inputs, outvars=outputs))
        names |= zip(equation.outvars, outputs, strict=True)
    return list(map(read, jaxpr.outvars))


class Compiler:
    """Compiles runs of equations. Those that are alike, as a model's blocks are, share the code."""

    def __init__(self) -> None:
        self._functions: dict[Hashable, Callable[..., list[jax.Array]]] = {}

    def function(
        self, equations: Sequence[Equation], inputs: Sequence[Var], outputs: Sequence[Var]
    ) -> Callable[..., list[jax.Array]]:
        key = _structure(equations, inputs, outputs)
        if key not in self._functions and _is_plain_ragged_dot(equations, inputs):
            dtype = type_of(outputs[0]).dtype
            self._functions[key] = jax.jit(lambda *args: [float_grouped(*args).astype(dtype)])
        if key not in self._functions:
            effects = frozenset().union(*(equation.effects for equation in equations))
            like = jax.make_jaxpr(lambda: None)().jaxpr.debug_info.with_unknown_names()
            run: list[Any] = list(equations)
            jaxpr = Jaxpr([], list(inputs), list(outputs), run, effects, like)
            self._functions[key] = jax.jit(jaxpr_as_fun(ClosedJaxpr(jaxpr, [])))
        return self._functions[key]


def _is_plain_ragged_dot(equations: Sequence[Equation], inputs: Sequence[Var]) -> bool:
    numbers = equations[0].params.get("ragged_dot_dimension_numbers")
    if len(equations) > 1 or numbers is None or list(inputs) != equations[0].invars:
        return False
    (x, w), _ = numbers.dot_dimension_numbers
    axes = x, w, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    ranks = [type_of(var).ndim for var in inputs]
    return list(map(tuple, axes)) == [(1,), (1,), (0,), (0,)] and ranks == [2, 3, 1]


def _structure(
    equations: Sequence[Equation], inputs: Sequence[Var], outputs: Sequence[Var]
) -> Hashable:
    made = (var for equation in equations for var in equation.outvars)
    number = {var: index for index, var in enumerate([*inputs, *made])}
    steps = (
        (each.primitive, *each.params.items(), *map(number.get, each.invars)) for each in equations
    )
    return *(var.aval for var in inputs), *steps, *map(number.get, outputs)
