"""What the model families are built from. A layer is packed or float, as its parameter is."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jquant.activations import CacheRounding
from jquant.array import is_packed
from jquant.linen.layers import QuantDense, QuantEmbed, dense_each
from jquant.models.architecture import Architecture
from jquant.ops.matmul import Precision


class Slot(NamedTuple):
    """A tensor that a model needs.

    Attributes:
        name: As in transformers' `state_dict`; so is `shape`.
        role: `"linear"` ([out, in]), `"conv1d"` ([in, out]), `"embedding"`, `"scale"` or `"bias"`.
    """

    name: str
    role: str
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a model computes."""

    dtype: np.dtype
    precision: Precision
    implementation: str
    kv_cache: CacheRounding | None = None


class _FloatEmbed(nn.Embed):
    """Casts the rows that it takes, where `nn.Embed` would cast the table."""

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return jnp.take(self.embedding, inputs, axis=0).astype(self.dtype)


class Part(nn.Module):
    """A module that makes its layers to suit the parameters it is applied to."""

    model: Architecture
    settings: Settings

    def project(self, x: jax.Array, **widths: int) -> list[jax.Array]:
        """Applies linear layers, given as name=features, to one input."""
        layers = [self._dense(name, features) for name, features in widths.items()]
        packed = [layer for layer in layers if isinstance(layer, QuantDense)]
        fused = iter(dense_each(packed, x) if packed else ())
        return [next(fused) if isinstance(layer, QuantDense) else layer(x) for layer in layers]

    def embedding(self, name: str, rows: int) -> nn.Embed:
        options: Any = dict(features=self.model.width, dtype=self.settings.dtype, name=name)
        if is_packed(self.get_variable("params", name)["embedding"]):
            return QuantEmbed(rows, **options, **self._kernel_options())
        return _FloatEmbed(rows, **options)

    def head(self, x: jax.Array, table: nn.Embed) -> jax.Array:
        if self.model.tied:
            return table.attend(x)
        return self.project(x, lm_head=self.model.vocabulary)[0]

    def block(self, block: "Part", name: str, *args: Any) -> Any:
        """Applies a block under a `jit` of its own, so that equal blocks are traced once."""
        return _apply(block, self.get_variable("params", name), *args)

    def _dense(self, name: str, features: int) -> nn.Dense:
        params: Mapping[str, Any] = self.get_variable("params", name)
        options: Any = dict(use_bias="bias" in params, dtype=self.settings.dtype, name=name)
        if is_packed(params["kernel"]):
            return QuantDense(features, **options, **self._kernel_options())
        return nn.Dense(features, **options, precision="highest")

    def _kernel_options(self) -> dict[str, Any]:
        return dict(precision=self.settings.precision, implementation=self.settings.implementation)


@functools.partial(jax.jit, static_argnums=0)
def _apply(block: Part, params: Mapping[str, Any], *args: Any) -> Any:
    return block.apply({"params": params}, *args)
