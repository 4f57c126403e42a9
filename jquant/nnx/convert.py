"""`quantize_model` for NNX: the transform, around a model's methods."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx

from jquant.array import is_packed
from jquant.array.ops.matmul import Precision
from jquant.array.views import View, with_origin
from jquant.config.config import ConfigLike
from jquant.nnx import known, methods
from jquant.nnx.layers import Packed
from jquant.nnx.variables import Converted, Decoded
from jquant.quantizer.tree import Packer
from jquant.transform.convert import (
    Model,
    Outcome,
    Parameter,
    Request,
    concrete,
    convert,
    is_matrix,
    survey,
)
from jquant.transform.survey import Uses

M = TypeVar("M", bound=nnx.Module)


def quantize_model(
    model: M,
    config: ConfigLike | Packer | None,
    *example_args: Any,
    implementation: str = "auto",
    precision: Precision = "exact",
    calibrate: Iterable[Any] | None = None,
    key: jax.Array | None = None,
    donate: bool = False,
    method: str | Callable[..., Any] = "__call__",
    **example_kwargs: Any,
) -> M:
    """Quantizes an NNX model that was written with float layers, Flax's or its own.

    The result's methods go through `jquant.quantize_function`'s transform.

    Args:
        model: An `nnx.Module`. Weights that are packed already are kept. If it is abstract, as from
            `nnx.eval_shape`, so is the result, which then serves `jquant.load` as `like`.
        config: A `QuantConfig`, a scheme, a dict, a path, or the result of `training.moq_grids`.
            None packs nothing more.
        *example_args: Arguments for one call, which is traced to learn the weights' uses, and not
            run. By default, the first batch of `calibrate`. With no call, the weights of layers
            that are not Flax's own go by their names, and are taken to be [..., in, out].
        implementation, precision: As in `jquant.matmul`, for every fused product.
        calibrate: Batches of real inputs, to which the weights are fitted. Each is the method's
            argument, or a tuple of its arguments.
        key: Seeds stochastic rounding; by default the layers' names alone do.
        donate: Frees the float weights that are packed, which leaves `model` unusable.
        method: What the example and the batches go to: a method's name, or a function that takes
            the model first.
        **example_kwargs: The keywords of those calls.

    Returns:
        A copy of the model, whose packed weights are `jquant.nnx.Packed` variables.

    Examples:
        >>> from flax import nnx
        >>> layer, x = nnx.Linear(64, 64, rngs=nnx.Rngs(0)), jnp.ones((2, 64))
        >>> model = jquant.nnx.quantize_model(layer, "int8", x)
        >>> model.kernel.get_value()
        QuantArray(int8-g32-sym, float32[64, 64])
        >>> model(x).shape
        (2, 64)
    """
    if not isinstance(model, nnx.Module):
        raise ValueError(
            f"Expected an nnx.Module, not {type(model).__name__}. For linen, use "
            "jquant.linen.quantize_model; for torch, torch_bridge.quantize_model; and for any "
            "other model, jquant.quantize_function."
        )
    request = Request.of(config, example_args, implementation, precision, calibrate, key, donate)
    model = nnx.clone(model, graph=True)
    # A Quant layer's own variable stays as it is.
    found = [pair for pair in known.weights_of(model) if _is_candidate(pair[0][2])]
    held, guesses = [pair[0] for pair in found], [pair[1] for pair in found]
    parameters = [_parameter(path, variable) for path, _, variable in held]
    run = _runner(model, [variable for *_, variable in held], method, example_kwargs)
    uses, traced = guesses, None
    if request.example or example_kwargs or method != "__call__":
        seen, traced = survey(run, parameters, request.example)
        # A variable that is tied is read through one of its places, and another method may reach
        # the rest. So a layer's class still counts where the call shows nothing.
        reached = {id(p.weight) for p, use in zip(parameters, seen, strict=True) if use.is_used}
        pairs = zip(parameters, seen, guesses, strict=True)
        uses = [use if id(p.weight) in reached else guess for p, use, guess in pairs]
    outcomes = convert(run, parameters, uses, traced, request, by_name=True)
    variables: dict[int, Converted] = {}
    custom = {id(variable) for _, layer, variable in held if not known.is_stock(layer)}
    for (path, layer, variable), guess, outcome in zip(held, guesses, outcomes, strict=True):
        if outcome.packed:
            cls = Decoded if id(variable) in custom or not guess.view else Converted
            new = variables.setdefault(id(variable), _variable(cls, variable, guess, outcome))
            setattr(layer, path[-1], new)
            methods.adopt(layer)
    if variables:
        methods.adopt(model)
    return model


def _is_candidate(variable: nnx.Variable) -> bool:
    return type(variable) is not Packed and is_matrix(variable.get_raw_value())


def _parameter(path: Any, variable: nnx.Variable) -> Parameter:
    weight = variable.get_raw_value()
    return Parameter(path, weight, View.of(weight, variable.shape) if is_packed(weight) else None)


def _runner(model: nnx.Module, variables: Sequence[Any], method: Any, kwargs: Any) -> Model:
    """Each call has a copy of the model, and of any argument that it could change."""
    weights = [variable.get_raw_value() for variable in variables]

    def run(arrays: Sequence[Any], args: tuple) -> Any:
        floats = dict(zip(map(id, weights), arrays, strict=True))
        graph, state = nnx.split((model, args, kwargs), graph=True)
        state = jax.tree.map(lambda w: floats.get(id(w), w), state, is_leaf=is_packed)
        given, given_args, given_kwargs = nnx.merge(graph, concrete(state), copy=True)
        if isinstance(method, str) and not callable(getattr(given, method, None)):
            raise ValueError(
                f"{type(model).__name__} has no method {method!r}. Name one with `method`."
            )
        function = getattr(type(given), method) if isinstance(method, str) else method
        return getattr(function, "__func__", function)(given, *given_args, **given_kwargs)

    return run


def _variable(cls: Any, old: nnx.Variable, guess: Uses, outcome: Outcome) -> Converted:
    assert outcome.packed is not None
    _, q, view, options = outcome.packed
    # `scan` may take leading axes away, where those are the packed weight's too.
    rank = len(guess.stack)
    rank *= view.is_reshape and view.packed_shape[:-2][:rank] == view.shape[:rank]
    shapes = {"layer_shape": view.shape[rank:], "packed_rank": q.ndim - rank}
    metadata = old.get_metadata() | shapes | {"options": tuple(options)}
    if isinstance(names := metadata.get("out_sharding"), tuple) and not isinstance(old, Converted):
        metadata["out_sharding"] = view.packed_names(names)
    if outcome.causes or not view.is_reshape:
        q = with_origin(q, view, outcome.causes)
    return cls.from_metadata(q, metadata)
