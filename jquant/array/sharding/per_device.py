"""What a device does with its shards, inside `shard_map`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.array.quant_array import QuantArray, has_inputs, with_spec
from jquant.array.sharding import resharding
from jquant.formats import cuts
from jquant.formats.cuts import INPUTS, OUTPUTS, Axes, Cut


def mixes_inputs(q: QuantArray) -> bool:
    """Whether a shard of the stored inputs depends on more than that shard of the layer's."""
    return q.order is not None or has_inputs(q) or q.adapter is not None


def local(q: QuantArray) -> QuantArray:
    """This device's shard as a weight of its own. Inputs that are cut must not mix."""
    return with_spec(resharding.narrowed(own_outputs(q), INPUTS), shards=None)


def own_outputs(q: QuantArray) -> QuantArray:
    """Narrows the weight to this device's outputs, also in the parts that each holds whole."""
    cut = q.spec.shards.cuts[OUTPUTS]
    shift = None if q.output_shift is None else local_shard(q.output_shift, cut)
    adapter = q.adapter and (q.adapter[0], local_shard(q.adapter[1], cut))
    return dataclasses.replace(resharding.narrowed(q, OUTPUTS), output_shift=shift, adapter=adapter)


def local_shard(x: jax.Array, cut: Cut) -> jax.Array:
    """This device's shard of a whole last axis, padded with zeros."""
    if cut.num_shards == 1:
        return x
    if cut.is_even:
        return lax.dynamic_slice_in_dim(x, lax.axis_index(cut.axes) * cut.length, cut.length, -1)
    return zero_padding(x.take(_local_indices(cut), -1, mode="clip"), cut)


def zero_padding(x: jax.Array, cut: Cut) -> jax.Array:
    """A shard of the last axis, with zeros in its padding."""
    return x if cut.is_even else jnp.where(_local_indices(cut) >= 0, x, 0)


def gathered(x: jax.Array, cut: Cut, axis: int = -1) -> jax.Array:
    """The whole axis, of which each device has a shard."""
    return (
        x
        if cut.num_shards == 1
        else resharding.take(_all(x, cut.axes, axis), cuts.unshard_indices(cut), axis)
    )


def gathered_side(q: QuantArray, side: int) -> QuantArray:
    """Gathers one side of a weight, still packed."""
    axes = q.spec.shards.cuts[side].axes
    parts: Any = {name: _all(part, axes, side) for name, part in resharding.matrices(q).items()}
    return resharding.from_shards(dataclasses.replace(q, **parts), side)


def summed(y: Any, axes: Axes) -> Any:
    """Adds up the devices' partial results, in float32."""
    if not axes:
        return y
    totals = lax.psum(jax.tree.map(lambda part: part.astype(jnp.float32), y), axes)
    return jax.tree.map(lambda total, part: total.astype(part.dtype), totals, y)


def looked_up(
    look: Callable[[jax.Array], jax.Array], indices: jax.Array, cut: Cut, after: int
) -> jax.Array:
    """`look` at indices into a whole axis, by the device that holds each. -1 gives NaN.

    `after` is the number of axes that follow the indices' own in the result.
    """
    firsts = cuts.unshard_indices(cut)
    in_order = (firsts == np.arange(cut.size)).all()
    shard, place = jnp.divmod(indices if in_order else jnp.asarray(firsts)[indices], cut.length)
    # Every device looks at that place in its own shard, and the sum keeps only the owner's answer.
    found = look(place)
    if cut.num_shards > 1:
        mine = (shard == lax.axis_index(cut.axes)).reshape(indices.shape + (1,) * after)
        found = summed(jnp.where(mine, found, 0), cut.axes)
    return jnp.where(indices.reshape(indices.shape + (1,) * after) < 0, jnp.nan, found)


def _local_indices(cut: Cut) -> jax.Array:
    return jnp.asarray(cuts.shard_indices(cut))[lax.axis_index(cut.axes)]


def _all(x: jax.Array, axes: Axes, axis: int) -> jax.Array:
    return lax.all_gather(x, axes, axis=axis % x.ndim, tiled=True)
