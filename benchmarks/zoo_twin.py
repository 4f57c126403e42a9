"""The models of zoo.py, written by hand with `QuantDense` and `QuantEmbed`: the speed to match.

A twin has its model's products, norms and attention. Its layers are unrolled, which is fastest.
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

import jquant

# The method changes how long quantizing takes, and nothing else here.
SCHEME = dataclasses.replace(jquant.Scheme.parse("int4-g32"), method="minmax")
EXPERTS, CHOSEN = 8, 2


class Size(NamedTuple):
    vocabulary: int
    width: int
    heads: int
    depth: int

    @property
    def hidden(self) -> int:
        return 4 * self.width


class Design(NamedTuple):
    """What sets one model's arithmetic apart from another's."""

    qkv: str = "q,k,v"  # A product for each part between commas.
    gate: str | None = None  # "joined" to the MLP's first product, or "apart" from it.
    rotary: bool = False  # With it come norms of q and k, and half as many heads for k and v.
    layer_norm: bool = False
    post_norms: bool = False
    bias: bool = False
    positions: int = 0  # The rows of a table of positions.
    tied: bool = False
    dense: bool = True  # Whether a block has an MLP, and whether it has experts.
    experts: bool = False
    mixer: bool = False  # One more square product, before the head.


def normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, heads: int) -> jax.Array:
    """Causal attention of [batch, tokens, features]."""
    split = [x.reshape(*x.shape[:2], -1, q.shape[-1] // heads) for x in (q, k, v)]
    return jax.nn.dot_product_attention(*split, is_causal=True).reshape(q.shape)


def _rotated(x: jax.Array, head: int) -> jax.Array:
    first, second = jnp.split(nn.RMSNorm()(x.reshape(*x.shape[:2], -1, head)), 2, axis=-1)
    angle = jnp.arange(x.shape[1])[:, None, None] / 1e4 ** (jnp.arange(0, head, 2) / head)
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(halves, axis=-1).reshape(x.shape)


class Twin(nn.Module):
    size: Size
    design: Design

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        size, design = self.size, self.design
        table = jquant.QuantEmbed(size.vocabulary, size.width, scheme=SCHEME)
        x = table(ids)
        if design.positions:
            positions = jquant.QuantEmbed(design.positions, size.width, scheme=SCHEME)
            x += positions(jnp.arange(ids.shape[1]))
        for layer in range(size.depth):
            x += self.after(self.attend(self.norm(x)))
            branches = [self.mlp(self.norm(x))] if design.dense else []
            branches += [self.mixture(self.norm(x), layer)] if design.experts else []
            x += self.after(sum(branches))
        x = self.norm(x + self.linear(x, size.width) if design.mixer else x)
        return table.attend(x) if design.tied else self.linear(x, size.vocabulary)

    def linear(self, x: jax.Array, features: int) -> jax.Array:
        return jquant.QuantDense(features, use_bias=self.design.bias, scheme=SCHEME)(x)

    def norm(self, x: jax.Array) -> jax.Array:
        return (nn.LayerNorm if self.design.layer_norm else nn.RMSNorm)()(x)

    def after(self, x: jax.Array) -> jax.Array:
        return self.norm(x) if self.design.post_norms else x

    def attend(self, x: jax.Array) -> jax.Array:
        width, heads, parts = self.size.width, self.size.heads, []
        for group in self.design.qkv.split(","):
            each = width // 2 if self.design.rotary and "q" not in group else width
            parts += jnp.split(self.linear(x, len(group) * each), len(group), axis=-1)
        q, k, v = parts
        if self.design.rotary:
            q, k = _rotated(q, width // heads), _rotated(k, width // heads)
        return self.linear(attention(q, k, v, heads), width)

    def mlp(self, x: jax.Array) -> jax.Array:
        hidden = self.activate(self.linear(x, self.widened(self.size.hidden)))
        if self.design.gate == "apart":
            hidden *= self.linear(x, self.size.hidden)
        return self.linear(hidden, self.size.width)

    def mixture(self, x: jax.Array, layer: int) -> jax.Array:
        """`QuantDense` holds no experts, so they go through `jquant.matmul`."""

        def product(x: jax.Array, name: str, features: int) -> jax.Array:
            def init() -> jquant.QuantArray:
                shape = (EXPERTS, x.shape[-1], features)
                return jquant.quantize(jax.random.normal(jax.random.key(layer), shape), SCHEME)

            stack = self.variable("params", f"{name}_{layer}", init).value
            return jquant.matmul(x, stack, index=chosen)

        scores, chosen = jax.lax.top_k(self.linear(x, EXPERTS), CHOSEN)
        rows = jnp.repeat(x[..., None, :], CHOSEN, axis=-2)
        hidden = self.activate(product(rows, "up", self.widened(self.size.width)))
        y = product(hidden, "down", self.size.width)
        return jnp.einsum("btc,btcw->btw", jax.nn.softmax(scores), y)

    def widened(self, features: int) -> int:
        return 2 * features if self.design.gate == "joined" else features

    def activate(self, x: jax.Array) -> jax.Array:
        if self.design.gate != "joined":
            return nn.gelu(x)
        gate, up = jnp.split(x, 2, axis=-1)
        return nn.gelu(gate) * up
