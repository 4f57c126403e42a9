"""Traces a model with floats in place of its weights, and runs that trace on packed ones."""

import enum
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import QuantArray, check, is_packed, with_spec
from jquant.array.ops.decode import dequantize
from jquant.array.sharding import placement
from jquant.array.views import View
from jquant.tracing.interpreter import evaluate
from jquant.tracing.refs import WeightRef, is_ref
from jquant.transform.packed import Options, PackedWeight
from jquant.utils.errors import naming, notice_once, printable
from jquant.utils.forks import check_not_forked

# Runs a model, given a float array for each of some weights.
Call = Callable[[Sequence[Any]], Any]
_PLAIN = jax.Array, np.ndarray, np.generic, np.dtype, numbers.Number, str, bytes, enum.Enum


class ImpureError(Exception):
    """The call does what a function of arrays cannot, such as to add a variable."""


# JAX raises the other two where Python asks for the value of a traced array.
UNTRACEABLE = ImpureError, jax.errors.JAXTypeError, jax.errors.JAXIndexError


class Trace(NamedTuple):
    """A jaxpr of the weights alone. It closes over all else, so any argument may be static.

    Attributes:
        unplaced: Whether the stand-ins were whole on each device, though the weights are split.
    """

    jaxpr: Any
    rebuild: Callable[[Sequence[Any]], Any]
    unplaced: bool = False

    def arrays(self, weights: Sequence[Any]) -> list[Any]:
        """The results that `rebuild` takes. Each weight is an array or a `WeightRef`."""
        if self.unplaced:
            weights = [w.replace(unplaced=True) if is_ref(w) else w for w in weights]
        return evaluate(self.jaxpr, *weights)


class Packed(NamedTuple):
    """A packed weight of a model."""

    name: str
    q: QuantArray
    view: View
    options: Options

    def ref(self, report: Callable[[str], Any] | None = None) -> Any:
        report = report or functools.partial(_warn, self.name, self.q.spec.origin)
        weight = PackedWeight(with_spec(self.q, origin=None), self.options, report)
        if ref := WeightRef.through(self.view, weight, self.q.dtype):
            return ref
        report(f"decoded, as its shape {self.q.shape} cuts across {self.view.shape}")
        return decoded(self.q, self.view)


def decoded(q: QuantArray, view: View) -> jax.Array:
    return view.floats(dequantize(q))


def trace(call: Call, likes: Sequence[Any]) -> Trace:
    """On Explicit axes, JAX refuses a float op whose result could lie in several ways, unless the
    model gives `out_sharding`. Packed ops need none, so such a model is traced with whole weights.
    """
    try:
        return _trace(call, likes)
    except Exception:  # JAX has no public name for that error.
        if not any(like.sharding and any(like.sharding.spec) for like in likes):
            raise
    whole = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in likes]
    return _trace(call, whole)._replace(unplaced=True)


def _trace(call: Call, likes: Sequence[Any]) -> Trace:
    results: list[Any] = []

    def traced(*weights: Any) -> list[Any]:
        results[:] = jax.tree.flatten(call(weights), is_leaf=is_packed)
        return list(filter(_is_traced, results[0]))

    jaxpr = jax.make_jaxpr(traced)(*likes)
    leaves, structure = results
    kept = {at: leaf for at, leaf in enumerate(leaves) if not _is_traced(leaf)}
    count = len(leaves)

    def rebuild(arrays: Sequence[Any]) -> Any:
        if opaque := [x for x in kept.values() if _is_opaque(x)]:
            raise ImpureError(f"it returns a {type(opaque[0]).__name__}, which is no pytree")
        given = iter(arrays)
        return structure.unflatten(kept[at] if at in kept else next(given) for at in range(count))

    return Trace(jaxpr, rebuild)


def run(call: Call, weights: Sequence[Packed]) -> Any:
    """The model's results, with each use of these weights fused where it can be."""
    check_not_forked()
    for weight in weights:
        with naming(weight.name):
            check(weight.q)
    traced = trace(call, [stand_in(weight.q, weight.view) for weight in weights])
    return traced.rebuild(traced.arrays([weight.ref() for weight in weights]))


def run_or_decode(call: Call, weights: Sequence[Packed]) -> Any:
    """As `run`; but a model that cannot be traced is given floats."""
    try:
        return run(call, weights)
    except ImpureError as error:
        cause = f"{error}. Register its class, as with jax.tree_util.register_dataclass"
    except UNTRACEABLE:
        cause = (
            "the model's Python code reads the values of arrays, so it cannot be traced. Branch "
            "with lax.cond, or outside the model"
        )
    result = call([decoded(weight.q, weight.view) for weight in weights])
    notice_once(f"jquant decodes every weight for this call, which is slower: {cause}.")
    return result


def stand_in(weight: Any, view: View | None) -> jax.ShapeDtypeStruct:
    """The float weight's type. On a mesh, that includes how it lies."""
    if view is None:
        return jax.eval_shape(jnp.asarray, weight)
    like = jax.typeof(weight.codes)
    if like.sharding.mesh.empty:
        return jax.ShapeDtypeStruct(view.shape, weight.dtype)
    packed = placement.typed_axes(weight.codes)
    packed[-2:] = packed[-2:][:: -1 if weight.spec.transposed else 1]
    axes = []
    for size, home in zip(view.shape, view.homes, strict=True):
        # Of merged axes, the first that the devices divide was the one that they split.
        divides = size % placement.device_count(like.sharding.mesh, packed[home]) == 0
        axes.append(packed[home] if divides else ())
        packed[home] = () if divides else packed[home]
    sharding = jax.NamedSharding(like.sharding.mesh, placement.spec_of(axes))
    return jax.ShapeDtypeStruct(
        view.shape, weight.dtype, sharding=sharding, manual_axis_type=like.manual_axis_type
    )


def _is_opaque(leaf: object) -> bool:
    """Whether a result could hide a traced array."""
    if callable(leaf):
        return bool(getattr(leaf, "__closure__", None))
    return not (isinstance(leaf, _PLAIN) or is_packed(leaf))


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _warn(name: str, origin: Any, cause: str) -> None:
    # What the example call showed is in the summary already.
    if not (origin and cause in origin.not_fused):
        notice_once(
            f"{printable(name) or 'The weight'} is {cause}, which is slower than a fused op. "
            "Convert the model with an example of this call, or leave this weight in float."
        )
