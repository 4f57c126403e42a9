"""Names for the leaves of a tree of parameters, in linen's and NNX's shapes alike.

`flax.nnx` reads JAX's private names, so some pairs of their releases cannot import it. Code that
also serves linen imports it only once `is_nnx` has found one of its objects.
"""

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from jquant.array.quant_array import is_packed

Keys = tuple[Any, ...]


class Offloaded:
    """Stands in a tree for an array that is kept elsewhere."""

    shape: tuple[int, ...]
    dtype: np.dtype


def is_offloaded(node: object) -> bool:
    return isinstance(node, Offloaded)


def offloaded_leaves(tree: Any) -> list[Any]:
    return list(filter(is_offloaded, jax.tree.leaves(tree, is_leaf=is_offloaded)))


def offloaded_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in offloaded_leaves(tree))


def is_nnx(node: object, kind: str = "Module") -> bool:
    """Whether it is of that class of `flax.nnx`. Nothing is, until someone has imported NNX."""
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), kind, ()))


def as_tree(tree_or_model: Any) -> Any:
    if not is_nnx(tree_or_model):
        return tree_or_model
    from flax import nnx

    return nnx.state(tree_or_model)


def map_state(change: Callable[[Any], Any], model: Any, copy: bool = False) -> Any:
    """A new NNX model, whose state is `change` of this one's."""
    from flax import nnx

    definition, state = nnx.split(model)
    return nnx.merge(definition, change(state), copy=copy)


def flatten(tree: Any) -> tuple[list[tuple[Keys, Any]], Any]:
    """Each leaf with its keys, and the tree's structure. A QuantArray is one leaf."""
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=_is_weight)
    return [(_keys(path), leaf) for path, leaf in leaves], structure


def dotted(keys: Iterable[Any]) -> str:
    return ".".join(map(str, keys))


def layer_name(keys: Keys) -> str:
    """The module path of a parameter, with no collection or leaf."""
    return dotted(in_params(keys)[:-1])


def in_params(keys: Keys) -> Keys:
    """A path without linen's collection."""
    return keys[1:] if keys[:1] == ("params",) else keys


def plain_key(key: Any) -> Any:
    if isinstance(key, DictKey):
        return key.key
    return key.idx if isinstance(key, SequenceKey) else getattr(key, "name", str(key))


def is_box(path: Keys) -> bool:
    """Whether a path ends inside one of Flax's wrappers, `nnx.Variable` or `nn.Partitioned`."""
    return path[-1:] == (GetAttrKey("value"),)


def _is_weight(node: object) -> bool:
    return is_packed(node) or is_offloaded(node)


def _keys(path: Keys) -> Keys:
    return tuple(map(plain_key, path[:-1] if is_box(path) else path))
