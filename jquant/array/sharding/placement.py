"""Where a packed weight lies on a mesh, and how it is put there."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jquant.array.quant_array import QuantArray, check, is_packed, matrix_size, with_spec
from jquant.array.sharding import resharding
from jquant.formats import cuts
from jquant.formats.cuts import OUTPUTS, SIDES, UNITS, Axes, Cut, Shards, round_up
from jquant.formats.layout import padded_size

AnyMesh = Mesh | AbstractMesh


def mesh_of(*arrays: Any) -> AbstractMesh:
    """That of the first array that lies on one, or else the current one. It may be empty."""
    current = jax.sharding.get_abstract_mesh()
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), current) if current.empty else current


def current_mesh() -> AnyMesh:
    try:
        return jax.sharding.get_mesh()
    except ValueError:  # Under `jit`, there are no devices to be had.
        return jax.sharding.get_abstract_mesh()


def split_axes(mesh: AnyMesh, axes: Sequence[str]) -> Axes:
    """Those of the axes that have several devices."""
    return tuple(axis for axis in axes if mesh.shape[axis] > 1)


def free_axes(mesh: AnyMesh) -> Axes:
    """The axes that no `shard_map` has taken."""
    return tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)


def is_sharded(q: Any, *others: Any) -> bool:
    """Whether an op can tell how its operands lie on several devices. Auto axes hide that."""
    if is_packed(q) and q.spec.shards is not None:
        return True
    mesh = mesh_of(q.codes if is_packed(q) else q, *others)
    return bool(split_axes(mesh, mesh.explicit_axes))


def device_count(mesh: AnyMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def axes_of(spec: PartitionSpec, rank: int) -> list[Axes]:
    """The mesh axes of each of an array's axes."""
    entries = [*spec, *[None] * (rank - len(spec))]
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]


def typed_axes(array: Any) -> list[Axes]:
    return axes_of(jax.typeof(array).sharding.spec, array.ndim)


def spec_of(axes: Sequence[Axes]) -> PartitionSpec:
    return PartitionSpec(*(each or None for each in axes))


def constrained(x: Any, mesh: AnyMesh, spec: PartitionSpec) -> Any:
    """Moves a traced array, on axes of either type."""
    mesh = mesh.abstract_mesh
    axes = axes_of(spec, x.ndim)

    def among(names: Axes) -> NamedSharding:
        return NamedSharding(mesh, spec_of([tuple(a for a in each if a in names) for each in axes]))

    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, among(mesh.explicit_axes))
    return jax.lax.with_sharding_constraint(x, among(mesh.auto_axes)) if mesh.auto_axes else x


def sharding_of(array: Any) -> NamedSharding | None:
    """How an array or a packed weight is split, by its shape; if it is, and that can be seen."""
    part = array.codes if is_packed(array) else array
    traced = isinstance(part, jax.core.Tracer)
    found = getattr(jax.typeof(part) if traced else part, "sharding", None)
    if not isinstance(found, NamedSharding):
        return None
    axes = [split_axes(found.mesh, each) for each in axes_of(found.spec, part.ndim)]
    if is_packed(array) and array.spec.transposed:
        axes[-2:] = axes[-1], axes[-2]
    return NamedSharding(found.mesh, spec_of(axes)) if any(axes) else None


def shards_for(shape: tuple[int, ...], transposed: bool, sharding: NamedSharding) -> Shards:
    """The shards of a weight of this shape, by a spec that follows that shape."""
    mesh, spec = sharding.mesh, sharding.spec
    if len(spec) > len(shape):
        raise ValueError(f"{spec} has more axes than a weight of shape {shape}.")
    axes = [split_axes(mesh, each) for each in axes_of(spec, len(shape))]
    for size, each in zip(shape[:-2], axes, strict=False):
        if size % device_count(mesh, each):
            raise ValueError(
                f"A stack of {size} weights does not divide among {device_count(mesh, each)} "
                "devices. Split their inputs or their outputs instead."
            )
    sides = zip((-1, -2) if transposed else (-2, -1), SIDES, strict=True)
    rows, columns = (
        cuts.evenly(axes[at], device_count(mesh, axes[at]), shape[at], side) for at, side in sides
    )
    return Shards((rows, columns), tuple(axes[:-2]))


def cuts_of(shape: tuple[int, ...], transposed: bool, shards: Shards, mesh: AnyMesh) -> list[Cut]:
    """Of each axis of a weight's shape."""
    pairs = zip(shards.stack, shape[:-2], strict=True)
    stack = [cuts.evenly(axes, device_count(mesh, axes), size, OUTPUTS) for axes, size in pairs]
    return [*stack, *shards.cuts[:: -1 if transposed else 1]]


def stack_axes(q: QuantArray) -> list[Axes]:
    rank, stack = q.ndim - 2, q.spec.shards.stack
    return [*[()] * rank, *stack][len(stack) :]


def specs(q: QuantArray) -> Any:
    """A tree like the weight, of the spec of each part."""
    stack = stack_axes(q)
    both = spec_of([*stack, *(cut.axes for cut in q.spec.shards.cuts)])
    matrices: Any = dict.fromkeys(resharding.matrices(q), both)
    return dataclasses.replace(jax.tree.map(lambda _: spec_of(stack), q), **matrices)


def placed(q: QuantArray, mesh: AnyMesh, shards: Shards) -> QuantArray:
    """The same weight, in these shards."""
    check(q)
    if q.spec.shards is None or q.spec.shards.cuts != shards.cuts:
        q = unsharded(q)
        q = with_spec(q, size=matrix_size(q))
        for side, cut in zip(SIDES, shards.cuts, strict=True):
            q = (
                q
                if cut.num_shards == 1
                else resharding.to_shards(q, side, cut, slice(None), fetch=all_gather)
            )
    q = with_spec(q, shards=shards)
    return drop_whole_shards(jax.tree.map(lambda part, spec: put(part, mesh, spec), q, specs(q)))


def drop_whole_shards(q: QuantArray) -> QuantArray:
    """A weight that every device holds whole is an ordinary one."""
    is_cut = any(q.spec.shards.stack) or any(cut.axes for cut in q.spec.shards.cuts)
    return q if is_cut else with_spec(q, shards=None)


def put(array: Any, mesh: AnyMesh, spec: PartitionSpec) -> jax.Array:
    if isinstance(array, jax.core.Tracer) or isinstance(mesh, AbstractMesh):
        return constrained(array, mesh, spec)
    sharding = NamedSharding(mesh, spec)
    if _is_remote(array) or (isinstance(array, jax.Array) and sharding.is_fully_addressable):
        return jax.device_put(array, sharding)
    # `device_put` would send the whole array to the other hosts, to compare it with theirs.
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)


def all_gather(array: Any, axis: int | None = None) -> Any:
    """An array in this host's memory; or if it is traced, with a negative axis, or all, whole."""
    if isinstance(array, jax.core.Tracer):
        axes = typed_axes(array)
        kept = [() if axis in (None, at) else each for at, each in enumerate(axes, -array.ndim)]
        return constrained(array, mesh_of(array), spec_of(kept)) if any(axes) else array
    if _is_remote(array) and not array.is_fully_replicated:
        array = jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))
    return np.asarray(array)


def unsharded(q: QuantArray) -> QuantArray:
    """The weight as it was before it was cut. Each part is gathered only if it has to be."""
    if q.spec.shards is None:
        return q
    for side in SIDES:
        q = (
            resharding.from_shards(q, side, all_gather)
            if q.spec.shards.cuts[side].num_shards > 1
            else q
        )
    return with_spec(q, shards=None)


def normalize_shards(q: QuantArray, mesh: AbstractMesh) -> QuantArray:
    """The weight as an op finds it, with cuts only on axes that the op can split."""
    if q.spec.shards is None:
        sharding = sharding_of(q) or NamedSharding(mesh, PartitionSpec())
        shards = shards_for(q.shape, q.spec.transposed, sharding)
        return with_spec(placed(q, mesh, shards), shards=shards)
    for side, cut in zip(SIDES, q.spec.shards.cuts, strict=True):
        if cut.num_shards > 1 and not _can_split(mesh, cut):
            q = _without_cut(q, side, cut)
    stack = tuple(tuple(a for a in each if a in free_axes(mesh)) for each in stack_axes(q))
    return with_spec(q, shards=q.spec.shards._replace(stack=stack))


def _is_remote(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def _can_split(mesh: AbstractMesh, cut: Cut) -> bool:
    return set(cut.axes) <= set(free_axes(mesh)) and device_count(mesh, cut.axes) == cut.num_shards


def _without_cut(q: QuantArray, side: int, cut: Cut) -> QuantArray:
    """Off its mesh a weight has all its shards, and in the caller's `shard_map` just one."""
    held, own = padded_size(q.codes.shape, q.scheme.bits)[side], round_up(cut.length, UNITS[side])
    if held == own * cut.num_shards:
        return resharding.from_shards(q, side, all_gather)
    if held != own:
        raise ValueError(
            f"{q!r} was sharded over {cut.axes}, but shard_map splits it another way. Give it the "
            "spec that jquant.shard was given."
        )
    return resharding.narrowed(q, side)
