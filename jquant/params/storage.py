"""`save` and `load`, for trees and NNX models."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import from_plain, is_packed, to_plain, trees
from jquant.array.sharding import placement
from jquant.checkpoint import changes
from jquant.checkpoint.reader import Checkpoint, Tensor
from jquant.checkpoint.writer import write_checkpoint
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme
from jquant.params import hosts, sharded_reading
from jquant.params.shard import map_placed, placed_leaf
from jquant.utils import limits
from jquant.utils.errors import briefly, naming, suggest
from jquant.utils.forks import check_not_forked


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Saves a tree of packed and float arrays, or an NNX model's state.

    Args:
        path: Becomes a folder, or one file if it ends in `.safetensors`. An older checkpoint there
            is replaced whole or not at all.
        tree: Any tree, or an NNX model. Its leaves may also be random keys, numbers, strings and
            None. A function is stored as None, and `load` takes it from `like`. An array that is
            in it twice is stored once.

    Examples:
        >>> jquant.save("checkpoint", {"kernel": jquant.quantize(jnp.eye(64), "int8"), "step": 7})
        >>> jquant.load("checkpoint")
        {'kernel': QuantArray(int8-g32-sym, float32[64, 64]), 'step': 7}
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"`save` takes the path first, not {briefly(path)}: save(path, tree).")
    save_with(path, tree, {})


def save_with(path: str | os.PathLike[str], tree: Any, files: Mapping[str, bytes]) -> None:
    """As `save`, with files to go into the folder."""
    arrays: dict[int, tuple[str, Any]] = {}
    outline = _outline(trees.as_tree(tree), (), arrays)
    tensors = ((name, to_tensor(name, array)) for name, array in arrays.values())
    write = functools.partial(write_checkpoint, path, files=files, tree=outline)
    hosts.save(write, tensors, list(arrays.values()))


def load(path: str | os.PathLike[str], *, like: Any = None, sharding: Any = None) -> Any:
    """Loads what `save` wrote. A model's folder gives a flat dict, by `state_dict` names.

    Args:
        path: A checkpoint's folder or file.
        like: An NNX model or any tree, with the same layers. The result is a new one of its kind.
            Without it, classes other than list and tuple come back as dicts.
        sharding: As in `jquant.shard`; by default, as the arrays of `like` are split. Each process
            reads only what its own devices hold.

    Returns:
        The tree or the model, with its packed weights still packed.

    Examples:
        >>> weights = {"kernel": jquant.quantize(jnp.eye(64), "int8")}
        >>> jquant.save("weights.safetensors", weights)
        >>> jquant.load("weights.safetensors", like=weights)
        {'kernel': QuantArray(int8-g32-sym, float32[64, 64])}
    """
    check_not_forked()
    if trees.is_nnx(like):
        return trees.map_state(lambda state: load(path, like=state, sharding=sharding), like)
    with changes.unchanged(path):
        return _load(Checkpoint(path), like, _shardings_of(like) if sharding is None else sharding)


def _load(checkpoint: Checkpoint, like: Any, sharding: Any) -> Any:
    if static := [
        layer for layer, note in checkpoint.activations.items() if set(note) - {"rounding"}
    ]:
        warnings.warn(
            f"{checkpoint.path} also has static scales for activations, as for {static[0]!r:.200}, "
            "which this tree leaves out. load_model(..., activations=True) applies them.",
            stacklevel=3,
        )
    if sharding is None:
        return _read_tree(checkpoint, lambda name: from_tensor(checkpoint[name]), like)

    def place(leaf: Any, sharding: jax.NamedSharding | None) -> Any:
        if not isinstance(leaf, _Unread):
            return placed_leaf(leaf, sharding)
        if sharding is None:
            return from_tensor(checkpoint[leaf.name])
        return sharded_reading.read_sharded(
            sharded_reading.source_of(checkpoint, leaf.name), sharding
        )

    tree = _read_tree(checkpoint, functools.partial(_unread, checkpoint), like)
    return map_placed(place, tree, sharding)


@dataclasses.dataclass(frozen=True)
class _Unread:
    """Stands for a tensor until its place on a mesh is known."""

    name: str
    shape: tuple[int, ...]
    scheme: Scheme | None


def _unread(checkpoint: Checkpoint, name: str) -> Any:
    source = sharded_reading.source_of(checkpoint, name)
    # The data of random keys is needed at once, and 64-bit values stay on the host.
    if source.dtype == np.uint32 or not _fits_jax(source.dtype):
        return from_tensor(checkpoint[name])
    return _Unread(name, source.shape, source.scheme)


def _shardings_of(like: Any) -> Any:
    found = {
        trees.dotted(keys): placement.sharding_of(leaf) for keys, leaf in trees.flatten(like)[0]
    }
    if (first := next(filter(None, found.values()), None)) is None:
        return None
    return lambda name, _: found[name] or jax.NamedSharding(first.mesh, jax.P())


def _read_tree(checkpoint: Checkpoint, read: Callable[[str], Any], like: Any) -> Any:
    read = functools.cache(read)
    if checkpoint.tree is None:
        tree = {name: read(name) for name in checkpoint}
    else:
        tree = _rebuild_checked(checkpoint, read)
    if like is None:
        return tree
    with naming(checkpoint.path):
        return _restore(tree, like)


def to_tensor(name: str, array: Any) -> Tensor:
    with naming(name):
        return to_plain(array) if is_packed(array) else np.asarray(placement.all_gather(array))


def from_tensor(tensor: Tensor) -> Any:
    if isinstance(tensor, PlainTensor):
        return from_plain(tensor)
    return jnp.asarray(tensor) if _fits_jax(tensor.dtype) else tensor


def _fits_jax(dtype: np.dtype) -> bool:
    """JAX would narrow 64-bit values without a word."""
    return jax.dtypes.canonicalize_dtype(dtype) == dtype


def _outline(node: Any, keys: trees.Keys, arrays: dict[int, tuple[str, Any]]) -> Any:
    """The tree as JSON. Each array goes into `arrays`, and leaves its name behind."""
    if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
        data = _outline(jax.random.key_data(node), keys, arrays)
        return {"key": [str(jax.random.key_impl(node)), data]}
    if is_packed(node) or isinstance(node, jax.Array | np.ndarray | np.generic):
        return arrays.setdefault(id(node), (trees.dotted(keys) or "weight", node))[0]
    if node is None or isinstance(node, bool | int | float | str):
        return {"value": node}
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if children and not children[0][0]:
        if callable(node):
            return {"value": None}  # Code, as an Equinox model's activation is. `like` has it.
        raise ValueError(f"Cannot save {trees.dotted(keys)!r}, a {type(node).__name__}.")
    if len(keys) >= limits.TREE_DEPTH:
        raise ValueError(f"Cannot save a tree that is over {limits.TREE_DEPTH} levels deep.")
    if len(children) == 1 and trees.is_box(children[0][0]):
        return _outline(children[0][1], keys, arrays)
    named = [(trees.plain_key(path[0]), child) for path, child in children]
    pairs = [(key, _outline(child, (*keys, key), arrays)) for key, child in named]
    if type(node) in (list, tuple):
        return {type(node).__name__: [child for _, child in pairs]}
    if not all(isinstance(key, str | int) for key, _ in pairs):
        raise ValueError(f"Cannot save {trees.dotted(keys)!r}: keys must be strings or integers.")
    return {"dict": pairs}


def _rebuild_checked(checkpoint: Checkpoint, read: Callable[[str], Any]) -> Any:
    def rebuild(outline: Any) -> Any:
        match outline:
            case str(name) if name in checkpoint:
                return read(name)
            case str(name):
                raise ValueError(f"{checkpoint.path} lacks the tensor {name!r}; it is incomplete.")
            case {"value": value}:
                return value
            case {"key": [str(generator), data]}:
                key_data = rebuild(data)
                with contextlib.suppress(TypeError, ValueError, AttributeError):
                    return jax.random.wrap_key_data(key_data, impl=generator)
            case {"list": [*children]}:
                return list(map(rebuild, children))
            case {"tuple": [*children]}:
                return tuple(map(rebuild, children))
            case {"dict": [*pairs]} if all(map(_is_pair, pairs)):
                return {key: rebuild(child) for key, child in pairs}
        raise ValueError(f"{checkpoint.path} has a damaged tree: {outline!r:.80}.")

    return rebuild(checkpoint.tree)


def _is_pair(pair: object) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str | int)


def _restore(tree: Any, like: Any) -> Any:
    saved = {_place(keys): leaf for keys, leaf in trees.flatten(tree)[0]}
    leaves, structure = trees.flatten(like)
    wanted = {_place(keys): leaf for keys, leaf in leaves}
    saved |= {name: leaf for name, leaf in wanted.items() if callable(leaf)}
    for name, leaf in wanted.items():
        if name not in saved:
            raise ValueError(f"the checkpoint has no {name!r}.{suggest(name, saved)}")
        if _describe(saved[name]) != _describe(leaf):
            raise ValueError(
                f"{name} is {_describe(saved[name])} in the checkpoint, but {_describe(leaf)} in "
                "the model. Build that layer as it was when saved."
            )
    if extra := sorted(saved.keys() - wanted.keys()):
        raise ValueError(f"the model has no place for the checkpoint's {', '.join(extra[:5])}.")
    return structure.unflatten(saved[name] for name in wanted)


def _place(keys: trees.Keys) -> str:
    """A leaf's name. `flatten` drops a last attribute `value`, which a file keeps as a key."""
    return trees.dotted(keys[:-1] if keys[-1:] == ("value",) else keys)


def _describe(leaf: Any) -> str:
    return f"{getattr(leaf, 'scheme', None) or 'not packed'}, of shape {np.shape(leaf)}"
