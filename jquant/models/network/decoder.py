"""A whole model: its body, its cache and its head."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.array import has_packed
from jquant.models.network.attention import mask_of, positions_of
from jquant.models.network.cache import Cache, uncached, write
from jquant.models.network.layers import Part, Settings
from jquant.models.network.transformer import Body
from jquant.utils.forks import check_not_forked


def cache_dtype(settings: Settings, params: Any) -> np.dtype:
    """Where fast products round activations to int8 anyway, float32 keys only cost bandwidth."""
    rounded = settings.precision == "fast" and has_packed(params)
    return np.dtype(np.float16) if rounded and settings.dtype == np.float32 else settings.dtype


class Decoder(Part):
    @nn.compact
    def __call__(
        self, ids: jax.Array, real: jax.Array, cache: Cache | None, last_only: bool = False
    ) -> tuple[jax.Array, Cache | None]:
        """Float32 logits for ids [batch, tokens], of which `real` marks all but the padding."""
        model, tokens, ids = self.model, ids.shape[1], jnp.where(real, ids, 0)
        start = jnp.int32(0) if cache is None else cache.filled
        real = real if cache is None else write(cache.real, real, start, axis=1)
        positions = lax.dynamic_slice_in_dim(positions_of(real), start, tokens, axis=1)
        masks = {window: mask_of(real, start, tokens, window) for window in set(model.windows)}

        body = Body(model, self.settings, name=self.family.body)
        caches = self.no_cache() if cache is None else cache.layers
        x, table, layers = body(ids, positions, [masks[w] for w in model.windows], caches)
        x = x[:, -1:] if last_only else x
        # Nothing can raise under `jit`, and an overfull cache or context must not go unnoticed.
        overrun = (start + tokens > real.shape[1]) | (positions.max() >= model.context)
        x = jnp.where(overrun, jnp.nan, x)
        logits = self.head(x, table).astype(jnp.float32)
        return logits, None if cache is None else Cache(tuple(layers), real, start + tokens)

    @nn.nowrap
    def empty_cache(self, params: Any, batch: int, slots: int) -> Cache:
        check_not_forked()
        dtype = cache_dtype(self.settings, params)
        return _empty_cache(self.model, batch, slots, dtype, self.settings.kv_cache)

    @nn.nowrap
    def no_cache(self) -> list[Any]:
        return uncached(self.model, self.settings.kv_cache)


_empty_cache = jax.jit(Cache.empty, static_argnums=(0, 1, 2, 3, 4))
