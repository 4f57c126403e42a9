"""The ops over a mesh. Each is handed the op for one device, and runs it in a `shard_map`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jquant.array.quant_array import QuantArray
from jquant.array.sharding import per_device, placement, resharding
from jquant.array.sharding.placement import spec_of
from jquant.formats import cuts
from jquant.formats.cuts import INPUTS, Axes, Cut

Weights = tuple[QuantArray, ...]
Product = Callable[[jax.Array, Weights], list[jax.Array]]
Resolve = Callable[[jax.Array, int], jax.Array]


def matmul(product: Product, x: jax.Array, weights: Weights) -> list[jax.Array]:
    """x times each weight. Weights that lie alike share a call."""
    if x.ndim == 1:
        return [y[..., 0, :] for y in matmul(product, x[None], weights)]
    if (shards := weights[0].spec.shards) and shards.inside:
        return _shard_product(product, x, weights, whole=True)
    mesh = placement.mesh_of(*(q.codes for q in weights), x)
    sharded = tuple(_normalized(q, mesh, decodes=q.spec.transposed) for q in weights)
    if len({(_cuts(q)[-2], _cuts(q)[-1].axes) for q in sharded}) > 1:
        return [matmul(product, x, (q,))[0] for q in weights]
    q = sharded[0]
    *stack, summed, kept = _cuts(q)
    lead, batch = _with_stack(_batch_axes(x, x.ndim - 1, q, mesh), x.shape[:-1], stack)
    whole = _needs_whole_inputs(q)
    ins = spec_of([*lead, () if whole else summed.axes]), tuple(map(placement.specs, sharded))
    outs = [spec_of([*batch, kept.axes])] * len(weights)
    ys = mapped(lambda x, ws: _shard_product(product, x, ws, whole), mesh, ins, outs)(x, sharded)
    return [_joined(y, _cuts(each)[-1:]) for y, each in zip(ys, sharded, strict=True)]


def gathered_matmul(
    product: Callable[..., jax.Array],
    resolve: Resolve,
    x: jax.Array,
    q: QuantArray,
    index: jax.Array,
) -> jax.Array:
    """Each row of x times the member of the stack that it names, on the devices that hold it."""
    mesh = placement.mesh_of(q.codes, x, index)
    q = _normalized(q, mesh, decodes=q.spec.transposed)
    (members, summed, kept), whole = _cuts(q), _needs_whole_inputs(q)

    def on_device(x: jax.Array, q: QuantArray, index: jax.Array) -> jax.Array:
        found = resolve(index, members.size)
        held = per_device.local_shard(jnp.arange(members.size), members)

        def look(place: jax.Array) -> jax.Array:
            # A row whose member another device holds names none here, so nothing is read for it.
            rows, weight, index = x, q, jnp.where(held[place] == found, place, -1)
            if summed.num_shards > 1 and q.order is not None and not q.spec.transposed:
                rows = jnp.take_along_axis(x, jnp.broadcast_to(q.order[index], x.shape), -1)
                weight = dataclasses.replace(q, order=None)
            each = _shard_product(lambda x, ws: [product(x, *ws, index)], rows, (weight,), whole)
            return each[0]

        return per_device.looked_up(look, found, members, after=1)

    lead = _batch_axes(x, x.ndim - 1, q, mesh)
    index = jnp.broadcast_to(placement.all_gather(index), x.shape[:-1]) if index.ndim else index
    x_spec = spec_of([*lead, () if whole else summed.axes])
    ins = x_spec, placement.specs(q), spec_of(lead[: index.ndim])
    return _joined(mapped(on_device, mesh, ins, spec_of([*lead, kept.axes]))(x, q, index), [kept])


def dequantize(decode: Callable[[QuantArray], jax.Array], q: QuantArray) -> jax.Array:
    mesh = placement.mesh_of(q.codes)
    q = _normalized(q, mesh, decodes=True)
    out = spec_of([cut.axes for cut in _cuts(q)])
    values = mapped(lambda q: decode(per_device.local(q)), mesh, (placement.specs(q),), out)(q)
    return _joined(values, _cuts(q))


def take(
    decode: Callable[..., jax.Array], resolve: Resolve, q: QuantArray, indices: jax.Array, axis: int
) -> jax.Array:
    mesh = placement.mesh_of(q.codes, indices)
    q = _normalized(q, mesh, decodes=True)
    before, (cut, *after) = _cuts(q)[:axis], _cuts(q)[axis:]

    def on_device(q: QuantArray, indices: jax.Array) -> jax.Array:
        found = resolve(indices, cut.size)
        return per_device.looked_up(
            lambda i: decode(per_device.local(q), i, axis), found, cut, len(after)
        )

    lead = _batch_axes(indices, indices.ndim, q, mesh)
    out = spec_of([*(each.axes for each in before), *lead, *(each.axes for each in after)])
    values = mapped(on_device, mesh, (placement.specs(q), spec_of(lead)), out)(q, indices)
    return _joined(values, [*before, *map(cuts.whole, indices.shape), *after])


def mapped(function: Callable[..., Any], mesh: AbstractMesh, ins: Any, outs: Any) -> Any:
    """`shard_map` over all the axes that are free. It moves arguments that lie elsewhere."""
    if not placement.split_axes(mesh, axes := placement.free_axes(mesh)):
        return function
    options: Any = dict(in_specs=ins, out_specs=outs, axis_names=set(axes), check_vma=False)
    over_mesh = jax.shard_map(function, mesh=mesh, **options)

    def moved(spec: Any, tree: Any) -> Any:
        return jax.tree.map(lambda array: placement.constrained(array, mesh, spec), tree)

    return lambda *args: over_mesh(*jax.tree.map(moved, ins, args) if mesh.explicit_axes else args)


def _shard_product(product: Product, x: jax.Array, weights: Weights, whole: bool) -> list[Any]:
    """On a device: x, which is `whole` or this shard's inputs, times its shards; and the sum."""
    q = weights[0]
    summed = q.spec.shards.cuts[q.spec.transposed]
    if summed.num_shards > 1 and q.order is not None and not q.spec.transposed:
        x, weights = _permuted(x, q.order), (dataclasses.replace(q, order=None),)
    x = per_device.local_shard(x, summed) if whole else x
    return per_device.summed(product(x, tuple(map(per_device.local, weights))), summed.axes)


def _permuted(x: jax.Array, order: jax.Array) -> jax.Array:
    x, order = jnp.broadcast_arrays(x, order[..., None, :])
    return jnp.take_along_axis(x, order, axis=-1)


def _needs_whole_inputs(q: QuantArray) -> bool:
    return not _cuts(q)[-2].is_even or (q.order is not None and not q.spec.transposed)


def _normalized(q: QuantArray, mesh: AbstractMesh, decodes: bool) -> QuantArray:
    """To decode inputs that mix, a device needs them all."""
    q = placement.normalize_shards(q, mesh)
    if decodes and per_device.mixes_inputs(q) and q.spec.shards.cuts[INPUTS].num_shards > 1:
        return resharding.from_shards(q, INPUTS, placement.all_gather)
    return q


def _cuts(q: QuantArray) -> list[Cut]:
    return placement.cuts_of(q.shape, q.spec.transposed, q.spec.shards, placement.mesh_of(q.codes))


def _batch_axes(x: jax.Array, rank: int, q: QuantArray, mesh: AbstractMesh) -> list[Axes]:
    """The mesh axes of x's leading axes: none of the weight's, so that it is x that moves.

    Auto axes do not show how x lies. Those that the weight leaves free split the batch.
    """
    taken = {axis for cut in _cuts(q) for axis in cut.axes}
    lead = [tuple(a for a in each if a not in taken) for each in placement.typed_axes(x)[:rank]]
    spare = tuple(axis for axis in placement.split_axes(mesh, mesh.auto_axes) if axis not in taken)
    if lead and x.shape[0] % placement.device_count(mesh, (*lead[0], *spare)) == 0:
        lead[0] += spare
    return lead


def _with_stack(
    lead: list[Axes], sizes: Sequence[int], stack: Sequence[Cut]
) -> tuple[list[Axes], list[Axes]]:
    """The leading axes of x and of the product. Where the weight has members, it decides."""
    batch = [*[()] * (len(stack) + 1 - len(lead)), *lead]
    for at, cut in enumerate(stack, -len(stack) - 1):
        batch[at] = cut.axes if cut.size > 1 else batch[at]
    pairs = zip(batch[-len(lead) :], sizes, strict=True)
    return [axes if size != 1 else () for axes, size in pairs], batch


def _joined(y: jax.Array, last: Sequence[Cut]) -> jax.Array:
    """Drops the padding of the last axes. JAX has no unequal shards, so that gathers them."""
    for axis, cut in enumerate(last, -len(last)):
        y = (
            y
            if cut.is_even
            else resharding.take(y, cuts.unshard_indices(cut), axis, placement.all_gather)
        )
    return y
