"""How a language model lies on a mesh, and what its layers do about that on each device.

Over the axis `model`, each device runs a narrower model: some of the heads, of the MLP and of the
vocabulary. Over the storage axes, its weights are spread further, and gathered as they are needed.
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

from jquant.array import is_packed, with_spec
from jquant.models.architecture import Architecture
from jquant.ops.decode import resolve_indices
from jquant.sharding import cuts, inside, leaves, placement
from jquant.sharding.cuts import INPUTS, OUTPUTS, SIDES, Axes, Cut

TENSOR, STORAGE, BATCH = "model", "fsdp", "data"
Keys = tuple[str, ...]
_MATRICES = ("kernel", "embedding")

# What each layer's side is split by. Its other side has the model's width.
_BY_OUTPUTS = {
    **{"q_proj": "queries", "k_proj": "keys", "v_proj": "keys", "c_attn": "fused"},
    **dict.fromkeys(["gate_proj", "up_proj", "c_fc"], "hidden"),
    **dict.fromkeys(["embed_tokens", "wte", "lm_head"], "tokens"),
    "wpe": "positions",
}
_BY_INPUTS = {
    "o_proj": "queries",
    "attn.c_proj": "queries",
    "down_proj": "hidden",
    "mlp.c_proj": "hidden",
}


def split_for(model: Architecture, mesh: Mesh | None, fully_sharded: bool) -> "Split | None":
    """With `fully_sharded`, every axis but `model` is for storage; or that one, if it is alone."""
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
    axes = placement.spreads(mesh, mesh.axis_names)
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
        """The cut of each kind of axis, over `tensor`."""
        model, count = self.model, placement.device_count(self.mesh, self.tensor)
        heads, kv_heads = _head_cuts(model, self.tensor, count)
        queries, size = heads.scaled(model.depth), model.heads * model.depth
        thrice = [[(a + at * size, b + at * size) for at in range(3)] for ((a, b),) in queries.runs]
        fused = queries._replace(size=3 * size, runs=tuple(map(tuple, thrice)))
        return {
            "heads": heads,
            "kv_heads": kv_heads,
            "queries": queries,
            "keys": kv_heads.scaled(model.depth),
            "fused": fused if self.tensor else cuts.whole(3 * size),
            "hidden": cuts.evenly(self.tensor, count, model.mlp_width, INPUTS),
            "tokens": cuts.evenly(self.tensor, count, model.vocabulary, OUTPUTS),
            "positions": cuts.evenly(self.tensor, count, model.context, OUTPUTS),
        }

    @property
    def narrow(self) -> Architecture:
        """The model that one device runs."""
        fields = dict(heads="heads", kv_heads="kv_heads", mlp_width="hidden", vocabulary="tokens")
        sizes: Any = {field: self.along[kind].length for field, kind in fields.items()}
        return dataclasses.replace(self.model, **sizes)

    def cuts(self, keys: Keys) -> list[Cut]:
        """Of each axis of a parameter; none if every device holds it whole."""
        width, (by_inputs, by_outputs) = cuts.whole(self.model.width), _kinds(keys)
        if keys[-1] == "bias" and by_outputs:
            return [self.along[by_outputs]]
        if keys[-1] not in _MATRICES:
            return []
        sides = [self.along[kind] if kind else width for kind in (by_inputs, by_outputs)]
        if self.storage:
            side = INPUTS if sides[OUTPUTS].axes else OUTPUTS
            count = placement.device_count(self.mesh, self.storage)
            sides[side] = cuts.evenly(self.storage, count, sides[side].size, side)
        return sides[:: -1 if keys[-1] == "embedding" else 1]

    def whole(self, keys: Keys, param: Any) -> Any:
        """A float parameter without the padding and the copies that its shards have."""
        for axis, cut in enumerate(() if is_packed(param) else self.cuts(keys), -param.ndim):
            param = leaves.take(placement.fetched(param), cuts.homes(cut), axis)
        return param

    def own(self, params: Mapping[str, Any], after: jax.Array) -> Any:
        """Parameters as the narrow model takes them. Any gather waits for `after`."""
        return _own(self, params, after[(0,) * after.ndim])

    def summed(self, keys: Keys, kernel: Any, layer: Callable[..., jax.Array], x: jax.Array) -> Any:
        """Applies a layer whose inputs are split. Each device gets the whole result."""
        cut = self.along[_kinds((*keys, "kernel"))[0]]
        if is_packed(kernel) and kernel.spec.shards:
            return layer(inside.gathered(x, cut))
        return inside.summed(layer(inside.cleared(x, cut)), cut.axes)

    def looked_up(self, name: str, table: Callable[..., jax.Array], ids: jax.Array) -> jax.Array:
        cut = self.along[_BY_OUTPUTS[name]]
        return inside.looked_up(table, resolve_indices(ids, cut.size), cut, after=1)


@functools.partial(jax.jit, static_argnums=0)
def _own(split: Split, params: Mapping[str, Any], token: jax.Array) -> Any:
    """Has a `jit` of its own, so that equal blocks are traced once."""

    def own(keys: Any, param: Any) -> Any:
        if split.storage and keys[-1] in _MATRICES:
            param = _gathered(split, keys, _waiting(param, token))
        if not is_packed(param) or param.spec.shards is None:
            return param
        if param.spec.shards.cuts[INPUTS].axes and inside.mixes_inputs(param):
            return with_spec(param, shards=param.spec.shards._replace(inside=True))
        return inside.local(param)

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
        return inside.gathered_side(param, side)
    return inside.gathered(param, each[side], side)


def _kinds(keys: Keys) -> tuple[str, str]:
    """What a layer's inputs and its outputs are split by, if they are."""
    *_, parent, layer, _ = "", "", *keys
    by_inputs = _BY_INPUTS.get(layer) or _BY_INPUTS.get(f"{parent}.{layer}", "")
    return by_inputs, _BY_OUTPUTS.get(layer, "")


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
