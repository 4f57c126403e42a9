"""Names for the leaves of a tree of parameters, in linen's and NNX's shapes alike."""

from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from jquant.array import is_packed
from jquant.models.streaming import is_stored

Keys = tuple[Any, ...]


def as_tree(tree_or_model: Any) -> Any:
    return nnx.state(tree_or_model) if isinstance(tree_or_model, nnx.Module) else tree_or_model


def flatten(tree: Any) -> tuple[list[tuple[Keys, Any]], Any]:
    """Each leaf with its keys, and the tree's structure. A QuantArray is one leaf."""
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=_is_weight)
    return [(_keys(path), leaf) for path, leaf in leaves], structure


def dotted(keys: Iterable[Any]) -> str:
    return ".".join(map(str, keys))


def layer_name(keys: Keys) -> str:
    """The module path of a parameter, with no collection or leaf."""
    return dotted(keys[1:-1] if keys[:1] == ("params",) else keys[:-1])


def plain_key(key: Any) -> Any:
    if isinstance(key, DictKey):
        return key.key
    return key.idx if isinstance(key, SequenceKey) else getattr(key, "name", str(key))


def is_box(path: Keys) -> bool:
    """Whether a path ends inside one of Flax's wrappers, `nnx.Variable` or `nn.Partitioned`."""
    return path[-1:] == (GetAttrKey("value"),)


def _is_weight(node: object) -> bool:
    return is_packed(node) or is_stored(node)


def _keys(path: Keys) -> Keys:
    return tuple(map(plain_key, path[:-1] if is_box(path) else path))
