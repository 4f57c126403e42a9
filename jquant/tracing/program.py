"""Any model as a list of steps, cut where it multiplies by a weight."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jquant.tracing import layout, moves
from jquant.tracing.jaxpr import Compiler, Equation, Trace, trace, type_of
from jquant.tracing.members import Operand, Weight, members_by_place, operand_of
from jquant.tracing.products import contraction_of, weight_side
from jquant.tracing.refs import WeightRef


class Route(NamedTuple):
    """What tells, for each batch, which rows go to which members.

    Attributes:
        variables: The weight, and a ragged product's group sizes.
    """

    variables: tuple[Var, ...]
    operands: layout.Operands


class Product(NamedTuple):
    """A member of a weight, times the model's variable `x`.

    Attributes:
        route: If the data decides which of the operand's rows the member gets.
        after_norm: Whether a normalization gives x.
        residual: What the result is added to, if it is [..., out] and has no other use.
    """

    weight: int
    member: int
    x: Var
    operand: Operand
    route: Route | None
    after_norm: bool
    residual: Var | None

    @property
    def matrix(self) -> tuple[int, int]:
        return self.weight, self.member


class Step(NamedTuple):
    """A function, and the variables that it takes and gives.

    It is compiled and takes arrays, unless it moves a weight as the data says: that takes and gives
    references.

    Attributes:
        choices: The outputs that are positions chosen by comparing, as a router's experts are.
    """

    function: Callable[..., Any]
    inputs: list[Var]
    outputs: list[Var]
    products: Sequence[Product] = ()
    choices: Sequence[Var] = ()


class Program(NamedTuple):
    """Attributes: `refs` has the variables that are only a weight, or some of its members.

    A reference's `weight` is a position in `weights`. One that a step gives differs from batch to
    batch, in its index or its factor.
    """

    weights: Sequence[Weight]
    inputs: list[Var]
    steps: list[Step]
    outputs: list[Var]
    constants: dict[Var, Any]
    refs: dict[Var, WeightRef]

    @property
    def products(self) -> list[Product]:
        return [product for step in self.steps for product in step.products]


def program_of(model: Callable[[list, Any], Any], weights: Sequence[Weight], batch: Any) -> Program:
    """`model` takes an array for each of the weights, and a batch."""

    def of_stacks(stacks: list, batch: Any) -> Any:
        return model([w.view.floats(a) for w, a in zip(weights, stacks, strict=True)], batch)

    likes = [jax.ShapeDtypeStruct(w.view.packed_shape, w.like.dtype) for w in weights]
    flat, compiler, steps = trace(of_stacks, likes, batch), Compiler(), []
    follower = _Follower(flat, weights, compiler)
    equations = [equation for equation in flat.equations if follower.must_run(equation)]
    graph, refs = _Graph(flat, equations), follower.refs
    for run in _runs(equations, refs):
        first = run[0]
        if any(var in refs for var in first.outvars):
            steps.append(Step(functools.partial(_follow, first), first.invars, first.outvars))
            continue
        made = dict.fromkeys(var for equation in run for var in equation.outvars)
        inputs = list(dict.fromkeys(v for each in run for v in each.invars if v not in made))
        outputs = [var for var in made if graph.last_use[var] > graph.position[id(run[-1])]]
        function, products = (
            compiler.function(run, inputs, outputs),
            follower.products(first, graph),
        )
        choices = [var for var in outputs if _is_index(var)] if _chooses(first) else []
        steps.append(Step(function, inputs, outputs, list(products), choices))
    return Program(weights, flat.inputs[len(weights) :], steps, flat.outputs, flat.constants, refs)


def _runs(equations: Sequence[Equation], refs: dict[Var, WeightRef]) -> Iterator[list[Equation]]:
    """Each equation that reads a weight or chooses stands alone, between runs of the others."""

    def stands_alone(equation: Equation) -> bool:
        return _chooses(equation) or any(var in refs for var in equation.invars)

    for alone, group in itertools.groupby(equations, stands_alone):
        run = list(group)
        yield from ([each] for each in run) if alone else [run]


def _chooses(equation: Equation) -> bool:
    return equation.primitive.name in ("argmax", "argmin", "top_k", "approx_top_k", "sort")


def _follow(equation: Equation, *operands: Any) -> list[WeightRef]:
    results = moves.follow(equation, operands) or []
    return [ref.replace(weight=int(ref.weight), index=np.asarray(ref.index)) for ref in results]


class _Follower:
    """Follows the weights through equations that keep their members whole."""

    def __init__(self, flat: Trace, weights: Sequence[Weight], compiler: Compiler) -> None:
        self._weights, self._compiler = weights, compiler
        self.refs = {
            var: WeightRef.whole(index, type_of(var).shape, type_of(var).dtype)
            for index, var in enumerate(flat.inputs[: len(weights)])
        }
        # What is the same for all batches.
        self._known: dict[Var, Any] = flat.constants | self.refs
        # For each reference whose members the data chooses, those that it chooses from.
        self._choices: dict[Var, np.ndarray] = {}

    def must_run(self, equation: Equation) -> bool:
        """Takes in the next equation. All must run but those that move a weight in a fixed way."""
        unknown = [var for var in equation.invars if var not in self._known]
        source = next((var for var in equation.invars if var in self.refs), None)
        if source is None:
            if not unknown:
                self._count(equation)
            return True
        results = _follow(equation, *map(self._example, equation.invars))
        weight = self._weights[self.refs[source].weight]
        if not results or any(layout.is_picked(ref, *weight.sides) for ref in results):
            return True
        found = dict(zip(equation.outvars, results, strict=True))
        self.refs |= found
        if not unknown:
            self._known |= found
        elif source in self._choices or any(map(_is_index, unknown)):
            self._choices |= dict.fromkeys(found, self._members(source))
        return bool(unknown)

    def products(self, equation: Equation, graph: "_Graph") -> Iterator[Product]:
        """One for each member, if the equation multiplies by whole ones."""
        side = weight_side(equation, list(map(self.refs.get, equation.invars)))
        if side is None or (contraction := contraction_of(equation, side)) is None:
            return
        (x, *groups), own = (
            equation.invars[:side] + equation.invars[side + 1 :],
            equation.invars[side],
        )
        ref, like = self.refs[own], type_of(x)
        weight = self._weights[ref.weight]
        shape = (jax.eval_shape(contraction.prepare, like) if contraction.prepare else like).shape
        if (found := layout.operands_of(ref, contraction, shape, *weight.sides)) is None:
            return
        members, after_norm = self._members(own).tolist(), graph.follows_norm(x)
        if groups or own in self._choices:
            shared = operand_of(found, contraction, shape, None), Route((own, *groups), found)
            yield from (Product(ref.weight, m, x, *shared, after_norm, None) for m in members)
            return
        # Only then is the result the operand's rows, times the matrix.
        is_plain = not (found.members or contraction.prepare) and side == 1 and ref.factor is None
        is_plain = is_plain and found.result[-1:] == (found.outputs,)
        residual = graph.residual(equation.outvars[0], x) if is_plain else None
        by_place = members_by_place(weight, ref, found)
        for member in members:
            operand = operand_of(found, contraction, shape, (by_place == member).any((0, 2)))
            yield Product(ref.weight, member, x, operand, None, after_norm, residual)

    def _members(self, var: Var) -> np.ndarray:
        ref = self.refs[var]
        return (
            self._choices[var]
            if var in self._choices
            else self._weights[ref.weight].members_in(ref)
        )

    def _example(self, var: Var) -> Any:
        """Whether a move is followed does not depend on the data, so zeros can stand for that."""
        like = type_of(var)
        if var in self.refs or var in self._known:
            return self.refs[var] if var in self.refs else self._known[var]
        return np.zeros(like.shape, like.dtype) if jnp.issubdtype(like.dtype, np.number) else None

    def _count(self, equation: Equation) -> None:
        """Works out a loop's counter, so that the layer that it picks is known as a scan's is."""
        results = equation.outvars
        if not equation.effects and all(_is_index(v) and type_of(v).ndim < 2 for v in results):
            inputs = list(dict.fromkeys(equation.invars))
            function = self._compiler.function([equation], inputs, results)
            self._known |= zip(results, function(*map(self._known.get, inputs)), strict=True)


def _is_index(var: Var) -> bool:
    dtype = getattr(type_of(var), "dtype", np.float32)
    return jnp.issubdtype(dtype, np.integer) or dtype == np.bool_


class _Graph:
    """What makes each variable, and what uses it."""

    def __init__(self, flat: Trace, equations: Sequence[Equation]) -> None:
        self.position = {id(equation): index for index, equation in enumerate(equations)}
        self._maker = {var: equation for equation in equations for var in equation.outvars}
        self._users, self.last_use = collections.defaultdict(list), collections.defaultdict(int)
        for index, equation in enumerate(equations):
            for var in equation.invars:
                self._users[var].append(equation)
                self.last_use[var] = index
        self.last_use |= dict.fromkeys(flat.outputs, len(equations))

    def follows_norm(self, x: Var) -> bool:
        """Whether x is something times a reciprocal root, with a gain, a bias and casts at most."""
        equation = self._maker.get(x)
        if equation is None or equation.primitive.name not in _OF_NORMS:
            return False
        is_sum = equation.primitive.name == "add" and len({v.aval for v in equation.invars}) == 1
        roots = equation.primitive.name in ("rsqrt", "sqrt")
        return roots or (not is_sum and any(map(self.follows_norm, equation.invars)))

    def residual(self, y: Var, x: Var) -> Var | None:
        """What y is added to, after any bias, if that is known before any product of x."""
        if [user.primitive.name for user in self._users[y]] != ["add"]:
            return None
        addition = self._users[y][0]
        other = addition.invars[addition.invars[0] is y]
        if type_of(other).shape != type_of(y).shape:
            return self.residual(addition.outvars[0], x)
        made_at = self.position.get(id(self._maker.get(other)), -1)
        first = next(user for user in self._users[x] if user.primitive.name == "dot_general")
        return other if made_at < self.position[id(first)] else None


_OF_NORMS = (
    "add",
    "mul",
    "div",
    "rsqrt",
    "sqrt",
    "convert_element_type",
    "broadcast_in_dim",
    "reshape",
)
