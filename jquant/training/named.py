"""A tree's leaves by dotted name, which is the same however Flax has wrapped them."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jquant.array import is_packed, trees


def leaves(tree: Any) -> dict[str, Any]:
    """Each leaf, in order. A QuantArray is one."""
    return {_name(keys): leaf for keys, leaf in trees.flatten(trees.as_tree(tree))[0]}


def floats(tree: Any) -> dict[str, Any]:
    return {name: leaf for name, leaf in leaves(tree).items() if is_float(leaf)}


def replace(tree: Any, new: Mapping[str, Any]) -> Any:
    """The tree, with the leaves of these names changed."""
    pairs, structure = trees.flatten(tree)
    return structure.unflatten(new.get(_name(keys), leaf) for keys, leaf in pairs)


def is_float(leaf: Any) -> bool:
    return not is_packed(leaf) and jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.floating)


def _name(keys: trees.Keys) -> str:
    return trees.dotted(keys[1:] if keys[:1] == ("params",) and keys[1:] else keys)
