"""The layers of a transformer, by role. A layer is packed or float, as its parameter is."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jquant.architectures.description import Architecture, Family
from jquant.architectures.registry import family_of
from jquant.architectures.roles import ROLES
from jquant.array import is_packed
from jquant.array.ops.backends import default_platform
from jquant.array.ops.gpu import fusions
from jquant.array.ops.matmul import Precision
from jquant.formats.activations import CacheRounding
from jquant.linen.layers import QuantDense, QuantEmbed, dense_each
from jquant.models.network.norms import normalize
from jquant.models.placement.mesh import Split
from jquant.models.placement.streaming import fetch_block, streamed


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a model computes. If it is `followed`, calibration is tracing its float weights."""

    dtype: np.dtype
    precision: Precision
    implementation: str
    kv_cache: CacheRounding | None = None
    split: Split | None = None
    followed: bool = False

    @property
    def on_gpu(self) -> bool:
        """Whether to offer the GPU's kernels for the small steps between the products."""
        return self.implementation != "xla" and default_platform() == "cuda"


class _FloatEmbed(nn.Embed):
    """Casts the rows that it takes, where `nn.Embed` would cast the table."""

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return jnp.take(self.embedding, inputs, axis=0).astype(self.dtype)


class Part(nn.Module):
    """A module that makes its layers to suit the parameters it is applied to."""

    model: Architecture
    settings: Settings

    @property
    def family(self) -> Family:
        return family_of(self.model)

    def project(self, x: jax.Array, *roles: str) -> list[jax.Array]:
        """Applies linear layers to one input. Those that are packed share a kernel."""
        layers = [self._dense(role) for role in roles]
        packed = [layer for layer in layers if isinstance(layer, QuantDense)]
        fused = iter(dense_each(packed, x) if packed else ())
        return [next(fused) if isinstance(layer, QuantDense) else layer(x) for layer in layers]

    def project_back(self, x: jax.Array, role: str) -> jax.Array:
        """Applies the linear layer that ends a branch, of whose inputs a device may have a part."""
        split, params = self.settings.split, self._params(self._name(role))
        if split is None or not split.tensor:
            return self.project(x, role)[0]
        # The bias waits for the sum, or each device would add it.
        y = split.summed(role, params["kernel"], self._dense(role, biased=False), x)
        return y + params["bias"] if "bias" in params else y

    def normalize(self, role: str, x: jax.Array) -> jax.Array:
        """x as it is, if the model has no such norm."""
        if (params := self.params_of(role)) is None:
            return x
        options = self.model.epsilon, self.family.norm == "layer", self.family.norm_offset
        return normalize(x, params, *options).astype(self.settings.dtype)

    def add_and_normalize(self, role: str, x: jax.Array, branch: jax.Array) -> Sequence[jax.Array]:
        """`x + branch`, and that through a norm; on a GPU, in one launch."""
        params, offset = self.params_of(role), self.family.norm_offset
        if params and self.family.norm == "rms" and self.settings.on_gpu and fusions.normalizes(x):
            scale = params["scale"].astype(jnp.float32) + offset if offset else params["scale"]
            return _fused_norm(self.model.epsilon)(x, branch, scale)
        return (x := x + branch), self.normalize(role, x)

    def params_of(self, role: str) -> Any:
        """Those of a layer in this module, or None if it has none with that role."""
        return self._params(self._name(role)) if self.family.has(role) else None

    def without_padding(self, x: jax.Array, real: jax.Array | None) -> jax.Array:
        """x [batch, tokens, features] with -0 at padding: rows that the CPU's products skip."""
        return x if real is None or self.settings.on_gpu else jnp.where(real[..., None], x, -0.0)

    def look_up(self, role: str, ids: jax.Array) -> tuple[jax.Array, nn.Embed]:
        """The rows of a table, and its layer."""
        split, table = self.settings.split, self._embedding(self._name(role))
        return table(ids) if split is None else split.looked_up(role, table, ids), table

    def head(self, x: jax.Array, table: nn.Embed) -> jax.Array:
        """Float32 logits."""
        logits = table.attend(x) if self.model.tied else self.project(x, "output")[0]
        logits = scaled(logits.astype(jnp.float32), 1 / self.model.logit_divisor)
        return soft_capped(logits, self.model.logit_cap)

    def block(self, block: "Part", name: str, x: jax.Array, *args: Any) -> Any:
        """Applies a block under a `jit` of its own, so that equal blocks are traced once."""
        params = fetch_block(self._params(name), after=x)
        if self.settings.split is not None:
            params = self.settings.split.own(params, after=x)
        return _apply(block, params, x, *args)

    def _name(self, role: str) -> str:
        return self.family.path(role)[-1]

    def _params(self, name: str) -> dict[str, Any]:
        return self.get_variable("params", name)

    def _embedding(self, name: str) -> nn.Embed:
        options: Any = dict(features=self.model.width, dtype=self.settings.dtype, name=name)
        params = self._params(name)
        rows = params["embedding"].shape[0]
        if is_packed(params["embedding"]):
            return streamed(QuantEmbed(rows, **options, **self.kernel_options), params)
        return streamed(_FloatEmbed(rows, **options), params)

    def _dense(self, role: str, biased: bool = True) -> nn.Dense:
        name, features = self._name(role), self.model.size(ROLES[role].axes[0])
        params = self._params(name)
        biased = biased and "bias" in params
        options: Any = dict(use_bias=biased, dtype=self.settings.dtype, name=name)
        if is_packed(params["kernel"]):
            return streamed(QuantDense(features, **options, **self.kernel_options), params)
        return streamed(nn.Dense(features, **options, precision="highest"), params)

    @property
    def kernel_options(self) -> dict[str, Any]:
        return dict(precision=self.settings.precision, implementation=self.settings.implementation)


def scaled(x: jax.Array, factor: float) -> jax.Array:
    return x if factor == 1 else x * factor


def soft_capped(x: jax.Array, cap: Any) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


@functools.cache
def _fused_norm(epsilon: float) -> Callable[..., Sequence[jax.Array]]:
    def definition(x: jax.Array, branch: jax.Array, scale: jax.Array) -> list[Any]:
        return [x := x + branch, normalize(x, {"scale": scale}, epsilon, centers=False)]

    kernel = functools.partial(fusions.add_and_normalize, epsilon=epsilon)
    return fusions.fused(definition, kernel)


@functools.partial(jax.jit, static_argnums=0)
def _apply(block: Part, params: Mapping[str, Any], *args: Any) -> Any:
    return block.apply({"params": params}, *args)
