"""Quantizes the layers in a tree of parameters, or those that a framework found in a model."""

import functools
import warnings
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jquant.array import QuantArray, input_parts, is_packed, matrix_size, trees, with_spec
from jquant.array.views import View
from jquant.config.assign import Layer, assign
from jquant.config.config import ConfigLike, QuantConfig, as_config, rule_for
from jquant.config.rules import canonical
from jquant.formats.activations import NO_CACHE, Activations
from jquant.formats.scheme import Scheme
from jquant.quantizer.foreign.methods import stored_for
from jquant.quantizer.inputs import Inputs, quantize_with_inputs
from jquant.quantizer.quantize import quantize
from jquant.utils.errors import naming
from jquant.utils.forks import check_not_forked

CONVOLUTION_KERNEL = "a convolution's kernel"


class Site(NamedTuple):
    """A place where a model holds a weight.

    Attributes:
        name: The layer's dotted name.
        kind: `"linear"` or `"embedding"`.
        weight: Float or packed.
        identity: Is the same for sites that are tied.
        view: How it is packed.
        spared: Why it stays float unless a rule names it, if it does.
    """

    name: str
    kind: str
    weight: Any
    identity: Hashable
    view: View
    spared: str | None = None


# Stands for a config, where training has fixed each weight's codes already.
Packer = Callable[[Sequence[Site]], list[QuantArray | None]]


def quantize_tree(
    variables: Any,
    config: ConfigLike | Packer,
    *,
    key: jax.Array | None = None,
    donate: bool = False,
) -> Any:
    """Packs each `kernel` and `embedding` in a tree, for a model written with Quant layers.

    Leading axes are stacks, as `scan` makes them. A kernel with four or more axes is taken for a
    convolution and stays float, unless a rule names it. An array that is in the tree twice is
    packed once.

    Args:
        variables: Linen variables or parameters, or an NNX state.
        config: A `QuantConfig`, a scheme, a dict, a path, or the result of `training.moq_grids`.
        key: Seeds stochastic rounding; by default the layers' names alone do.
        donate: Frees each float weight once it is packed, which leaves `variables` unusable.

    Returns:
        A tree of the same structure, with a `QuantArray` for each weight that the config packs.

    Examples:
        >>> params = {"dense": {"kernel": jnp.eye(64), "bias": jnp.zeros(64)}}
        >>> jquant.quantize_tree(params, "int8")["dense"]["kernel"]
        QuantArray(int8-g32-sym, float32[64, 64])
    """
    leaves, structure = trees.flatten(variables)
    sites = {}
    for index, (keys, leaf) in enumerate(leaves):
        if keys[-1:] in [("kernel",), ("embedding",)] and getattr(leaf, "ndim", 0) >= 2:
            kind, axis = ("linear", -2) if keys[-1] == "kernel" else ("embedding", -1)
            place = View.plain(leaf.shape, axis), CONVOLUTION_KERNEL if leaf.ndim > 3 else None
            sites[index] = Site(trees.layer_name(keys), kind, leaf, (id(leaf), kind), *place)
    packed = dict(zip(sites, pack_sites(list(sites.values()), config, key, donate), strict=True))
    return structure.unflatten(packed.get(i) or leaf for i, (_, leaf) in enumerate(leaves))


def pack_sites(
    sites: Sequence[Site], config: ConfigLike | Packer | None, key: jax.Array | None, donate: bool
) -> list[QuantArray | None]:
    """Each site's packed weight, or None where it stays float. The smallest is packed first."""
    check_not_forked()
    if callable(config):
        # Nothing is freed until all is packed, as trained weights that are refused must survive.
        results = config(sites)
        done = {s.identity: q for s, q in zip(sites, results, strict=True) if q is not None}
        for site in sites if donate else ():
            _free(site.weight, sites, done)
        return results
    packed = {site.identity: site.weight for site in sites if is_packed(site.weight)}
    todo = [] if config is None else schemes_of(sites, as_config(config))
    for site, scheme in todo:
        if scheme.activations is not None and not is_packed(site.weight):
            with naming(site.name):
                scheme.activations.check_without_data()  # Raises before any weight is donated.
    for site, scheme in sorted(todo, key=lambda pair: pair[0].weight.size):
        packed[site.identity] = _pack(site, scheme, key)
        if donate:
            _free(site.weight, sites, packed)
    return [packed.get(site.identity) for site in sites]


def quantize_layer(
    name: str,
    weight: Any,
    scheme: Scheme,
    axis: int,
    key: jax.Array | None = None,
    inputs: Inputs | None = None,
) -> QuantArray:
    """`quantize`, with errors that name the layer. A weight packed that way already is kept."""
    check_not_forked()
    with naming(name):
        if is_packed(weight) and weight.scheme == stored_for(scheme, *matrix_size(weight)):
            return with_activations(weight, scheme.activations)
        if scheme.rounding == "stochastic":
            key = jax.random.fold_in(jax.random.key(0) if key is None else key, _hash(name))
        pack = functools.partial(quantize, key=key if scheme.rounding == "stochastic" else None)
        if (scheme.activations is None and inputs is None) or is_packed(weight):
            return pack(weight, scheme, axis=axis)
        return quantize_with_inputs(jnp.asarray(weight), scheme, axis == -1, pack, inputs)


def with_activations(q: QuantArray, how: Activations | None) -> QuantArray:
    """A weight that is packed already, with the activations that a scheme asks for."""
    if how is None:
        return q
    return with_spec(q, activations=how.for_packed(q.spec.activations, bool(input_parts(q))))


def schemes_of(sites: Sequence[Site], config: QuantConfig) -> list[tuple[Site, Scheme]]:
    """What to pack, and how. Of tied sites, an embedding or else the first stands for all."""
    owners: dict[Hashable, Site] = {}
    layers = []
    for site in sorted(sites, key=lambda site: site.kind != "embedding"):
        rule = rule_for(config, site.name, site.kind) if site.spared else None
        if not site.spared or (rule and rule.syntax == "glob" and not rule.is_catch_all):
            owner = owners.setdefault(site.identity, site)
            count = site.view.packed_shape[0] if site.view.stack else 1
            tied_to = None if owner is site else owner.name
            layers.append(Layer(site.name, site.kind, tied_to, count))
    if sites and not layers:
        raise ValueError(
            f"The only matrices are {[site.name for site in sites]!r:.200}, and the first is "
            f"{sites[0].spared}. To quantize one, name it in a rule."
        )
    if not layers:
        raise ValueError("The tree has no matrix named 'kernel' or 'embedding' to quantize.")
    if config._kv_cache is not None:
        warnings.warn(NO_CACHE, stacklevel=2)
    schemes = assign(config, layers)
    return [(site, scheme) for site in owners.values() if (scheme := schemes[site.name])]


def _pack(site: Site, scheme: Scheme, key: jax.Array | None) -> QuantArray:
    weight = site.weight if is_packed(site.weight) else site.view.matrices(site.weight)
    return quantize_layer(site.name, weight, scheme, site.view.axis, key)


def _free(weight: Any, sites: Sequence[Site], packed: Mapping[Hashable, QuantArray]) -> None:
    """Deletes a float weight, if every site that holds it has been packed."""
    users = [site.identity for site in sites if site.weight is weight]
    deletable = isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer)
    if deletable and all(user in packed for user in users):
        jax.block_until_ready([packed[user] for user in users])
        weight.delete()


def _hash(name: str) -> int:
    """The same for each framework's spelling of a layer, so that all draw the same codes."""
    return zlib.crc32(canonical(name).removesuffix(".weight").encode()) >> 1
