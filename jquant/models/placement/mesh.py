"""How a language model lies on a mesh, and what its layers do about that on each device.

Over the axis `model`, each device runs a narrower model: some of the heads, of the MLP or the
experts, and of the vocabulary. Over the storage axes, its weights are spread further, and gathered
as they are needed.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import lax
from jax.sharding import Mesh

from jquant.architectures.description import Architecture
from jquant.architectures.registry import family_of
from jquant.architectures.roles import ROLES
from jquant.array import is_packed, with_spec
from jquant.array.ops.decode import resolve_indices
from jquant.array.sharding import per_device, placement, resharding
from jquant.formats import cuts
from jquant.formats.cuts import INPUTS, OUTPUTS, SIDES, Axes, Cut
from jquant.utils.forks import check_not_forked

TENSOR, STORAGE, BATCH = "model", "fsdp", "data"
Keys = tuple[str, ...]
_MATRICES = ("kernel", "embedding")


def split_for(model: Architecture, mesh: Mesh | None, fully_sharded: bool) -> "Split | None":
    """With `fully_sharded`, every axis but `model` is for storage; or that one, if it is alone."""
    check_not_forked()  # A model that loads asks here first for its devices.
    if mesh is None and fully_sharded and jax.device_count() > 1:
        mesh = Mesh(jax.devices(), (STORAGE,))
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh is {mesh!r:.80}, but must be a Mesh. Make one with jax.make_mesh.")
    if not (fully_sharded or {TENSOR, STORAGE, BATCH} & set(mesh.axis_names)):
        raise ValueError(
            f"The mesh's axes are {mesh.axis_names}. Name one {TENSOR!r} to split the layers, "
            f"{STORAGE!r} to spread their storage, or {BATCH!r} to split only the batch."
        )
    axes = placement.split_axes(mesh, mesh.axis_names)
    others = tuple(axis for axis in axes if axis != TENSOR)
    storage = (others or axes) if fully_sharded else tuple(a for a in axes if a == STORAGE)
    tensor = tuple(axis for axis in axes if axis == TENSOR and axis not in storage)
    return Split(model, mesh, tensor, storage)


@dataclasses.dataclass(frozen=True)
class Split:
    """A whole model and its mesh. Axes that are not `tensor` split the batch, if it divides."""

    model: Architecture
    mesh: Mesh
    tensor: Axes
    storage: Axes

    @functools.cached_property
    def along(self) -> dict[str, Cut]:
        """The cut over `tensor` of each axis that a `Role` names, and of the heads."""
        model, count = self.model, placement.device_count(self.mesh, self.tensor)
        heads, kv_heads = _head_cuts(model, self.tensor, count)
        queries, keys = heads.scaled(model.depth), kv_heads.scaled(model.depth)
        mlp = cuts.evenly(self.tensor, count, model.mlp_width, INPUTS)
        experts = model.experts.count if model.experts else 1
        return {
            "heads": heads,
            "kv_heads": kv_heads,
            "queries": queries,
            "keys": keys,
            "qkv": cuts.end_to_end([queries, keys, keys]),
            "width": cuts.whole(model.width),
            "mlp": mlp,
            "gate_up": cuts.end_to_end([mlp, mlp]),
            "experts": cuts.in_steps(self.tensor, count, experts, -(-experts // count)),
            "vocabulary": cuts.evenly(self.tensor, count, model.vocabulary, OUTPUTS),
            "positions": cuts.evenly(self.tensor, count, model.context, OUTPUTS),
        }

    @property
    def narrow(self) -> Architecture:
        """The model that one device runs."""
        fields = dict(heads="heads", kv_heads="kv_heads", mlp_width="mlp", vocabulary="vocabulary")
        sizes: Any = {field: self.along[kind].length for field, kind in fields.items()}
        return dataclasses.replace(self.model, **sizes)

    def cuts(self, keys: Keys) -> list[Cut]:
        """Of each axis of a parameter; none if every device holds it whole."""
        role = ROLES[family_of(self.model).role_of(keys[:-1])]
        if role.kind in ("norm", "router", "sinks"):
            return []
        stack = [self.along["experts"]] * (role.kind == "experts")
        # A table is grouped along its features, so those count as its inputs.
        axes = role.axes[:-3:-1]
        sides = [cuts.whole(self.model.size(a)) if stack else self.along[a] for a in axes]
        if keys[-1] == "bias":
            return [] if role.axes[0] == "width" else [*stack, sides[OUTPUTS]]
        if self.storage:
            side = INPUTS if sides[OUTPUTS].axes else OUTPUTS
            count = placement.device_count(self.mesh, self.storage)
            sides[side] = cuts.evenly(self.storage, count, sides[side].size, side)
        return stack + sides[:: -1 if keys[-1] == "embedding" else 1]

    def whole(self, keys: Keys, param: Any) -> Any:
        """A float parameter without the padding and the copies that its shards have."""
        for axis, cut in enumerate(() if is_packed(param) else self.cuts(keys), -param.ndim):
            param = resharding.take(placement.all_gather(param), cuts.unshard_indices(cut), axis)
        return param

    def own(self, params: Mapping[str, Any], after: jax.Array) -> Any:
        """Parameters as the narrow model takes them. Any gather waits for `after`."""
        return _own(self, params, after[(0,) * after.ndim])

    def summed(self, role: str, kernel: Any, layer: Callable[..., jax.Array], x: jax.Array) -> Any:
        """Applies a layer whose inputs are split. Each device gets the whole result."""
        cut = self.along[ROLES[role].axes[1]]
        if is_packed(kernel) and kernel.spec.shards:
            return layer(per_device.gathered(x, cut))
        return per_device.summed(layer(per_device.zero_padding(x, cut)), cut.axes)

    def all_parts(self, axis: str, x: jax.Array) -> jax.Array:
        """The whole last axis, of which each device has its part."""
        return per_device.gathered(x, self.along[axis])

    def own_part(self, axis: str, x: jax.Array) -> jax.Array:
        return per_device.local_shard(x, self.along[axis])

    def own_experts(self, index: jax.Array) -> jax.Array:
        """Each expert's place in this device's stack, or -1 if another device has it."""
        if not self.tensor:
            return index
        device, place = jnp.divmod(index, self.along["experts"].step)
        return jnp.where(device == lax.axis_index(self.tensor), place, -1)

    def total(self, y: jax.Array) -> jax.Array:
        return per_device.summed(y, self.tensor)

    def looked_up(self, role: str, table: Callable[..., jax.Array], ids: jax.Array) -> jax.Array:
        cut = self.along[ROLES[role].axes[0]]
        return per_device.looked_up(table, resolve_indices(ids, cut.size), cut, after=1)


@functools.partial(jax.jit, static_argnums=0)
def _own(split: Split, params: Mapping[str, Any], token: jax.Array) -> Any:
    """Has a `jit` of its own, so that equal blocks are traced once."""

    def own(keys: Any, param: Any) -> Any:
        if split.storage and keys[-1] in _MATRICES:
            param = _gathered(split, keys, _waiting(param, token))
        if not is_packed(param) or param.spec.shards is None:
            return param
        if param.spec.shards.cuts[INPUTS].axes and per_device.mixes_inputs(param):
            return with_spec(param, shards=param.spec.shards._replace(inside=True))
        return per_device.local(param)

    return traverse_util.path_aware_map(own, params)


def _waiting(param: Any, token: jax.Array) -> Any:
    """The same values, as a function of `token`.

    On a CPU, XLA drops an `optimization_barrier`, and then gathers every layer at the start.
    """
    always = lax.stop_gradient(token).astype(jnp.int32) | 1 != 0
    return jax.tree.map(lambda part: jnp.where(always, part, jnp.zeros_like(part)), param)


def _gathered(split: Split, keys: Keys, param: Any) -> Any:
    each = param.spec.shards.cuts if is_packed(param) else split.cuts(keys)
    side = next(side for side in SIDES if each[side].axes == split.storage)
    if is_packed(param):
        return per_device.gathered_side(param, side)
    return per_device.gathered(param, each[side], side)


def _head_cuts(model: Architecture, axes: Axes, count: int) -> tuple[Cut, Cut]:
    """Of the query heads and of the KV heads. Each device has the KV heads that its queries use."""
    group, copies = model.heads // model.kv_heads, count // model.kv_heads
    if copies <= 1:
        shared = cuts.in_steps(axes, count, model.kv_heads, -(-model.kv_heads // count))
        return shared.scaled(group), shared
    step, queries, keys = -(-group // copies), [], []
    for head, copy in (divmod(device, copies) for device in range(count)):
        start, stop = head * group + copy * step, min((head + 1) * group, model.heads)
        queries.append(((start, min(start + step, stop)),))
        keys.append(((head, min(head + 1, model.kv_heads)),))
    return Cut(axes, model.heads, tuple(queries), step), Cut(axes, model.kv_heads, tuple(keys), 1)
