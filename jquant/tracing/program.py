"""Any model as a list of steps, cut where it multiplies by a weight."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jquant.array.views import View
from jquant.tracing.jaxpr import Compiler, Equation, Trace, trace, type_of
from jquant.tracing.weight_uses import Operand, Places, operands, rearranged


class Weight(NamedTuple):
    """One of a model's weights. It is read only when it is needed.

    Attributes:
        kind: `"linear"` or `"embedding"`.
        like: Its shape and type, as the model takes it.
        view: How it is packed.
    """

    name: str
    kind: str
    like: jax.ShapeDtypeStruct
    read: Callable[[], Any]
    view: View

    @property
    def transposed(self) -> bool:
        return self.view.axis == -1

    @property
    def size(self) -> tuple[int, int]:
        """The inputs and outputs of each matrix."""
        rows, columns = self.view.packed_shape[-2:]
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def members(self) -> int:
        return self.like.size // (self.size[0] * self.size[1])

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.view.packed_shape[:-2]

    def matrix(self, member: int) -> jax.Array:
        """Float32 [in, out]."""
        stack = self.read().transpose(self.view.order)
        matrix = jnp.asarray(stack.reshape(-1, *self.view.packed_shape[-2:])[member], jnp.float32)
        return matrix.T if self.transposed else matrix


class Product(NamedTuple):
    """A matrix of a weight, times the model's variable `x`.

    Attributes:
        after_norm: Whether a normalization gives x.
        residual: What the result is added to, if it is [..., out] and has no other use.
    """

    weight: int
    x: Var
    operand: Operand
    after_norm: bool
    residual: Var | None

    @property
    def matrix(self) -> tuple[int, int]:
        return self.weight, self.operand.member


class Step(NamedTuple):
    """A compiled function, and the variables that it takes and gives."""

    function: Callable[..., list[jax.Array]]
    inputs: list[Var]
    outputs: list[Var]
    products: list[Product]


class Program(NamedTuple):
    """Attributes: `places` has the variables that are only a weight, or a piece of one."""

    inputs: list[Var]
    steps: list[Step]
    outputs: list[Var]
    constants: dict[Var, Any]
    places: dict[Var, Places]

    @property
    def products(self) -> list[Product]:
        return [product for step in self.steps for product in step.products]


def program_of(model: Callable[[list, Any], Any], weights: Sequence[Weight], batch: Any) -> Program:
    """`model` takes an array for each of the weights, and a batch."""
    flat = trace(model, [weight.like for weight in weights], batch)
    places = {flat.inputs[i]: _places(i, weight) for i, weight in enumerate(weights)}
    equations = list(_without_moves(flat.equations, places))
    graph, compiler, steps = _Graph(flat, equations), Compiler(), []
    for run in _runs(equations, places):
        made = dict.fromkeys(var for equation in run for var in equation.outvars)
        inputs = list(dict.fromkeys(v for each in run for v in each.invars if v not in made))
        outputs = [var for var in made if graph.last_use[var] > graph.position[id(run[-1])]]
        products = list(_products(run[0], places, weights, graph))
        steps.append(Step(compiler.function(run, inputs, outputs), inputs, outputs, products))
    return Program(flat.inputs[len(weights) :], steps, flat.outputs, flat.constants, places)


def _places(index: int, weight: Weight) -> Places:
    def as_given(index: Any) -> Any:
        return weight.view.floats(index.mT if weight.transposed else index)

    return Places.whole(index, weight.members, *weight.size).moved(as_given)


def _without_moves(equations: Sequence[Equation], places: dict[Var, Places]) -> Iterator[Equation]:
    """Drops the equations that only rearrange a weight, and adds their results to `places`."""
    for equation in equations:
        source = places.get(equation.invars[0]) if equation.invars else None
        if source is not None and (results := rearranged(equation, source)):
            places |= zip(equation.outvars, results, strict=True)
        else:
            yield equation


def _runs(equations: Sequence[Equation], places: dict[Var, Places]) -> Iterator[list[Equation]]:
    """Each equation that reads a weight stands alone, between runs of those that do not."""
    for reads, group in itertools.groupby(equations, lambda e: any(v in places for v in e.invars)):
        run = list(group)
        yield from ([each] for each in run) if reads else [run]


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


_OF_NORMS = ("add", "mul", "div", "rsqrt", "sqrt", "convert_element_type", "broadcast_in_dim")


def _products(
    equation: Equation, places: dict[Var, Places], weights: Sequence[Weight], graph: _Graph
) -> Iterator[Product]:
    sides = [side for side, var in enumerate(equation.invars) if var in places]
    if equation.primitive.name != "dot_general" or len(sides) != 1:
        return
    (side,), (y,) = sides, equation.outvars
    x, source = equation.invars[1 - side], places[equation.invars[side]]
    size = weights[source.weight].size
    found = operands(equation, side, source, size)
    plain = side == 1 and len(found) == 1 and type_of(y).shape[-1:] == size[1:]
    residual = graph.residual(y, x) if plain else None
    for operand in found:
        yield Product(source.weight, x, operand, graph.follows_norm(x), residual)
