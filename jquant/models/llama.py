"""The Llama family: llama, mistral, qwen2 and qwen3. Modules bear transformers' names."""

from collections.abc import Iterator, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from jquant.models.architecture import ACTIVATIONS, Architecture
from jquant.models.attention import View, attend
from jquant.models.cache import LayerCache
from jquant.models.parts import Part, Slot
from jquant.models.rope import Rotation, rotate

Output = tuple[jax.Array, LayerCache | None]


def _norm(part: Part, name: str) -> nn.RMSNorm:
    return nn.RMSNorm(part.model.epsilon, part.settings.dtype, name=name)


class Attention(Part):
    @nn.compact
    def __call__(
        self, x: jax.Array, rotation: Rotation, view: View, cache: LayerCache | None
    ) -> Output:
        model = self.model
        wide, narrow = model.heads * model.depth, model.kv_heads * model.depth
        projections = self.project(x, q_proj=wide, k_proj=narrow, v_proj=narrow)
        q, k, v = (y.reshape(*y.shape[:2], -1, model.depth) for y in projections)
        if model.qk_norm:
            q, k = _norm(self, "q_norm")(q), _norm(self, "k_norm")(k)
        q, k = rotate(q, rotation) * model.score_scales[0], rotate(k, rotation)
        mixed, cache = attend(q, k, v, view, cache, self.settings)
        return self.merge(mixed, "o_proj", model.width), cache


class Mlp(Part):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        model = self.model
        gate, up = self.project(x, gate_proj=model.mlp_width, up_proj=model.mlp_width)
        return self.merge(ACTIVATIONS[model.activation](gate) * up, "down_proj", model.width)


class Block(Part):
    """The last `branch` comes and goes apart from x, so that the next norm can add it."""

    @nn.compact
    def __call__(
        self,
        branch: jax.Array,
        x: jax.Array,
        rotation: Rotation,
        view: View,
        cache: LayerCache | None,
    ) -> tuple[jax.Array, jax.Array, LayerCache | None]:
        x, normed = self.add_and_normalize("input_layernorm", x, branch)
        attention = Attention(self.model, self.settings, name="self_attn")
        branch, cache = attention(normed, rotation, view, cache)
        x, normed = self.add_and_normalize("post_attention_layernorm", x, branch)
        return Mlp(self.model, self.settings, name="mlp")(normed), x, cache


class Body(Part):
    NAME = "model"
    TABLE = "embed_tokens"

    @nn.compact
    def __call__(
        self,
        ids: jax.Array,
        positions: jax.Array,
        views: Sequence[View],
        caches: Sequence[LayerCache | None],
    ) -> tuple[jax.Array, nn.Embed, list[LayerCache]]:
        assert self.model.rope is not None
        branch, table = self.look_up(self.TABLE, ids)
        x, rotation, updated = jnp.zeros_like(branch), self.model.rope.rotation(positions), []
        block = Block(self.model, self.settings, parent=None)
        for index, (view, cache) in enumerate(zip(views, caches, strict=True)):
            args = branch, x, rotation, view, cache
            branch, x, cache = self.block(block, f"layers_{index}", *args)
            updated.append(cache)
        return self.add_and_normalize("norm", x, branch)[1], table, updated

    @staticmethod
    def slots(model: Architecture) -> Iterator[Slot]:
        wide, narrow = model.heads * model.depth, model.kv_heads * model.depth
        matrices = {
            "self_attn.q_proj": (wide, model.width),
            "self_attn.k_proj": (narrow, model.width),
            "self_attn.v_proj": (narrow, model.width),
            "self_attn.o_proj": (model.width, wide),
            "mlp.gate_proj": (model.mlp_width, model.width),
            "mlp.up_proj": (model.mlp_width, model.width),
            "mlp.down_proj": (model.width, model.mlp_width),
        }
        norms = {"input_layernorm": model.width, "post_attention_layernorm": model.width}
        if model.qk_norm:
            norms |= {"self_attn.q_norm": model.depth, "self_attn.k_norm": model.depth}
        yield Slot("model.embed_tokens.weight", "embedding", (model.vocabulary, model.width))
        for layer in (f"model.layers.{index}" for index in range(model.layers)):
            for name, shape in matrices.items():
                yield Slot(f"{layer}.{name}.weight", "linear", shape)
                if name.partition(".")[2] in model.biased:
                    yield Slot(f"{layer}.{name}.bias", "bias", shape[:1])
            for name, size in norms.items():
                yield Slot(f"{layer}.{name}.weight", "scale", (size,))
        yield Slot("model.norm.weight", "scale", (model.width,))
