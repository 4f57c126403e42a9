"""What preparing and packing a model share between linen and NNX."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jquant.array import QuantArray, is_packed
from jquant.array.ops.decode import dequantize
from jquant.config.config import ConfigLike
from jquant.config.recipe import Recipe, recipe_for, training_config
from jquant.quantizer.tree import Site, quantize_tree, schemes_of
from jquant.training import named, rounding
from jquant.training.fake import passing_through
from jquant.training.rounding import Tracked
from jquant.utils.errors import naming


def straight_through(params: Any, config: ConfigLike, *, key: jax.Array | None = None) -> Any:
    """Rounds float parameters as packing them would, and passes their derivatives through.

    Call it inside the loss, to train any model toward any scheme.

    Args:
        params: A tree of parameters, as `quantize_tree` takes.
        config: A `QuantConfig`, a scheme, a dict or a path. It must not round activations.
        key: Seeds stochastic rounding.

    Returns:
        The float tree that `quantize_tree(params, config)` stands for, with `params`' derivatives.
    """
    floats, new = named.floats(params), {}
    for name, q in named.leaves(quantize_tree(params, config, key=key)).items():
        if name in floats and is_packed(q):
            if q.spec.activations and q.spec.activations.format:
                raise ValueError(
                    f"The config rounds the inputs of {name}, which only a layer can do. Use "
                    "prepare_model."
                )
            new[name] = passing_through(floats[name], dequantize(q, floats[name].dtype))
    return named.replace(params, new)


def recipes_of(
    sites: Sequence[Site], config: ConfigLike, known: Collection[str]
) -> dict[str, Recipe]:
    """The recipe of each site that the config quantizes, if it is of a `known` layer."""
    config = training_config(config)
    schemes = {s.identity: scheme for s, scheme in schemes_of(sites, config)}
    chosen = [site for site in sites if site.identity in schemes]
    if packed := [site.name for site in chosen if is_packed(site.weight)]:
        raise ValueError(f"{packed[0]} is packed already. Start from the float model.")
    if others := [site.name for site in chosen if site.name not in known]:
        warnings.warn(
            f"{', '.join(others)} will train in float, and stay so: only Flax's own dense layers "
            "and embeddings, with no custom hooks, can round as they train.",
            stacklevel=2,
        )
    kinds = {site.identity: "embedding" for site in chosen if site.kind == "embedding"}
    return {
        site.name: recipe_for(config, schemes[site.identity], kinds.get(site.identity, "linear"))
        for site in chosen
        if site.name in known
    }


def pack_trained(
    recipes: Mapping[str, Recipe], states: Mapping[str, Tracked], sites: Sequence[Site]
) -> list[QuantArray | None]:
    """A `Packer`, given each trained layer's recipe and state."""
    if not recipes:
        raise ValueError("No layer of the model trains in low precision. Use prepare_model first.")
    packed = {site.identity: site.weight for site in sites if is_packed(site.weight)}
    for site in sites:
        if site.name in recipes:
            with naming(site.name):
                packed[site.identity] = _pack(site, recipes[site.name], states.get(site.name))
    return [packed.get(site.identity) for site in sites]


def _pack(site: Site, recipe: Recipe, state: Tracked | None) -> QuantArray:
    w, scale = site.view.matrices(site.weight), None
    if not jnp.isfinite(w).all():
        raise ValueError("its weight holds NaN or infinity, so training has diverged.")
    if site.kind == "embedding":
        return rounding.packed(recipe, w.mT).T
    if recipe.activations.is_static:
        if state is None or not (state.batches > 0).all():
            raise ValueError("it has seen no training batch, so its inputs have no scale yet.")
        scale = jnp.expand_dims(state.input_scale, range(state.batches.ndim, w.ndim - 2))
    return rounding.packed(recipe, w, scale)
