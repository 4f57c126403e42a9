"""`shard`: puts a weight, a tree or an NNX model on a mesh."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jquant.array import is_packed, trees, with_spec
from jquant.array.sharding import placement
from jquant.array.views import View
from jquant.utils.errors import naming
from jquant.utils.forks import check_not_forked


def shard(tree: Any, sharding: Any) -> Any:
    """`jax.device_put` for packed weights, and for trees and NNX models that hold them.

    A spec follows the weight's `shape`, and any size splits. Works under `jit`, where an empty
    spec gathers a weight, still packed. An array that is in the tree twice stays one.

    Args:
        tree: A `QuantArray`, any tree, or an NNX model.
        sharding: A `NamedSharding`, or a `PartitionSpec` on the current mesh; a prefix of the tree
            that holds these; a function from an array's dotted name and its shape to one; or a
            `Mesh`, to follow Flax's partitioning annotations and replicate the rest.

    Returns:
        A weight, tree or model like the one given, with the same values, on the mesh.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("model",))
        >>> by_outputs = jax.NamedSharding(mesh, jax.P(None, "model"))
        >>> jquant.shard(jquant.quantize(jnp.eye(64), "int8"), by_outputs).shape
        (64, 64)
    """
    if trees.is_nnx(tree):
        return trees.map_state(lambda state: shard(state, sharding), tree)
    return map_placed(placed_leaf, tree, sharding)


def map_placed(place: Callable[[Any, Any], Any], tree: Any, sharding: Any) -> Any:
    """Replaces each leaf that has a shape by `place` of it and its sharding; a tied one once."""
    check_not_forked()
    named, structure = trees.flatten(tree)
    done: dict[int, Any] = {}
    for (keys, leaf), each in zip(named, _shardings(tree, sharding), strict=True):
        if id(leaf) not in done:
            with naming(trees.dotted(keys) or "jquant.shard"):
                done[id(leaf)] = place(leaf, _named(each)) if hasattr(leaf, "shape") else leaf
    return structure.unflatten(done[id(leaf)] for _, leaf in named)


def annotation(box: Any) -> PartitionSpec | None:
    """The spec that one of Flax's boxes asks for, after the rules for logical axes."""
    if isinstance(box, nn.LogicallyPartitioned):
        return nn.logical_to_mesh_axes(box.names, box.rules)
    if isinstance(box, nn.Partitioned):
        return PartitionSpec(*box.names)
    if trees.is_nnx(box, "Variable") and box.get_metadata().get("out_sharding"):
        from flax import nnx

        return nnx.get_partition_spec(box).get_raw_value()
    return None


def placed_leaf(leaf: Any, sharding: NamedSharding | None) -> Any:
    """64-bit NumPy arrays, which JAX would narrow, stay where they are."""
    if sharding is None or jax.dtypes.canonicalize_dtype(leaf.dtype, True) != leaf.dtype:
        return leaf
    if not is_packed(leaf):
        return placement.put(leaf, sharding.mesh, sharding.spec)
    if leaf.ndim < len(sharding.spec) <= len((view := View.of(leaf)).shape):
        # The spec of the float parameter that it is a reshape of.
        names = [*sharding.spec, *[None] * (len(view.shape) - len(sharding.spec))]
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*view.packed_names(names)))
    shards = placement.shards_for(leaf.shape, leaf.spec.transposed, sharding)
    return placement.placed(leaf, sharding.mesh, shards)


def annotated(weight: Any, box: Any, new: bool = False) -> Any:
    """A packed weight, placed as its box asks; unless it was placed before, or there is no mesh.

    Flax's own tools apply a spec to the parts, which a transposed weight holds the other way round.
    So that one is not moved at every call: it is split when it is `new`, and then used as it lies.
    """
    if not is_packed(weight) or weight.spec.shards or (spec := annotation(box)) is None:
        return weight
    own = box.mesh if isinstance(box, nn.Partitioned) else box.get_metadata().get("mesh")
    mesh = own or placement.current_mesh()
    if mesh.empty or jax.sharding.get_abstract_mesh().manual_axes:
        return weight
    if weight.spec.transposed and not new:
        return weight
    placed = placed_leaf(weight, NamedSharding(mesh, spec))
    plain = placed.nbytes == weight.nbytes and not any(placed.spec.padding)
    return with_spec(placed, shards=None) if weight.spec.transposed and plain else placed


def _shardings(tree: Any, sharding: Any) -> list[Any]:
    """One for each leaf."""
    if isinstance(sharding, Mesh | AbstractMesh):
        nodes = jax.tree.leaves(tree, is_leaf=lambda node: is_packed(node) or _is_box(node))
        pairs = [(NamedSharding(sharding, annotation(n) or PartitionSpec()), n) for n in nodes]
    elif callable(sharding):
        return [sharding(trees.dotted(k), np.shape(leaf)) for k, leaf in trees.flatten(tree)[0]]
    else:
        prefix: Any
        given, prefix = jax.tree.flatten(sharding, is_leaf=lambda node: node is None)
        pairs = list(zip(given, prefix.flatten_up_to(tree), strict=True))
    return [each for each, node in pairs for _ in jax.tree.leaves(node, is_leaf=is_packed)]


def _is_box(node: Any) -> bool:
    return isinstance(node, nn.Partitioned) or trees.is_nnx(node, "Variable")


def _named(sharding: Any) -> NamedSharding | None:
    if isinstance(sharding, PartitionSpec) and not (mesh := placement.current_mesh()).empty:
        return NamedSharding(mesh, sharding)
    if not isinstance(sharding, NamedSharding | None):
        raise ValueError(
            f"expected a jax.NamedSharding, not {sharding!r:.80}. A PartitionSpec does as well, "
            "inside jax.set_mesh."
        )
    return sharding
