"""GPT-2. Modules bear transformers' names."""

from collections.abc import Iterator, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from jquant.models.architecture import ACTIVATIONS, Architecture
from jquant.models.attention import View, attend
from jquant.models.cache import LayerCache
from jquant.models.parts import Part, Slot

Output = tuple[jax.Array, LayerCache | None]


def _norm(part: Part, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(part.model.epsilon, part.settings.dtype, use_fast_variance=False, name=name)


class Attention(Part):
    @nn.compact
    def __call__(self, x: jax.Array, scale: float, view: View, cache: LayerCache | None) -> Output:
        (fused,) = self.project(x, c_attn=3 * self.model.heads * self.model.depth)
        q, k, v = jnp.split(fused.reshape(*x.shape[:2], -1, self.model.depth), 3, axis=2)
        mixed, cache = attend(q * scale, k, v, view, cache, self.settings)
        return self.merge(mixed, "c_proj", self.model.width), cache


class Mlp(Part):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        (x,) = self.project(x, c_fc=self.model.mlp_width)
        return self.merge(ACTIVATIONS[self.model.activation](x), "c_proj", self.model.width)


class Block(Part):
    @nn.compact
    def __call__(self, x: jax.Array, scale: float, view: View, cache: LayerCache | None) -> Output:
        attention = Attention(self.model, self.settings, name="attn")
        mixed, cache = attention(_norm(self, "ln_1")(x), scale, view, cache)
        x += mixed
        return x + Mlp(self.model, self.settings, name="mlp")(_norm(self, "ln_2")(x)), cache


class Body(Part):
    NAME = "transformer"
    TABLE = "wte"

    @nn.compact
    def __call__(
        self,
        ids: jax.Array,
        positions: jax.Array,
        views: Sequence[View],
        caches: Sequence[LayerCache | None],
    ) -> tuple[jax.Array, nn.Embed, list[LayerCache]]:
        x, table = self.look_up(self.TABLE, ids)
        x, updated = x + self.look_up("wpe", positions)[0], []
        block = Block(self.model, self.settings, parent=None)
        for index, args in enumerate(zip(self.model.score_scales, views, caches, strict=True)):
            x, cache = self.block(block, f"h_{index}", x, *args)
            updated.append(cache)
        return _norm(self, "ln_f")(x), table, updated

    @staticmethod
    def slots(model: Architecture) -> Iterator[Slot]:
        width = model.width
        block = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, model.mlp_width),
            "mlp.c_proj": (model.mlp_width, width),
        }
        shapes = {f"h.{i}.{name}": block[name] for i in range(model.layers) for name in block}
        yield Slot("transformer.wte.weight", "embedding", (model.vocabulary, width))
        yield Slot("transformer.wpe.weight", "embedding", (model.context, width))
        for name, shape in (shapes | {"ln_f": (width,)}).items():
            yield Slot(
                f"transformer.{name}.weight", "conv1d" if len(shape) == 2 else "scale", shape
            )
            yield Slot(f"transformer.{name}.bias", "bias", shape[-1:])
