"""The transformer that every architecture is: it has the layers that its description names."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from jquant.architectures.description import ACTIVATIONS
from jquant.architectures.tensors import block_keys
from jquant.models.network.attention import Mask, attend
from jquant.models.network.cache import LayerCache
from jquant.models.network.layers import Part
from jquant.models.network.rope import Rotation, rotate, rotation_of

_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}


class Attention(Part):
    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        rotation: Rotation | None,
        scale: float,
        mask: Mask,
        cache: LayerCache | None,
    ) -> tuple[jax.Array, LayerCache | None]:
        q, k, v = self._heads(self.without_padding(x, mask.real))
        if self.model.qk_norm:
            q, k = self.normalize("attn_q_norm", q), self.normalize("attn_k_norm", k)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        mixed, cache = attend(q * scale, k, v, mask, cache, self.settings)
        return self.project_back(self.without_padding(mixed, mask.real), "attn_output"), cache

    def _heads(self, x: jax.Array) -> list[jax.Array]:
        """Queries, keys and values, each [batch, tokens, its heads, depth]."""
        shape = *x.shape[:2], -1, self.model.depth
        if self.family.has("attn_qkv"):
            return jnp.split(self.project(x, "attn_qkv")[0].reshape(shape), 3, axis=2)
        return [y.reshape(shape) for y in self.project(x, "attn_q", "attn_k", "attn_v")]


class Mlp(Part):
    @nn.compact
    def __call__(self, x: jax.Array, real: jax.Array | None) -> jax.Array:
        activation = _FUNCTIONS[ACTIVATIONS[self.model.activation]]
        x = self.without_padding(x, real)
        if self.family.has("ffn_gate"):
            gate, up = self.project(x, "ffn_gate", "ffn_up")
            x = activation(gate) * up
        else:
            x = activation(self.project(x, "ffn_up")[0])
        return self.project_back(self.without_padding(x, real), "ffn_down")


class Block(Part):
    """The last `branch` comes and goes apart from x, so that the next norm's kernel can add it."""

    @nn.compact
    def __call__(
        self,
        branch: jax.Array,
        x: jax.Array,
        rotation: Rotation | None,
        scale: float,
        mask: Mask,
        cache: LayerCache | None,
    ) -> tuple[jax.Array, jax.Array, LayerCache | None]:
        attention = Attention(self.model, self.settings, name=self.family.path("attn_output")[0])
        mlp = Mlp(self.model, self.settings, name=self.family.path("ffn_down")[0])
        x, normed = self.add_and_normalize("attn_norm", x, branch)
        branch, cache = attention(normed, rotation, scale, mask, cache)
        x, normed = self.add_and_normalize("ffn_norm", x, branch)
        return mlp(normed, mask.real), x, cache


class Body(Part):
    """All but the head. It also gives the layer of its table, which a tied head needs."""

    @nn.compact
    def __call__(
        self,
        ids: jax.Array,
        positions: jax.Array,
        lengths: jax.Array,
        masks: Sequence[Mask],
        caches: Sequence[LayerCache | None],
    ) -> tuple[jax.Array, nn.Embed, list[LayerCache]]:
        model, updated = self.model, []
        branch, table = self.look_up("token_embd", ids)
        learned = self.family.has("position_embd")
        x = self.look_up("position_embd", positions)[0] if learned else jnp.zeros_like(branch)
        rotation = None if model.rope is None else rotation_of(model.rope, positions, lengths)
        block = Block(model, self.settings, parent=None)
        for name, *own in zip(block_keys(model), model.score_scales, masks, caches, strict=True):
            branch, x, cache = self.block(block, name, branch, x, rotation, *own)
            updated.append(cache)
        return self.add_and_normalize("output_norm", x, branch)[1], table, updated
