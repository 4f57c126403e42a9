"""Two ordinary transformers, which know nothing of jquant: one in linen, and one in NNX.

Each scans its blocks, ties its head to its embedding, and has a layer with its own einsum: once
before the head, or with `mixers=True` in every block as well.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

_INIT = nn.initializers.normal(0.02)


class Size(NamedTuple):
    vocabulary: int = 8192
    width: int = 768
    heads: int = 12
    depth: int = 8
    mixers: bool = False


class LinenMixer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        w = self.param("w", _INIT, (x.shape[-1], x.shape[-1]))
        return x + jnp.einsum("btd,de->bte", x, w)


class LinenBlock(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        x += nn.MultiHeadDotProductAttention(self.size.heads, name="attention")(nn.RMSNorm()(x))
        hidden = nn.gelu(nn.Dense(4 * self.size.width, name="up")(nn.RMSNorm()(x)))
        x += nn.Dense(self.size.width, name="down")(hidden)
        return LinenMixer(name="mixer")(x) if self.size.mixers else x, None


class LinenTransformer(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        embed = nn.Embed(self.size.vocabulary, self.size.width, name="embed")
        axes: dict[str, Any] = dict(variable_axes={"params": 0}, split_rngs={"params": True})
        blocks = nn.scan(nn.remat(LinenBlock), length=self.size.depth, **axes)
        x, _ = blocks(self.size, name="layers")(embed(ids), None)
        return embed.attend(nn.RMSNorm()(LinenMixer(name="mixer")(x)))


class NnxMixer(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.w = nnx.Param(_INIT(rngs.params(), (width, width)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + jnp.einsum("btd,de->bte", x, self.w[...])


class NnxBlock(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.first_norm = nnx.RMSNorm(size.width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(size.heads, size.width, decode=False, rngs=rngs)
        self.second_norm = nnx.RMSNorm(size.width, rngs=rngs)
        self.up = nnx.Linear(size.width, 4 * size.width, rngs=rngs)
        self.down = nnx.Linear(4 * size.width, size.width, rngs=rngs)
        self.mixer = NnxMixer(size.width, rngs) if size.mixers else None

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.first_norm(x))
        x += self.down(nnx.gelu(self.up(self.second_norm(x))))
        return x if self.mixer is None else self.mixer(x)


class NnxTransformer(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(size.vocabulary, size.width, rngs=rngs)
        self.layers = nnx.vmap(lambda rngs: NnxBlock(size, rngs))(rngs.split(size.depth))
        self.mixer = NnxMixer(size.width, rngs)
        self.norm = nnx.RMSNorm(size.width, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.embed.attend(self.norm(self.mixer(run(self.embed(ids), self.layers))))
