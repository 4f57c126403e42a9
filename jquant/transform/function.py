"""`quantize_function`: the transform for any JAX function of a tree of parameters."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jquant.array import is_packed, trees
from jquant.array.ops.matmul import Precision
from jquant.array.views import View, with_origin
from jquant.calibration.observers import listed_batches
from jquant.config.config import ConfigLike
from jquant.params import report
from jquant.quantizer.tree import Packer
from jquant.transform import tracing
from jquant.transform.convert import (
    Parameter,
    Request,
    as_data,
    concrete,
    convert,
    is_matrix,
    survey,
)
from jquant.transform.packed import Options
from jquant.transform.tracing import Packed


def quantize_function(
    fn: Callable[..., Any],
    params: Any,
    config: ConfigLike | Packer | None,
    *example_args: Any,
    implementation: str = "auto",
    precision: Precision = "exact",
    calibrate: Iterable[Any] | None = None,
    key: jax.Array | None = None,
    donate: bool = False,
    **example_kwargs: Any,
) -> tuple[Callable[..., Any], Any]:
    """Quantizes any JAX model, by what it does with its weights.

    Each matrix that `fn` multiplies by or gathers rows from is packed, grouped along the axes that
    are contracted, and those equations become fused ops. `jquant.summary` of either result tells
    what was not, and why.

    Args:
        fn: The float model, called as `fn(params, *args, **kwargs)`.
        params: Any pytree: a dict, an Equinox module, or Flax's, Haiku's or Keras's variables.
            Weights that are packed already are kept. If its arrays are only shapes, so are the
            result's, which then serves `jquant.load` as `like`.
        config: A `QuantConfig`, a scheme, a dict or a path. Its rules match dotted paths in
            `params`. None packs nothing more.
        *example_args: Arguments for one call of `fn`, which is traced and not run. By default, the
            first batch of `calibrate`.
        implementation, precision: As in `jquant.matmul`, for every fused product.
        calibrate: Batches of real inputs, to which the weights are fitted. Each is `fn`'s argument,
            or a tuple of its arguments.
        key: Seeds stochastic rounding; by default the weights' names alone do.
        donate: Frees the float weights that are packed, which leaves `params` unusable.
        **example_kwargs: The keywords of the example call, and of each call that calibrates.

    Returns:
        `(fn, params)`: a function that is called as the float one was, with any shapes, and the
        tree with a `QuantArray` in the place of each weight that was packed.

    Examples:
        >>> def model(params, ids):
        ...     return jnp.tanh(params["table"][ids] @ params["mix"]) @ params["table"].T
        >>> floats, ids = {"table": jnp.ones((256, 64)), "mix": jnp.eye(64)}, jnp.array([3, 5])
        >>> fn, params = jquant.quantize_function(model, floats, "int8", ids)
        >>> params["table"]
        QuantArray(int8-g32-sym, float32[256, 64])
        >>> jax.jit(fn)(params, ids).shape
        (2, 256)
    """
    if not callable(fn):
        raise ValueError(
            f"Expected a function of the parameters first, not a {type(fn).__name__}. Pass one "
            "such as `module.apply`, or `lambda model, x: model(x)`, and then the parameters."
        )
    request = Request.of(config, example_args, implementation, precision, calibrate, key, donate)
    params = _unwrapped(params)
    if request.batches is not None:
        request = request._replace(batches=list(map(_unwrapped, listed_batches(request.batches))))
    parameters = _parameters(params, is_matrix)

    def model(arrays: Sequence[Any], args: tuple) -> Any:
        given = as_data(_with_leaves(params, dict.fromkeys(parameters, 0)))
        return _call(fn, given, parameters, arrays, args, concrete(example_kwargs))

    listed = list(parameters.values())
    outcomes = convert(model, listed, *survey(model, listed, request.example), request)
    tied: dict[int, Any] = {}
    packed = {
        at: tied.setdefault(id(parameter.weight), with_origin(each.q, each.view, causes))
        for (at, parameter), (each, causes) in zip(parameters.items(), outcomes, strict=True)
        if each is not None
    }
    transformed: Any = _transformed(fn, request.options)
    result = _with_leaves(params, packed)
    causes = {p.path: outcome.causes for p, outcome in zip(listed, outcomes, strict=True)}
    transformed._rows = report.explained(result, causes)
    return transformed, result


def _transformed(fn: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """It keeps nothing of the example call: each packed weight says what it stands for."""

    @functools.wraps(fn, updated=())
    def transformed(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = _parameters(params, is_packed)
        weights = [Packed(trees.dotted(at), q, View.of(q), options) for at, q, _ in found.values()]
        return tracing.run_or_decode(
            lambda arrays: _call(fn, params, found, arrays, args, kwargs), weights
        )

    return transformed


def _call(
    fn: Callable[..., Any],
    params: Any,
    found: Mapping[int, Parameter],
    arrays: Sequence[Any],
    args: tuple,
    kwargs: Mapping[str, Any],
) -> Any:
    """With arrays in these parameters' places. One that is only handed back stays as it was."""
    result = fn(_with_leaves(params, dict(zip(found, arrays, strict=True))), *args, **kwargs)
    given = {id(array): each.weight for array, each in zip(arrays, found.values(), strict=True)}
    if not any(id(leaf) in given for leaf in jax.tree.leaves(result)):
        return result
    return jax.tree.map(lambda leaf: given.get(id(leaf), leaf), result)


def _parameters(params: Any, wanted: Callable[[Any], bool]) -> dict[int, Parameter]:
    """By their positions among the leaves."""
    return {
        at: Parameter(trees.in_params(keys), leaf, View.of(leaf) if is_packed(leaf) else None)
        for at, (keys, leaf) in enumerate(trees.flatten(params)[0])
        if wanted(leaf)
    }


def _unwrapped(tree: Any) -> Any:
    """With the arrays in leaves such as Keras's variables, which `jit` would not take."""
    leaves = enumerate(leaf for _, leaf in trees.flatten(tree)[0])
    arrays = {at: x.__jax_array__() for at, x in leaves if hasattr(type(x), "__jax_array__")}
    return _with_leaves(tree, arrays) if arrays else tree


def _with_leaves(params: Any, changed: Mapping[int, Any]) -> Any:
    leaves, structure = trees.flatten(params)
    return structure.unflatten(changed.get(at, leaf) for at, (_, leaf) in enumerate(leaves))
