"""Quantizes the layers in a tree of parameters."""

import math
import zlib
from typing import Any

import jax

from jquant import trees
from jquant.array import QuantArray, is_packed, matrix_size
from jquant.config.assign import Layer, assign
from jquant.config.config import ConfigLike, as_config, rule_for
from jquant.errors import naming
from jquant.quantizer.foreign import stored_for
from jquant.quantizer.quantize import quantize
from jquant.scheme import Scheme

# The kind of layer that owns each of Flax's parameters, and the axis that it contracts.
_KINDS = {"kernel": "linear", "embedding": "embedding"}
_AXES = {"linear": -2, "embedding": -1}


def quantize_tree(variables: Any, config: ConfigLike, *, key: jax.Array | None = None) -> Any:
    """Packs each `kernel` and `embedding` in a tree, for a model written with Quant layers.

    Leading axes are stacks, as `scan` makes them. A kernel with four or more axes is taken for a
    convolution and stays float, unless a rule names it. An array that is in the tree twice is
    packed once.

    Args:
        variables: Linen variables or parameters, or an NNX state.
        config: A `QuantConfig`, a scheme, a dict or a path.
        key: Seeds stochastic rounding; by default the layers' names alone do.
    """
    config = as_config(config)
    leaves, structure = trees.flatten(variables)
    layers: dict[int, Layer] = {}
    owners: dict[tuple[int, str], str] = {}
    for index, (keys, leaf) in enumerate(leaves):
        kind, name = _KINDS.get(keys[-1]) if keys else None, trees.layer_name(keys)
        if kind is None or getattr(leaf, "ndim", 0) < 2:
            continue
        if leaf.ndim < 4 or ((rule := rule_for(config, name, kind)) and not rule.is_catch_all):
            owner = owners.setdefault((id(leaf), kind), name)
            layers[index] = Layer(name, kind, None if owner == name else owner, _stack(leaf))
    if not layers:
        raise ValueError("The tree has no matrix named 'kernel' or 'embedding' to quantize.")

    schemes, results = assign(config, list(layers.values())), [leaf for _, leaf in leaves]
    packed: dict[tuple[int, str], QuantArray] = {}
    for index, layer in layers.items():
        weight, scheme = results[index], schemes[layer.name]
        if scheme is not None:
            if (id(weight), layer.kind) not in packed:
                axis = _AXES[layer.kind]
                packed[id(weight), layer.kind] = quantize_layer(
                    layer.name, weight, scheme, axis, key
                )
            results[index] = packed[id(weight), layer.kind]
    return structure.unflatten(results)


def quantize_layer(
    name: str, weight: Any, scheme: Scheme, axis: int, key: jax.Array | None = None
) -> QuantArray:
    """`quantize`, with errors that name the layer. A weight packed that way already is kept."""
    with naming(name):
        if is_packed(weight) and weight.scheme == stored_for(scheme, *matrix_size(weight)):
            return weight
        if scheme.rounding == "stochastic":
            key = jax.random.key(0) if key is None else key
            return quantize(weight, scheme, axis=axis, key=jax.random.fold_in(key, _hash(name)))
        return quantize(weight, scheme, axis=axis)


def _stack(leaf: Any) -> int:
    return math.prod(leaf.shape[:-2][:1])


def _hash(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1
