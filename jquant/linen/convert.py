"""`quantize_model` for linen: the transform, around a module's `apply`."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import flax.core
import flax.linen as nn
import jax
from flax import traverse_util

from jquant.array import is_packed, trees
from jquant.array.ops.matmul import Precision
from jquant.array.views import Shape, View, with_origin
from jquant.config.config import ConfigLike
from jquant.params import report
from jquant.params.shard import annotated
from jquant.quantizer.tree import Packer
from jquant.transform import sites, tracing
from jquant.transform.convert import (
    Outcome,
    Parameter,
    Request,
    concrete,
    convert,
    is_matrix,
    survey,
)
from jquant.transform.packed import Options
from jquant.transform.survey import Uses
from jquant.transform.tracing import Packed
from jquant.utils.errors import notice_once

M = TypeVar("M", bound=nn.Module)
Views = Mapping[trees.Keys, View]
# A collection that holds no arrays. Its keys name the parameters that are not fused. In float
# variables, they name those to pack as 0.1.0 did, so that its Orbax checkpoints find their target.
_NOT_FUSED = "not_fused"
# The paths of the parameters that floats now stand in for, for a layer that would round its own.
# Unlike a `ContextVar`, it is part of the key under which `nn.jit` keeps a trace.
STAND_INS = jax.make_user_context(frozenset())


def quantize_model(
    module: M,
    variables: Mapping[str, Any],
    config: ConfigLike | Packer | None,
    *example_args: Any,
    implementation: str = "auto",
    precision: Precision = "exact",
    calibrate: Iterable[Any] | None = None,
    key: jax.Array | None = None,
    donate: bool = False,
    **example_kwargs: Any,
) -> tuple[M, Any]:
    """Quantizes a linen model that was written with float layers, Flax's or its own.

    It is `jquant.quantize_function` for `module.apply`, and packs only the collection "params".

    Args:
        module: The outermost module.
        variables: As `apply` takes them. Weights that are packed already are kept.
        config: A `QuantConfig`, a scheme, a dict, a path, or the result of `training.moq_grids`.
            None packs nothing more.
        *example_args: What `apply` takes after the variables. The call is traced to learn the
            weights' uses, and not run. By default, the first batch of `calibrate`.
        implementation, precision: As in `jquant.matmul`, for every fused product.
        calibrate: Batches of real inputs, to which the weights are fitted. Each is the model's
            argument, or a tuple of its arguments.
        key: Seeds stochastic rounding; by default the layers' names alone do.
        donate: Frees the float weights that are packed, which leaves `variables` unusable.
        **example_kwargs: The keywords of that call of `apply`, such as `method` or `rngs`.

    Returns:
        `(module, variables)`: a module of a subclass whose `apply` takes packed weights, and the
        variables that hold them.

    Examples:
        >>> import flax.linen as nn
        >>> model, x = nn.Sequential([nn.Dense(64)]), jnp.ones((2, 64))
        >>> floats = model.init(jax.random.key(0), x)
        >>> module, variables = jquant.linen.quantize_model(model, floats, "int8", x)
        >>> variables["params"]["layers_0"]["kernel"]
        QuantArray(int8-g32-sym, float32[64, 64])
        >>> module.apply(variables, x).shape
        (2, 64)
    """
    request = Request.of(config, example_args, implementation, precision, calibrate, key, donate)
    cls = getattr(type(module), "_float_class", type(module))
    module = recast(module, cls)
    parameters = _parameters(module, variables, request.example, example_kwargs)
    paths = [parameter.path for parameter in parameters]
    options = {"rngs": jax.random.key(0), "mutable": nn.DenyList("params"), **example_kwargs}

    def model(arrays: Sequence[Any], args: tuple) -> Any:
        given = concrete(_with_params(variables, dict(zip(paths, arrays, strict=True))))
        with STAND_INS(frozenset(paths)):
            return _without_params(module.apply(given, *args, **options), options)

    uses, traced = survey(model, parameters, request.example)
    parameters = [_as_packed(*pair) for pair in zip(parameters, uses, strict=True)]
    for at, path in enumerate(paths):
        if trees.dotted(path) in variables.get(_NOT_FUSED, ()):
            uses[at] = Uses(uses[at].shape, readers=["its layer"], stack=uses[at].stack)
    _warn_of_unused(paths, uses)
    outcomes = dict(
        zip(paths, convert(model, parameters, uses, traced, request, True), strict=True)
    )
    views = {path: packed.view for path, (packed, _) in outcomes.items() if packed}
    result = _packed_variables(variables, outcomes)
    subclass = _subclass(cls, views, request.options)
    subclass._rows = report.explained(result, {p: each.causes for p, each in outcomes.items()})
    return recast(module, subclass), result


def recast(module: M, cls: type) -> M:
    fields = (field.name for field in dataclasses.fields(module) if field.init)
    return cls(**{name: getattr(module, name) for name in fields})


def _parameters(
    module: nn.Module, variables: Mapping[str, Any], args: tuple, kwargs: dict[str, Any]
) -> list[Parameter]:
    weights = {path: _bare(leaf) for path, leaf in _flat_params(variables).items()}
    declared = _declared(module, args, kwargs) if any(map(is_packed, weights.values())) else {}
    found = []
    for path, weight in weights.items():
        like = _bare(declared.get(path))
        if not is_packed(weight) and is_matrix(weight):
            found.append(Parameter(path, weight))
        elif is_packed(weight) and like is not None and not is_packed(like):
            # A Quant layer declares a packed weight, and takes it as it is.
            found.append(Parameter(path, weight, _checked(path, weight, like.shape)))
    return found


def _declared(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[trees.Keys, Any]:
    """The parameters that `init` would make. A packed kernel need not record its float shape."""
    options = {key: value for key, value in kwargs.items() if key not in ("rngs", "mutable")}
    rngs = kwargs["rngs"] if isinstance(kwargs.get("rngs"), Mapping) else {}
    keys = {"params": jax.random.key(0), **rngs}
    return _flat_params(jax.eval_shape(lambda: module.init(keys, *concrete(args), **options)))


def _as_packed(parameter: Parameter, use: Uses) -> Parameter:
    """Nor need it record which axes were moved to the front. Its use and its shape tell."""
    view, rank = parameter.view, len(use.shape)
    if view is None or parameter.weight.spec.origin:
        return parameter
    if use.view and use.view.packed_shape == view.packed_shape:
        return parameter._replace(view=view._replace(stack=use.view.stack))
    stacks = [use.stack, *(s for n in range(rank) for s in itertools.combinations(range(rank), n))]
    views = (view._replace(stack=stack) for stack in stacks)
    return parameter._replace(view=next(filter(_only_merges, views), view))


def _only_merges(view: View) -> bool:
    sizes = [view.shape[axis] for axis in view.order]
    ends = {math.prod(sizes[:end]) for end in range(len(sizes) + 1)}
    return all(math.prod(view.packed_shape[:end]) in ends for end in range(len(view.packed_shape)))


def _warn_of_unused(paths: Sequence[trees.Keys], uses: Sequence[Uses]) -> None:
    pairs = zip(paths, uses, strict=True)
    if unused := [path for path, use in pairs if not use.is_used and sites.is_weight_name(path)]:
        warnings.warn(
            f"The example call never uses {', '.join(map(report.name_of, unused))}, so they are "
            "left as they are. Pass a `method` that reaches them.",
            stacklevel=3,
        )


def _packed_variables(variables: Mapping[str, Any], outcomes: Mapping[trees.Keys, Outcome]) -> Any:
    params, not_fused = _flat_params(variables), dict(variables.get(_NOT_FUSED, {}))
    tied: dict[int, Any] = {}
    for path, (packed, causes) in outcomes.items():
        if packed is None:
            continue
        # The module knows the views, so weights that are fused stay as a Quant layer has them.
        q: Any = with_origin(packed.q, packed.view, causes) if causes else packed.q
        q = tied.setdefault(id(packed.q), q)
        if isinstance(box := params[path], nn.Partitioned):
            names = box.names if is_packed(box.value) else packed.view.packed_names(box.names)
            q = box.replace(value=q, names=names)
        params[path] = q
        not_fused |= {packed.name: None} if causes else {}
    result = _with_params(variables, params) | ({_NOT_FUSED: not_fused} if not_fused else {})
    return flax.core.freeze(result) if isinstance(variables, flax.core.FrozenDict) else result


def _subclass(cls: Any, views: Views, options: Options) -> Any:
    def weights(variables: Mapping[str, Any]) -> list[Packed]:
        params, found = _flat_params(variables), []
        for path, view in views.items():
            own = _checked(path, q := _bare(params.get(path)), view.shape)
            own = own if q.spec.origin else own._replace(stack=view.stack)
            found.append(Packed(trees.dotted(path), annotated(q, params[path]), own, options))
        return found

    @nn.nowrap
    def apply(self: nn.Module, variables: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        def call(arrays: Sequence[Any]) -> Any:
            given = _with_params(variables, dict(zip(views, arrays, strict=True)))
            with STAND_INS(frozenset(views)):
                return _without_params(cls.apply(self, given, *args, **kwargs), kwargs)

        result = tracing.run_or_decode(call, weights(variables))
        if _returns_params(result, kwargs):
            return result[0], flax.core.copy(result[1], {"params": variables["params"]})
        return result

    @nn.nowrap
    def bind(self: nn.Module, variables: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        notice_once("For `bind`, jquant decodes all of the weights, which is slower. Use `apply`.")
        floats = [tracing.decoded(each.q, each.view) for each in weights(variables)]
        given = _with_params(variables, dict(zip(views, floats, strict=True)))
        return cls.bind(self, given, *args, **kwargs)

    members = dict(apply=apply, bind=bind, __module__=cls.__module__, __doc__=cls.__doc__)
    subclass: Any = type(cls.__name__, (cls,), members)
    subclass._float_class = cls
    return subclass


def _checked(path: trees.Keys, q: Any, shape: Shape) -> View:
    if not is_packed(q) or q.size != math.prod(shape):
        raise ValueError(
            f"{trees.dotted(path)} must be a packed weight of {shape}, but the variables have "
            f"{q if is_packed(q) else type(q).__name__}. Pass those from quantize_model."
        )
    return View.of(q, shape)


def _returns_params(result: Any, kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("mutable", False) is not False and "params" in result[1]


def _without_params(result: Any, kwargs: Mapping[str, Any]) -> Any:
    """Parameters that `apply` hands back as mutable would have to be decoded."""
    if _returns_params(result, kwargs):
        return result[0], flax.core.copy(result[1], {"params": None})
    return result


def _flat_params(variables: Mapping[str, Any]) -> dict[trees.Keys, Any]:
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError("The variables have no 'params'. Pass {'params': params}, as to `apply`.")
    return traverse_util.flatten_dict(variables["params"])


def _with_params(variables: Mapping[str, Any], changed: Mapping[trees.Keys, Any]) -> dict[str, Any]:
    return {
        **variables,
        "params": traverse_util.unflatten_dict({**_flat_params(variables), **changed}),
    }


def _bare(leaf: Any) -> Any:
    """A parameter without its partitioning, and with no constraint applied."""
    return leaf.value if isinstance(leaf, nn.Partitioned) else leaf
