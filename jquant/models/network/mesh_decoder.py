"""A language model's step as one `shard_map`, in which each device runs its narrow model."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import NamedSharding, PartitionSpec

from jquant.architectures.registry import family_of
from jquant.architectures.tensors import block_keys
from jquant.array import is_packed
from jquant.array.sharding import ops, per_device, placement
from jquant.array.sharding.placement import spec_of
from jquant.formats import cuts
from jquant.formats.activations import CacheRounding
from jquant.formats.cuts import OUTPUTS, Axes
from jquant.models.network.cache import Cache, uncached
from jquant.models.network.decoder import Decoder, cache_dtype
from jquant.models.placement.mesh import Keys, Split


class MeshDecoder(Decoder):
    """Gives every device all the logits, so that each process can read them and sample alike."""

    def __call__(
        self,
        ids: jax.Array,
        real: jax.Array,
        cache: Cache | None,
        output: str = "logits",
        lengths: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache | None]:
        split, params = self.split, self.variables["params"]
        batch = _batch_axes(split, params, len(ids))
        rows = cuts.evenly(batch, placement.device_count(split.mesh, batch), len(ids), OUTPUTS)
        narrow = _ShardDecoder(split.narrow, self.settings, parent=None)

        def on_device(params: Any, ids: jax.Array, real: Any, cache: Any, lengths: Any) -> Any:
            params = _local_tables_and_head(split, params, ids)
            result, cache = narrow.apply({"params": params}, ids, real, cache, output, lengths)
            if output != "hidden":
                result = per_device.gathered(result, split.along["vocabulary"])
            return per_device.gathered(result, rows, -3), cache

        held, each = None if cache is None else _cache_specs(split, cache, batch), spec_of([batch])
        specs = traverse_util.path_aware_map(functools.partial(_specs, split), params)
        ins = specs, each, each, held, None if lengths is None else each
        step = ops.mapped(on_device, split.mesh.abstract_mesh, ins, (PartitionSpec(), held))
        return step(params, ids, real, cache, lengths)

    @property
    def split(self) -> Split:
        assert self.settings.split is not None
        return self.settings.split

    @nn.nowrap
    def empty_cache(self, params: Any, batch: int, slots: int) -> Cache:
        axes, dtype = _batch_axes(self.split, params, batch), cache_dtype(self.settings, params)
        return _cache_maker(self.split, self.settings.kv_cache, axes, batch, slots, dtype)()


class _ShardDecoder(Decoder):
    @nn.nowrap
    def no_cache(self) -> list[Any]:
        split: Any = self.settings.split
        heads = split.along["kv_heads"]
        whole = uncached(split.model, self.settings.kv_cache)
        return jax.tree.map(
            lambda p: per_device.local_shard(jnp.asarray(p).swapaxes(1, 3), heads).swapaxes(1, 3),
            whole,
        )


def _local_tables_and_head(split: Split, params: Any, ids: jax.Array) -> Any:
    """Readies all but the blocks, each of which waits for its turn."""
    name = family_of(split.model).body
    blocks = {key: params[name][key] for key in block_keys(split.model)}
    ends = {**params, name: {key: each for key, each in params[name].items() if key not in blocks}}
    ends = split.own(ends, after=ids)
    return {**ends, name: ends[name] | blocks}


def _specs(split: Split, keys: Keys, param: Any) -> Any:
    each = split.cuts(keys)
    if not is_packed(param):
        return spec_of([cut.axes for cut in each])
    shards = param.spec.shards
    found = shards.cuts[:: -1 if param.spec.transposed else 1] if shards else ()
    if [cut for cut in found if cut.axes] != [cut for cut in each[-2:] if cut.axes]:
        raise ValueError(
            f"{'.'.join(keys)} does not lie on the mesh as this model needs. Pass parameters that "
            "came from load_model with the same mesh."
        )
    return placement.specs(param) if found else PartitionSpec()


def _batch_axes(split: Split, params: Any, batch: int) -> Axes:
    """The axes that divide the batch. A rounding that looks at all its rows keeps it whole."""
    weights = filter(is_packed, jax.tree.leaves(params, is_leaf=is_packed))
    roundings = filter(None, (q.spec.activations for q in weights))
    if any(how.threshold or how.scale == "tensor" for how in roundings):
        return ()
    axes: Axes = ()
    for axis in placement.split_axes(split.mesh, split.mesh.axis_names):
        count = placement.device_count(split.mesh, (*axes, axis))
        if axis not in split.tensor and batch % count == 0:
            axes += (axis,)
    return axes


def _cache_specs(split: Split, cache: Cache, batch: Axes) -> Any:
    layers = jax.tree.map(lambda _: spec_of([batch, split.tensor]), cache.layers)
    specs: Any = layers, spec_of([batch]), PartitionSpec()
    return Cache(*specs)


@functools.lru_cache(maxsize=64)
def _cache_maker(
    split: Split, rounding: CacheRounding | None, axes: Axes, batch: int, slots: int, dtype: Any
) -> Any:
    """Makes a cache with the heads of every device, end to end."""
    heads = cuts.padded_indices(split.along["kv_heads"]).ravel()
    if rounding and rounding.peaks:
        rounding = rounding.with_peaks(np.take(rounding.peaks, heads, -1, mode="clip"))
    model = dataclasses.replace(split.model, kv_heads=len(heads))
    make = functools.partial(Cache.empty, model, batch, slots, dtype, rounding)
    specs = _cache_specs(split, jax.eval_shape(make), axes)
    return jax.jit(
        make, out_shardings=jax.tree.map(lambda spec: NamedSharding(split.mesh, spec), specs)
    )
