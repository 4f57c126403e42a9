"""A whole model: its body, its cache and its head."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import has_packed
from jquant.array.sharding import placement
from jquant.models.network.attention import Mask, allowed_slots, positions_of
from jquant.models.network.cache import Cache, ends_of, uncached
from jquant.models.network.layers import Part, Settings
from jquant.models.network.programs import program
from jquant.models.network.transformer import Body
from jquant.utils.forks import check_not_forked

OUTPUTS = "logits", "last", "hidden"


def cache_dtype(settings: Settings, params: Any) -> np.dtype:
    """Where fast products round activations to int8 anyway, float32 keys only cost bandwidth."""
    rounded = settings.precision == "fast" and has_packed(params)
    return np.dtype(np.float16) if rounded and settings.dtype == np.float32 else settings.dtype


class Decoder(Part):
    @nn.compact
    def __call__(
        self,
        ids: jax.Array,
        real: jax.Array,
        cache: Cache | None,
        output: str = "logits",
        lengths: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache | None]:
        """One of `OUTPUTS` for ids [batch, tokens], of which `real` marks all but the padding.

        If these are only a part of the prompts, `lengths` [batch] has the whole ones'. Only the
        part that ends a prompt then has a `"last"` that means anything.
        """
        model, ids = self.model, jnp.where(real, ids, 0)
        place = _alone(real) if cache is None else _after(cache, real)
        masks = {window: place.mask(window) for window in set(model.windows)}
        body = Body(model, self.settings, name=self.family.body)
        caches = self.no_cache() if cache is None else cache.layers
        lengths = place.positions.max(1) + 1 if lengths is None else lengths
        each = [masks[window] for window in model.windows]
        if output == "last" and cache is not None:
            each[-1] = each[-1].only(real & (place.positions + 1 == lengths[:, None]))
        x, table, layers = body(ids, place.positions, lengths, each, caches)
        x = self.without_padding(x, each[-1].wanted)
        if output == "last":
            x = jnp.take_along_axis(x, (ends_of(real) - 1)[:, None, None], 1, mode="clip")
        # Nothing can raise under `jit`, and an overfull row or context must not go unnoticed.
        overrun = (place.slots >= place.held.shape[1]) | (place.positions >= model.context)
        x = jnp.where((real & overrun).any(1)[:, None, None], jnp.nan, x)
        result = x if output == "hidden" else self.head(x, table)
        if cache is None:
            return result, None
        filled = jnp.minimum(cache.filled + ids.shape[1], jnp.int32(cache.slots))
        return result, Cache(tuple(layers), place.held, filled)

    @nn.nowrap
    def empty_cache(self, params: Any, batch: int, slots: int) -> Cache:
        check_not_forked()
        dtype = cache_dtype(self.settings, params)
        return program(Cache.empty, self.model, batch, slots, dtype, self.settings.kv_cache)()

    @property
    def batch_devices(self) -> int:
        """How many devices share out the rows of a batch that they divide."""
        split = self.settings.split
        return split.mesh.size // placement.device_count(split.mesh, split.tensor) if split else 1

    @nn.nowrap
    def no_cache(self) -> list[Any]:
        return uncached(self.model, self.settings.kv_cache)


class _Placement(NamedTuple):
    """Where new tokens go. All but `held` are [batch, tokens].

    Attributes:
        held: [batch, slots]; which slots hold a token, once these are in.
        real: As in `Mask`.
    """

    held: jax.Array
    slots: jax.Array
    positions: jax.Array
    real: jax.Array | None

    def mask(self, window: int | None) -> Mask:
        allowed = allowed_slots(self.held, self.slots, self.positions, window)
        if self.real is None:
            return Mask(allowed, self.slots)
        slots = jnp.where(self.real, self.slots, self.held.shape[1])
        return Mask(allowed, slots, self.real).only(self.real)


def _alone(real: jax.Array) -> _Placement:
    return _Placement(real, jnp.arange(real.shape[1])[None], positions_of(real), None)


def _after(cache: Cache, real: jax.Array) -> _Placement:
    """Each row's tokens follow its own last one, and its padding takes no slot."""
    ends, every = ends_of(cache.real)[:, None], jnp.arange(cache.slots)
    added = (every >= ends) & (every < ends + real.sum(1, keepdims=True))
    positions = positions_of(real, cache.lengths[:, None])
    return _Placement(cache.real | added, positions_of(real, ends), positions, real)
