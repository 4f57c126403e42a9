"""Training in low precision, for `flax.linen`.

Static scales are in the collection "batch_stats", and a call trains them if that is mutable.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import flax.linen as nn
import jax
from flax import traverse_util
from flax.linen.dtypes import promote_dtype

from jquant.array import trees
from jquant.config.config import ConfigLike
from jquant.config.recipe import Recipe, lone_recipe
from jquant.linen.convert import STAND_INS, quantize_model, recast
from jquant.quantizer.tree import Site
from jquant.training import rounding
from jquant.training.rounding import Tracked
from jquant.training.sites import pack_trained, recipes_of
from jquant.transform.flax_layers import is_plain, refuse_dot_general

__all__ = ["TrainableDense", "pack_model", "prepare_model"]

M = TypeVar("M", bound=nn.Module)
_STATS = "batch_stats"
_METHODS = [
    inspect.unwrap(method)
    for method in (nn.Dense.__call__, nn.DenseGeneral.__call__, nn.Embed.__call__, nn.Embed.attend)
]


class TrainableDense(nn.Dense):
    """`nn.Dense` with a float kernel that it rounds at each call. It takes the same arguments, and:

    Attributes:
        scheme: `"a8w8linear"`, `"a8w4linear"`, `"fp8linear"`, any scheme, or a config with one.
    """

    scheme: Any = "a8w8linear"

    def __post_init__(self) -> None:
        # A module must be hashable, and a dict or a Paddle config is not.
        if not isinstance(self.scheme, Recipe):
            object.__setattr__(self, "scheme", lone_recipe(self.scheme))
        super().__post_init__()

    def __call__(self, inputs: jax.Array) -> jax.Array:
        refuse_dot_general(self.dot_general, self.dot_general_cls)
        if (*self.path, "kernel") in STAND_INS.value:
            return super().__call__(inputs)
        with _rounding(self, self.scheme):
            return super().__call__(inputs)


def prepare_model(
    module: M, variables: Mapping[str, Any], config: ConfigLike, *args: Any, **kwargs: Any
) -> tuple[M, Any]:
    """Makes a float model's `Dense`, `DenseGeneral`, attention and `Embed` round as they train.

    Args:
        module: The outermost module.
        variables: As `apply` takes them, with float weights.
        config: `"a8w8linear"`, `"a8w4linear"`, `"fp8linear"`, or any scheme or config.
        *args: What `apply` takes after the variables. The call is traced to learn the layers, and
            not run.
        **kwargs: The keywords of that call, such as `method` or `rngs`.

    Returns:
        `(module, variables)`. The parameters are the same float ones. Any static scales are in the
        collection "batch_stats", and a call trains them if that is mutable.
    """
    module = _as_written(module)
    recipes: dict[str, Recipe] = {}

    def plan(sites: Sequence[Site]) -> list[Any]:
        known = [name for name, layer in layers.items() if _can_round(layer)]
        recipes.update(recipes_of(sites, config, known))
        return [None] * len(sites)

    with _layers_called() as layers:
        quantize_model(module, variables, plan, *args, **kwargs)
    module = recast(module, _subclass(type(module), recipes))
    return module, _with_scales(module, variables, args, kwargs)


def pack_model(module: M, variables: Mapping[str, Any], *args: Any, **kwargs: Any) -> tuple[M, Any]:
    """Packs each layer that trained in low precision, so that it gives what it gave in evaluation.

    Args:
        module: From `prepare_model`, or one that is written with `TrainableDense`.
        variables: The trained ones, with their "batch_stats".
        *args: What `apply` takes after the variables. The call is traced, and not run.
        **kwargs: The keywords of that call; and `implementation` and `precision`, as in
            `jquant.linen.quantize_model`.

    Returns:
        `(module, variables)`, as `jquant.linen.quantize_model` gives them.
    """
    stats = traverse_util.flatten_dict(variables.get(_STATS, {}))
    states = {
        trees.dotted(path[:-1]): Tracked(*(stats.pop((*path[:-1], f)) for f in Tracked._fields))
        for path in [path for path in stats if path[-1] == Tracked._fields[0]]
    }
    variables = {name: each for name, each in variables.items() if name != _STATS}
    variables |= {_STATS: traverse_util.unflatten_dict(stats)} if stats else {}

    def pack(sites: Sequence[Site]) -> list[Any]:
        own = {
            name: each.scheme for name, each in layers.items() if isinstance(each, TrainableDense)
        }
        return pack_trained(getattr(module, "_recipes", {}) | own, states, sites)

    with _layers_called() as layers:
        return quantize_model(_as_written(module), variables, pack, *args, **kwargs)


def _as_written(module: M) -> M:
    return recast(module, type(module).__mro__[hasattr(module, "_recipes")])


def _can_round(layer: nn.Module) -> bool:
    return is_plain(layer, promote_dtype)


@contextlib.contextmanager
def _layers_called() -> Iterator[dict[str, nn.Module]]:
    layers = {}

    def note(call: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
        if context.orig_method.func in _METHODS:
            layers[trees.dotted(context.module.path)] = context.module
        return call(*args, **kwargs)

    with nn.intercept_methods(note):
        yield layers


def _subclass(cls: Any, recipes: Mapping[str, Recipe]) -> type:
    def hook(call: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
        layer = context.module
        known = context.orig_method.func in _METHODS and not isinstance(layer, TrainableDense)
        recipe = recipes.get(trees.dotted(layer.path)) if known else None
        with _rounding(layer, recipe) if recipe else contextlib.nullcontext():
            return call(*args, **kwargs)

    def hooked(method: Callable[..., Any]) -> Any:
        def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            with nn.intercept_methods(hook):
                return method(self, *args, **kwargs)

        return nn.nowrap(call)

    @nn.nowrap
    def bind(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        raise ValueError("A prepared model rounds only within `apply`. Call that, not `bind`.")

    members = {name: hooked(getattr(cls, name)) for name in ("apply", "init_with_output")}
    subclass: Any = type(cls.__name__, (cls,), members | dict(bind=bind, __module__=cls.__module__))
    subclass._recipes = recipes
    return subclass


def _with_scales(module: nn.Module, variables: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The variables, with a first state for each layer that has none."""
    options = {"rngs": jax.random.key(0), **kwargs, "mutable": nn.DenyList("params")}
    shapes = jax.eval_shape(lambda given: module.apply(given, *args, **options)[1], variables)
    stats = {
        path: getattr(Tracked.initial(like.shape), path[-1])
        for path, like in traverse_util.flatten_dict(shapes.get(_STATS, {})).items()
        if path[-1] in Tracked._fields
    } | traverse_util.flatten_dict(variables.get(_STATS, {}))
    return {**variables, _STATS: traverse_util.unflatten_dict(stats)} if stats else variables


@contextlib.contextmanager
def _rounding(layer: nn.Module, recipe: Recipe) -> Iterator[None]:
    """Fills one of the layer's own hooks, for the length of a call."""
    name, hook = "dot_general", functools.partial(_dot_general, layer, recipe)
    if isinstance(layer, nn.Embed):
        name, hook = "promote_dtype", functools.partial(_promote_table, recipe)
    usual = getattr(layer, name)
    object.__setattr__(layer, name, hook)
    try:
        yield
    finally:
        object.__setattr__(layer, name, usual)


def _dot_general(layer: nn.Module, recipe: Recipe, *args: Any, **options: Any) -> jax.Array:
    def scale_for(x: jax.Array) -> jax.Array:
        mutable = layer.is_mutable_collection(_STATS)
        if not (mutable or layer.has_variable(_STATS, Tracked._fields[0])):
            raise ValueError(
                f"{trees.dotted(layer.path) or 'The layer'} keeps the scale of its inputs in "
                f"{_STATS!r}. Pass that collection to `apply`, and list it in any scan or vmap."
            )
        first = Tracked.initial()._asdict()
        old = Tracked(*(layer.get_variable(_STATS, name, first[name]) for name in first))
        scale, new = rounding.track(recipe, x, old, mutable and not layer.is_initializing())
        for name, value in new._asdict().items() if mutable else ():
            layer.put_variable(_STATS, name, value)
        return scale

    return rounding.dot_general(recipe, scale_for, *args, **options)


def _promote_table(recipe: Recipe, *arrays: jax.Array, **options: Any) -> Any:
    return promote_dtype(*arrays[:-1], rounding.rounded_table(recipe, arrays[-1]), **options)
