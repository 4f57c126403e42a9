"""A block's second branch: a plain MLP, or a mixture of experts."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from jquant.architectures.description import ACTIVATIONS, Experts
from jquant.array import is_packed
from jquant.array.ops.definition import float32_matmul
from jquant.array.ops.gather import float_gathered
from jquant.array.ops.matmul import matmul
from jquant.models.network.layers import Part
from jquant.models.network.norms import ordered_sum

_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}


class Mlp(Part):
    @nn.compact
    def __call__(self, x: jax.Array, wanted: jax.Array | None) -> jax.Array:
        """x is [batch, tokens, width]. `wanted` is as in `Mask`."""
        if self.model.experts and self.params_of("ffn_gate_inp"):
            rows = x.reshape(-1, x.shape[-1])
            return self._mixture(self.model.experts, rows, wanted).reshape(x.shape)
        x = self.without_padding(x, wanted)
        if self.family.has("ffn_gate"):
            x = self._gated(*self.project(x, "ffn_gate", "ffn_up"))
        elif self.family.has("ffn_gate_up"):
            x = self._gated(*jnp.split(self.project(x, "ffn_gate_up")[0], 2, -1))
        else:
            x = self._activation(self.project(x, "ffn_up")[0])
        return self.project_back(self.without_padding(x, wanted), "ffn_down")

    def _activation(self, x: jax.Array) -> jax.Array:
        return _FUNCTIONS[ACTIVATIONS[self.model.activation]](x)

    def _gated(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        if not (self.model.experts and self.model.experts.swiglu):
            return self._activation(gate) * up
        alpha, limit = self.model.experts.swiglu
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(alpha * gate) * (up.clip(-limit, limit) + 1)

    def _mixture(self, experts: Experts, x: jax.Array, wanted: jax.Array | None) -> jax.Array:
        """Of x [tokens, width]. Each product has a row for each token and each expert it chose."""
        shares, index = self._route(experts, x, is_cached=wanted is not None)
        split = self.settings.split
        index = index if split is None else split.own_experts(index)
        index = (index if wanted is None else jnp.where(wanted.reshape(-1, 1), index, -1)).ravel()
        y = self._product("ffn_gate_up_exps", jnp.repeat(x, experts.chosen, 0), index)
        halves = (y[:, ::2], y[:, 1::2]) if self.family.interleaved else jnp.split(y, 2, -1)
        y = self._product("ffn_down_exps", self._gated(*halves), index)
        parts = jnp.unstack(y.reshape(*shares.shape, -1) * shares[..., None], axis=1)
        total = functools.reduce(operator.add, parts)
        return (total if split is None else split.total(total)).astype(x.dtype)

    def _route(
        self, experts: Experts, x: jax.Array, is_cached: bool
    ) -> tuple[jax.Array, jax.Array]:
        """The float32 shares and the numbers of each token's experts, as [tokens, chosen]."""
        router = self.params_of("ffn_gate_inp")
        if is_cached and jax.default_backend() == "cpu":
            # A token at a time: XLA's product sums in an order that depends on the number of rows.
            weight = router["weight"].astype(jnp.float32)
            scores = lax.map(lambda token: weight @ token, x.astype(jnp.float32))
        else:
            scores = float32_matmul(x, router["weight"].T)
        scores = scores + router["bias"] if "bias" in router else scores
        best, index = lax.top_k(scores, experts.chosen)
        odds, others = (jnp.exp(each - best[:, :1]) for each in (best, scores))
        return odds / ordered_sum(odds if experts.normalized else others)[:, None], index

    def _product(self, role: str, x: jax.Array, index: jax.Array) -> jax.Array:
        """Each row by its own expert. A row whose index is -1 costs nothing, and gives zeros."""
        _, stacks, name = self.family.path(role)
        params: Any = self._params(stacks)[name]
        stack, is_used = params["kernel"], index >= 0
        if is_packed(stack):
            named = jnp.where(is_used, index, stack.shape[0])  # To `matmul`, -1 is the last.
            y = matmul(x, stack, index=named, **self.kernel_options)
        else:
            y = (_ragged if self.settings.followed else float_gathered)(x, stack, index)
        y = y + params["bias"][index] if "bias" in params else y
        return jnp.where(is_used[:, None], y, 0)


def _ragged(x: jax.Array, stack: jax.Array, index: jax.Array) -> jax.Array:
    """As one product, which calibration can follow."""
    order, sizes = jnp.argsort(index), jnp.bincount(index, length=stack.shape[0])
    y = lax.ragged_dot(x[order], stack, sizes.astype(jnp.int32), precision="highest")
    return y[jnp.argsort(order)]
