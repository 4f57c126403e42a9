"""The transformer that every architecture is: it has the layers that its description names."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jquant.architectures.roles import ROLES
from jquant.architectures.tensors import block_keys
from jquant.models.network.attention import Mask, Scoring, attend
from jquant.models.network.cache import LayerCache
from jquant.models.network.layers import Part, scaled
from jquant.models.network.mlp import Mlp
from jquant.models.network.rope import Rotation, rotate, rotation_of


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
        q, k = self.normalize("attn_q_norm", q), self.normalize("attn_k_norm", k)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        mixed, cache = attend(q * scale, k, v, mask, cache, self.settings, self._scoring())
        return self.project_back(self.without_padding(mixed, mask.wanted), "attn_output"), cache

    def _heads(self, x: jax.Array) -> list[jax.Array]:
        """Queries, keys and values, each [batch, tokens, its heads, depth]."""
        if self.family.has("attn_qkv"):
            ends = np.cumsum([self.model.size("queries"), self.model.size("keys")])
            q, k, v = jnp.split(self.project(x, "attn_qkv")[0], ends, -1)
        else:
            q, k, v = self.project(x, "attn_q", "attn_k", "attn_v")
        q, k = self._over_heads("attn_queries_norm", q), self._over_heads("attn_keys_norm", k)
        return [y.reshape(*x.shape[:2], -1, self.model.depth) for y in (q, k, v)]

    def _over_heads(self, role: str, x: jax.Array) -> jax.Array:
        """A norm of all heads, of which a device may have only some."""
        if (split := self.settings.split) is None or not self.family.has(role):
            return self.normalize(role, x)
        (axis,) = ROLES[role].axes
        return split.own_part(axis, self.normalize(role, split.all_parts(axis, x)))

    def _scoring(self) -> Scoring:
        cap, split = self.model.score_cap, self.settings.split
        sinks = (self.params_of("attn_sinks") or {}).get("bias")
        sinks = sinks if sinks is None or split is None else split.own_part("heads", sinks)
        return Scoring(None if cap is None else jnp.float32(cap), sinks)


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
        last = "ffn_down" if self.model.experts is None else "ffn_down_exps"
        mlp = Mlp(self.model, self.settings, name=self.family.path(last)[0])
        x, normed = self.add_and_normalize("attn_norm", x, branch)
        branch, cache = attention(normed, rotation, scale, mask, cache)
        x, normed = self.add_and_normalize(
            "ffn_norm", x, self._ended("post_attention_norm", branch)
        )
        return self._ended("post_ffw_norm", mlp(normed, mask.wanted)), x, cache

    def _ended(self, norm: str, branch: jax.Array) -> jax.Array:
        return scaled(self.normalize(norm, branch), self.model.residual_scale)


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
        branch = scaled(branch, model.embedding_scale)
        learned = self.family.has("position_embd")
        x = self.look_up("position_embd", positions)[0] if learned else jnp.zeros_like(branch)
        ropes = filter(None, dict.fromkeys(model.ropes))
        rotations: dict = {rope: rotation_of(rope, positions, lengths) for rope in ropes}
        each = map(rotations.get, model.ropes), model.score_scales, masks, caches
        block = Block(model, self.settings, parent=None)
        for name, *own in zip(block_keys(model), *each, strict=True):
            branch, x, cache = self.block(block, name, branch, x, *own)
            updated.append(cache)
        return self.add_and_normalize("output_norm", x, branch)[1], table, updated
