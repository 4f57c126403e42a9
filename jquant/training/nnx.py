"""Training in low precision, for `flax.nnx`.

Static scales are `nnx.BatchStat`s. Calls train them until `model.eval()`.
"""

import jquant.nnx  # noqa: F401  # First, as it explains a flax.nnx that does not import.

# isort: split
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jquant.array import trees
from jquant.config.config import ConfigLike
from jquant.config.recipe import Recipe, lone_recipe
from jquant.nnx.convert import quantize_model
from jquant.nnx.known import is_stock
from jquant.nnx.layers import placed
from jquant.quantizer.tree import Site
from jquant.training import rounding
from jquant.training.rounding import Tracked
from jquant.training.sites import pack_trained, recipes_of
from jquant.transform.flax_layers import refuse_dot_general

__all__ = ["TrainableLinear", "pack_model", "prepare_model"]

M = TypeVar("M", bound=nnx.Module)


class TrainableLinear(nnx.Linear):
    """`nnx.Linear` with a float kernel that it rounds at each call.

    Args:
        in_features, out_features: The sizes of the last axis of the input, and of the output.
        scheme: `"a8w8linear"`, `"a8w4linear"`, `"fp8linear"`, any scheme, or a config with one.
        **rest: The other keywords of `nnx.Linear`, of which `rngs` is required. A `dot_general` of
            your own is refused.
    """

    def __init__(
        self, in_features: int, out_features: int, *, scheme: ConfigLike = "a8w8linear", **rest: Any
    ) -> None:
        super().__init__(in_features, out_features, **rest)
        refuse_dot_general(self.dot_general)
        _hook(self, lone_recipe(scheme), ())


def prepare_model(model: M, config: ConfigLike) -> M:
    """Makes a float model's `Linear`, `LinearGeneral`, attention and `Embed` round as they train.

    Args:
        model: An `nnx.Module` with float weights.
        config: `"a8w8linear"`, `"a8w4linear"`, `"fp8linear"`, or any scheme or config.

    Returns:
        A copy of the model, with the same float parameters. Any static scales are
        `nnx.BatchStat`s, which calls train until `model.eval()`.
    """

    def plan(sites: Sequence[Site]) -> list[Any]:
        layers = dict(_layers(prepared))
        known = [name for name, layer in layers.items() if is_stock(layer)]
        stacks = {site.name: site.weight.shape[: len(site.view.stack)] for site in sites}
        for name, recipe in recipes_of(sites, config, known).items():
            _hook(layers[name], recipe, stacks[name])
        return [None] * len(sites)

    prepared = nnx.clone(model, graph=True)
    quantize_model(model, plan)
    return prepared


def pack_model(model: M, **options: Any) -> M:
    """Packs each layer that trained in low precision, so that it gives what it gave in evaluation.

    Args:
        model: From `prepare_model`, or one that is written with `TrainableLinear`.
        **options: `implementation` and `precision`, as in `jquant.nnx.quantize_model`.

    Returns:
        A packed copy of the model, as `jquant.nnx.quantize_model` gives one.
    """
    model, recipes = nnx.clone(model, graph=True), {}
    states: dict[str, Tracked] = {}
    for name, layer in _layers(model):
        attribute, usual = _slot(layer)
        if isinstance(hook := getattr(layer, attribute), _Hook):
            recipes[name] = hook.recipe
            states |= {name: hook.state()} if hook.recipe.activations.is_static else {}
            setattr(layer, attribute, nnx.static(usual))
    return quantize_model(model, functools.partial(pack_trained, recipes, states), **options)


class _Hook(nnx.Module):
    """Stands where a layer has a function that can be replaced."""

    def __init__(self, recipe: Recipe, stack: tuple[int, ...]) -> None:
        self.recipe, self.use_running_average = recipe, False
        if recipe.activations.is_static:
            self.input_scale, self.batches = map(nnx.BatchStat, Tracked.initial(stack))

    def state(self) -> Tracked:
        return Tracked(self.input_scale[...], self.batches[...])

    def set_view(self, use_running_average: bool | None = None, **rest: Any) -> dict[str, Any]:
        if use_running_average is not None:
            self.use_running_average = use_running_average
        return rest


class _RoundingDot(_Hook):
    def __call__(self, *args: Any, out_sharding: Any = None, **options: Any) -> jax.Array:
        y = rounding.dot_general(self.recipe, self._scale_for, *args, **options)
        return placed(y, out_sharding)

    def _scale_for(self, x: jax.Array) -> jax.Array:
        scale, new = rounding.track(self.recipe, x, self.state(), not self.use_running_average)
        if not self.use_running_average:
            self.input_scale[...], self.batches[...] = new
        return scale


class _RoundingTable(_Hook):
    def __call__(self, arrays: tuple[jax.Array, ...], **options: Any) -> Any:
        table = rounding.rounded_table(self.recipe, arrays[-1])
        return promote_dtype((*arrays[:-1], table), **options)


def _layers(model: nnx.Module) -> Iterator[tuple[str, nnx.Module]]:
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.Linear | nnx.LinearGeneral | nnx.Embed):
            yield trees.dotted(path), layer


def _slot(layer: nnx.Module) -> tuple[str, Any]:
    """The attribute that a hook goes in, and what it holds otherwise."""
    if isinstance(layer, nnx.Embed):
        return "promote_dtype", promote_dtype
    return "dot_general", jax.lax.dot_general


def _hook(layer: nnx.Module, recipe: Recipe, stack: tuple[int, ...]) -> None:
    cls = _RoundingTable if isinstance(layer, nnx.Embed) else _RoundingDot
    setattr(layer, _slot(layer)[0], nnx.data(cls(recipe, stack)))
