"""`quantize_model` for linen."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import flax.core
import flax.linen as nn
import jax
from flax import traverse_util

from jquant.array import QuantArray, is_packed, trees
from jquant.array.ops.matmul import Precision, check_options
from jquant.calibration.sites import calibrate_sites
from jquant.config.config import ConfigLike
from jquant.linen.intercept import interceptor
from jquant.linen.survey import Use, bare, flat_params, survey, trial_options
from jquant.linen.weight import Plan, Weight
from jquant.params.report import NOT_FUSED
from jquant.params.shard import annotated
from jquant.quantizer.tree import Packer, Site, pack_sites, packed_axis_names, site_of
from jquant.transform import contraction
from jquant.utils.forks import check_not_forked

M = TypeVar("M", bound=nn.Module)
Plans = Mapping[trees.Keys, Plan]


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
    """Quantizes a linen model that was written with float layers.

    `Dense`, `DenseGeneral`, `Einsum`, attention and `Embed` use the fused kernels. Any other layer
    gets its weight decoded as it reads it, and `jquant.summary` says so.

    Args:
        module: The outermost module.
        variables: As `apply` takes them. Weights that are packed already are kept.
        config: A `QuantConfig`, a scheme, a dict, a path, or the result of `training.moq_grids`.
            None packs nothing more.
        *example_args: What `apply` takes after the variables. The call is traced to learn the
            layers, and not run. By default, the first batch of `calibrate`.
        implementation, precision: As in `jquant.matmul`, for every fused layer.
        calibrate: Batches of real inputs, to which the weights are fitted. Each is the model's
            argument, or a tuple of its arguments.
        key: Seeds stochastic rounding; by default the layers' names alone do.
        donate: Frees the float weights that are packed, which leaves `variables` unusable.
        **example_kwargs: The keywords of that call of `apply`, such as `method` or `rngs`.

    Returns:
        `(module, variables)`: a module of a subclass whose `apply` takes packed weights, and the
        variables that hold them.

    Example:
        >>> import flax.linen as nn
        >>> model, x = nn.Sequential([nn.Dense(64)]), jnp.ones((2, 64))
        >>> floats = model.init(jax.random.key(0), x)
        >>> module, variables = jquant.linen.quantize_model(model, floats, "int8", x)
        >>> variables["params"]["layers_0"]["kernel"]
        QuantArray(int8-g32-sym, float32[64, 64])
        >>> module.apply(variables, x).shape
        (2, 64)
    """
    check_not_forked()
    check_options(implementation, precision)
    options = contraction.Options(implementation, precision)
    cls = getattr(type(module), "_float_class", type(module))
    params = flat_params(variables)
    calibrate = list(calibrate) if isinstance(calibrate, Iterator) else calibrate
    if not example_args and isinstance(calibrate, list | tuple) and calibrate:
        example_args = calibrate[0] if type(calibrate[0]) is tuple else (calibrate[0],)
    uses = survey(recast(module, cls), variables, example_args, example_kwargs)
    sites = _sites(params, uses)

    plans = {}
    if calibrate is None:
        packed = pack_sites(list(sites.values()), config, key, donate)
    else:
        run = _runner(module, variables, sites, example_kwargs)
        packed = calibrate_sites(list(sites.values()), config, key, donate, run, calibrate)
    for (path, site), q in zip(sites.items(), packed, strict=True):
        # A Quant layer declares a packed weight, and needs no box.
        if q is not None and not is_packed(uses[path].like):
            params[path] = _in_place_of(params[path], site, q)
            plans[path] = _plan(trees.dotted(path), uses[path], site, q, options)
    return recast(module, _subclass(cls, plans)), _with_params(variables, params, plans)


def _runner(
    module: nn.Module, variables: Mapping[str, Any], sites: Mapping[Any, Site], kwargs: Any
) -> Callable[..., Any]:
    options = trial_options(kwargs)

    def run(arrays: Mapping[Any, jax.Array], batch: tuple) -> Any:
        given = {path: arrays[s.identity] for path, s in sites.items() if s.identity in arrays}
        params = traverse_util.unflatten_dict(flat_params(variables) | given)
        return module.apply({**variables, "params": params}, *batch, **options)

    return run


def _sites(params: Mapping[trees.Keys, Any], uses: Mapping[trees.Keys, Use]) -> dict[Any, Site]:
    sites, unused = {}, []
    for path, use in uses.items():
        stack = use.stack or ()
        shape = tuple(size for axis, size in enumerate(use.like.shape) if axis not in stack)
        view = next(filter(None, use.views), None)
        site = site_of(path, bare(params[path]), shape, stack, view, use.convolution)
        if site and use.views:
            sites[path] = site
        elif site and not site.optional:
            unused.append(site.name)
    if unused:
        warnings.warn(
            f"The example call never uses {', '.join(unused)}, so they are left as they are. Pass "
            "a `method` that reaches them.",
            stacklevel=3,
        )
    return sites


def _in_place_of(leaf: Any, site: Site, q: QuantArray) -> Any:
    if not isinstance(leaf, nn.Partitioned):
        return q
    names = leaf.names if is_packed(leaf.value) else packed_axis_names(site, leaf.names)
    return leaf.replace(value=q, names=names)


def _plan(name: str, use: Use, site: Site, q: QuantArray, options: contraction.Options) -> Plan:
    inner = q.shape[len(site.stack) :]
    fused = all(view and contraction.suits(view, inner, q.spec.transposed) for view in use.views)
    return Plan(name, use.like.shape, site.stack, fused, options)


def _with_params(
    variables: Mapping[str, Any], params: Mapping[trees.Keys, Any], plans: Plans
) -> Any:
    result = {name: collection for name, collection in variables.items() if name != NOT_FUSED}
    result["params"] = traverse_util.unflatten_dict(params)
    if decoded := [plan.name for plan in plans.values() if not plan.fused]:
        result[NOT_FUSED] = dict.fromkeys(decoded)
    return flax.core.freeze(result) if isinstance(variables, flax.core.FrozenDict) else result


def recast(module: M, cls: type) -> M:
    fields = (field.name for field in dataclasses.fields(module) if field.init)
    return cls(**{name: getattr(module, name) for name in fields})


def _subclass(cls: Any, plans: Plans) -> type:
    """The boxes and the interceptor go inside `apply`: around a traced `jit` they do nothing."""

    @nn.nowrap
    def apply(self: nn.Module, variables: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        with nn.intercept_methods(interceptor):
            result = cls.apply(self, _boxed(variables, plans), *args, **kwargs)
        if kwargs.get("mutable", False) is not False and "params" in result[1]:
            return result[0], flax.core.copy(result[1], {"params": variables["params"]})
        return result

    @nn.nowrap
    def bind(self: nn.Module, variables: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return cls.bind(self, _boxed(variables, plans), *args, **kwargs)

    members = dict(apply=apply, bind=bind, __module__=cls.__module__, __doc__=cls.__doc__)
    subclass: Any = type(cls.__name__, (cls,), members)
    subclass._float_class = cls
    return subclass


def _boxed(variables: Mapping[str, Any], plans: Plans) -> dict[str, Any]:
    params = flat_params(variables)
    for path, plan in plans.items():
        q = bare(params.get(path))
        if not is_packed(q) or q.size != math.prod(plan.shape):
            raise ValueError(
                f"{plan.name} must be a packed weight of {plan.shape}, but the variables have "
                f"{q if is_packed(q) else type(q).__name__}. Pass those from quantize_model."
            )
        params[path] = Weight(annotated(q, params[path]), plan)
    return {**variables, "params": traverse_util.unflatten_dict(params)}
