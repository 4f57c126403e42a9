"""Evaluates a jaxpr in which some arrays are `WeightRef`s, and hands each weight its uses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal

from jquant.array.ops.rules import differentiable
from jquant.array.sharding import placement
from jquant.formats.cuts import Axes
from jquant.tracing import moves
from jquant.tracing.jaxpr import type_of
from jquant.tracing.products import Contraction, contraction_of, weight_side
from jquant.tracing.refs import WeightRef, in_order, is_ref

# The readers that are not just a primitive's name.
CONVOLUTION, PARTIAL_PRODUCT = "a convolution", "a product with a part of it"
_READERS = {"conv_general_dilated": CONVOLUTION, "dot_general": PARTIAL_PRODUCT}


class Weight(Protocol):
    """What a `WeightRef` leads to. It is a pytree."""

    def multiply(
        self, ref: WeightRef, contraction: Contraction, result: Any, x: jax.Array, *sizes: jax.Array
    ) -> jax.Array | None:
        """The product, of `result`'s type. After None, the weight is read with no `reader`."""

    def read(self, ref: WeightRef, reader: str | None) -> jax.Array:
        """The array that `ref` stands for. `reader` names the primitive that needs it."""

    def split(self, axes: dict[int, Axes], mesh: Any) -> "tuple[Weight, Any] | None":
        """Itself and its specs, with some of its axes cut evenly over the mesh, if they can be."""

    def local(self) -> "Weight":
        """After `split`, and inside `shard_map`: this device's shard."""


def evaluate(closed: Any, *args: Any) -> list[Any]:
    """The results of a jaxpr, as arrays."""
    outvars = getattr(closed, "jaxpr", closed).outvars
    return _arrays(_evaluate(closed, args), outvars, "a result")


def _evaluate(closed: Any, args: Sequence[Any]) -> list[Any]:
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    # Variables are keyed by identity here, as literals have no hash.
    last_use = {id(var): equation for equation in jaxpr.eqns for var in equation.invars}
    last_use |= dict.fromkeys(map(id, jaxpr.outvars))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=names),
            equation.ctx.manager,
        ):
            results = _apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
        for var in equation.invars:
            if last_use[id(var)] is equation and not isinstance(var, Literal):
                values.pop(var, None)  # Outside `jit`, this frees the array.
    return list(map(read, jaxpr.outvars))


def _apply(equation: Any, operands: list[Any]) -> list[Any]:
    if not any(map(is_ref, operands)):
        return _bind(equation, operands)
    name = equation.primitive.name
    if name in _CALLS:
        return _CALLS[name](equation, operands, **equation.params)
    if (side := weight_side(equation, operands)) is not None:
        return _multiply(equation, operands, side)
    if refs := moves.follow(equation, operands):
        # Rows are decoded where they are looked up, as they are activations from then on.
        is_rows = refs[0].looked_up and not (refs[0].is_matrix and refs[0].fill in (None, "nan"))
        return _arrays(refs, equation.outvars, name) if is_rows else refs
    return _bind(equation, _arrays(operands, equation.invars, name))


def _bind(equation: Any, operands: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _multiply(equation: Any, operands: list[Any], side: int) -> list[Any]:
    ref, name, result = operands.pop(side), equation.primitive.name, type_of(equation.outvars[0])
    variables = list(equation.invars)
    own = variables.pop(side)
    others = _arrays(operands, variables, "a product with a larger weight")
    if contraction := contraction_of(equation, side):
        y = ref.weight.multiply(ref, contraction, result, *others)
        if y is not None:
            return [_finished(y, ref, result, equation.params["out_sharding"] is not None)]
    others.insert(side, *_arrays([ref], [own], None if contraction else name))
    return _bind(equation, others)


def _arrays(values: Sequence[Any], variables: Sequence[Any], reader: str | None) -> list[Any]:
    reader = reader and _READERS.get(reader, reader)
    return [
        _finished(value.weight.read(value, reader), value, type_of(var)) if is_ref(value) else value
        for value, var in zip(values, variables, strict=True)
    ]


def _finished(y: jax.Array, ref: WeightRef, like: Any, asked: bool = False) -> jax.Array:
    """Times any factor, and of the type that the next equations were traced for.

    The result of an `unplaced` weight lies as the op left it, unless the model `asked` otherwise.
    """
    y = y if ref.factor is None else y.astype(ref.factor.dtype) * ref.factor
    y = y if y.dtype == like.dtype else y.astype(like.dtype)
    if like.sharding.mesh.empty:
        return y
    y = y if ref.unplaced and not asked else _placed(y, like)
    missing = like.manual_axis_type.varying - jax.typeof(y).manual_axis_type.varying
    return lax.pcast(y, tuple(sorted(missing)), to="varying") if missing else y


def _placed(x: Any, like: Any) -> Any:
    """As the trace has it on Explicit axes, which branches and loops must agree on."""
    if not isinstance(x, jax.Array) or not like.sharding.mesh.explicit_axes:
        return x
    is_same = placement.typed_axes(x) == placement.axes_of(like.sharding.spec, like.ndim)
    return x if is_same else jax.sharding.reshard(x, like.sharding)


def _body(closed: Any, *args: Any) -> list[Any]:
    return list(map(_placed, evaluate(closed, *args), closed.out_avals))


def _forwarding(closed: Any, forwards: dict[int, int], *args: Any) -> list[Any]:
    """As `evaluate`, but None for a weight that is only handed back, as NNX's transforms do.

    `forwards` gets the argument's position for each of those results.
    """
    results, places = _evaluate(closed, args), {id(x): at for at, x in enumerate(args) if is_ref(x)}
    forwards |= {at: places[id(y)] for at, y in enumerate(results) if id(y) in places}
    kept = [None if at in forwards else y for at, y in enumerate(results)]
    return _arrays(kept, getattr(closed, "jaxpr", closed).outvars, "a result")


def _carry(operands: Sequence[Any], variables: Sequence[Any], loop: str) -> list[Any]:
    return list(map(_placed, _arrays(operands, variables, loop), map(type_of, variables)))


def _looping(values: Sequence[Any]) -> list[Any]:
    return [value.replace(in_loop=True) if is_ref(value) else value for value in values]


def _jit(equation: Any, operands: list[Any], *, jaxpr: Any, **params: Any) -> list[Any]:
    """Its equations take its place, so that a weight can come out of it again."""

    def placed(values: list[Any], shardings: Sequence[Any]) -> list[Any]:
        return [
            placement.constrained(value, sharding.mesh, sharding.spec)
            if isinstance(sharding, jax.NamedSharding) and not is_ref(value)
            else value
            for value, sharding in zip(values, shardings, strict=True)
        ]

    results = _evaluate(jaxpr, placed(operands, params["in_shardings"]))
    return placed(results, params["out_shardings"])


def _remat(equation: Any, operands: list[Any], *, jaxpr: Any, **params: Any) -> list[Any]:
    # One flag for each operand would not fit ours, which hold no weights.
    prevent_cse = any(jax.tree.leaves(params["prevent_cse"]))
    forwards: dict[int, int] = {}
    body = functools.partial(_forwarding, jaxpr, forwards)
    results = jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])(*operands)
    return [operands[forwards[at]] if at in forwards else y for at, y in enumerate(results)]


def _cond(equation: Any, operands: list[Any], *, branches: Any, **params: Any) -> list[Any]:
    index, *rest = operands
    bodies = [functools.partial(_body, branch, *rest) for branch in branches]
    if (platforms := params.get("branches_platforms")) is None:
        return lax.switch(index, bodies)
    pairs = zip(platforms, bodies, strict=True)
    return lax.platform_dependent(
        **{n: body for names, body in pairs for n in names or ["default"]}
    )


def _while(equation: Any, operands: list[Any], **params: Any) -> list[Any]:
    tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    consts = _looping(operands[:fixed])

    def goes_on(carry: list[Any]) -> jax.Array:
        return evaluate(params["cond_jaxpr"], *consts[:tested], *carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        results = _body(params["body_jaxpr"], *consts[tested:], *carry)
        if not params["cond_jaxpr"].out_avals[0].ndim:
            return results
        # Under `vmap` each sample has a condition, and those that are done keep their values.
        going, pairs = goes_on(carry), zip(results, carry, strict=True)
        return [
            jnp.where(lax.expand_dims(going, range(going.ndim, x.ndim)), y, x) for y, x in pairs
        ]

    first = _carry(operands[fixed:], equation.invars[fixed:], "while")
    return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), step, first)


def _scan(equation: Any, operands: list[Any], *, jaxpr: Any, **params: Any) -> list[Any]:
    """`scan` copies each step's slice, so it scans an index, and the stack stays a constant."""
    # Operands are constants, carries and scanned arrays. Only the last lose an axis inside.
    whole = _count_unchanged(equation.invars, jaxpr.in_avals)
    carried = _count_unchanged(equation.outvars, jaxpr.out_avals)
    fixed, given, operands = whole - carried, operands, _looping(operands)
    forwards: dict[int, int] = {}
    stacks = [x.pick([0]) if is_ref(x) else x for x in operands[whole:]]

    def member(stack: Any, x: Any) -> Any:
        if not is_ref(stack):
            return x
        return stack.replace(index=x, shape=stack.shape[1:], axes=stack.axes[1:])

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        args = *operands[:fixed], *carry, *map(member, stacks, xs)
        results = _forwarding(jaxpr, forwards, *args)
        for at in [at for at, source in forwards.items() if at < carried or source < whole]:
            (results[at],) = _arrays(
                [args[forwards.pop(at)]], [getattr(jaxpr, "jaxpr", jaxpr).outvars[at]], "a result"
            )
        results = list(map(_placed, results, jaxpr.out_avals))
        return results[:carried], results[carried:]

    first = _carry(operands[fixed:whole], equation.invars[fixed:whole], "scan")
    xs = [x.index if is_ref(x) else x for x in stacks]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, first, xs, **options)
    return [given[forwards[at]] if at in forwards else y for at, y in enumerate([*carry, *ys])]


def _count_unchanged(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    ranks = zip((type_of(var) for var in outside), inside, strict=True)
    return sum(getattr(outer, "ndim", 0) == getattr(inner, "ndim", 0) for outer, inner in ranks)


def _custom(equation: Any, operands: list[Any], *, call_jaxpr: Any, **params: Any) -> list[Any]:
    """The values come from the packed weights, and the derivatives from the function's own rule."""

    def original(*operands: Any) -> list[Any]:
        return _bind(equation, _arrays(operands, equation.invars, None))

    return differentiable(functools.partial(evaluate, call_jaxpr), original)(*operands)


def _shard_map(equation: Any, operands: list[Any], *, jaxpr: Any, **params: Any) -> list[Any]:
    mesh, specs, shards = params["mesh"], list(params["in_specs"]), {}
    for at, ref in enumerate(operands):
        if is_ref(ref) and (found := _sharded(ref, specs[at], mesh)):
            operands[at], specs[at], shards[at] = found
        else:
            (operands[at],) = _arrays([ref], [equation.invars[at]], "shard_map")

    def on_device(*args: Any) -> tuple[Any, ...]:
        local = (shards[at](arg) if at in shards else arg for at, arg in enumerate(args))
        return tuple(evaluate(jaxpr, *local))

    options: Any = dict(axis_names=params["newly_manual_axes"], check_vma=params["check_vma"])
    options |= dict(mesh=mesh, in_specs=tuple(specs), out_specs=tuple(params["out_specs"]))
    return list(jax.shard_map(on_device, **options)(*operands))


def _sharded(ref: WeightRef, spec: jax.P, mesh: Any) -> tuple[Any, Any, Callable[..., Any]] | None:
    """The reference, its specs, and what makes a shard of it a reference to a shard of the weight.

    None unless each axis is split by a digit that leads one of the weight's own axes.
    """
    names = [placement.split_axes(mesh, each) for each in placement.axes_of(spec, len(ref.shape))]
    counts = [placement.device_count(mesh, each) for each in names]
    leading = {digit.axis: digit for digit in reversed(in_order(ref.digits + ref.picked))}
    cuts, axes = {}, list(ref.axes)
    for axis, count in enumerate(counts):
        if count > 1 and axes[axis]:
            first, *rest = (digit for digit in axes[axis] if digit.size > 1)
            if first.size % count or first.stride != leading[first.axis].stride:
                return None
            cuts[first.axis] = names[axis]
            axes[axis] = (first._replace(size=first.size // count), *rest)
    if (found := ref.weight.split(cuts, mesh)) is None:
        return None
    shape = tuple(size // count for size, count in zip(ref.shape, counts, strict=True))

    def local(shard: WeightRef) -> WeightRef:
        return shard.replace(weight=shard.weight.local(), shape=shape, axes=tuple(axes))

    of_index = placement.spec_of([() if own else n for own, n in zip(axes, names, strict=True)])
    index = placement.put(ref.index, mesh, of_index) if mesh.explicit_axes else ref.index
    of_factor = None if ref.factor is None else jax.P()
    placed = ref.replace(weight=found[0], index=index)
    return placed, ref.replace(weight=found[1], index=of_index, factor=of_factor), local


_CALLS: dict[str, Callable[..., list[Any]]] = {
    "jit": _jit,
    "closed_call": lambda _, operands, call_jaxpr, **params: _evaluate(call_jaxpr, operands),
    "remat2": _remat,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "custom_jvp_call": _custom,
    "custom_vjp_call": _custom,
    "shard_map": _shard_map,
}
