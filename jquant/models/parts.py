"""What the model families are built from. A layer is packed or float, as its parameter is."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jquant.activations import CacheRounding
from jquant.array import is_packed
from jquant.gpu import fusions
from jquant.linen.layers import QuantDense, QuantEmbed, dense_each
from jquant.models.architecture import Architecture
from jquant.models.split import Split
from jquant.models.streaming import fetched, streamed
from jquant.ops.backends import default_platform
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
    split: Split | None = None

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

    def project(self, x: jax.Array, **widths: int) -> list[jax.Array]:
        """Applies linear layers, given as name=features, to one input."""
        layers = [self._dense(name, features) for name, features in widths.items()]
        packed = [layer for layer in layers if isinstance(layer, QuantDense)]
        fused = iter(dense_each(packed, x) if packed else ())
        return [next(fused) if isinstance(layer, QuantDense) else layer(x) for layer in layers]

    def merge(self, x: jax.Array, name: str, features: int) -> jax.Array:
        """Applies the linear layer that ends a branch, of whose inputs a device may have a part."""
        split, params = self.settings.split, self._params(name)
        if split is None or not split.tensor:
            return self.project(x, **{name: features})[0]
        layer = self._dense(name, features, biased=False)
        y = split.summed((*self.path, name), params["kernel"], layer, x)
        return y + params["bias"] if "bias" in params else y

    def add_and_normalize(self, name: str, x: jax.Array, branch: jax.Array) -> Sequence[jax.Array]:
        """`x + branch`, and that through the named RMS norm."""
        fused = self.settings.on_gpu and fusions.normalizes(x)
        return _add_and_normalize(self.model.epsilon, fused)(x, branch, self._params(name)["scale"])

    def look_up(self, name: str, ids: jax.Array) -> tuple[jax.Array, nn.Embed]:
        """The rows of a table, and its layer."""
        split, table = self.settings.split, self._embedding(name)
        return table(ids) if split is None else split.looked_up(name, table, ids), table

    def head(self, x: jax.Array, table: nn.Embed) -> jax.Array:
        if self.model.tied:
            return table.attend(x)
        return self.project(x, lm_head=self.model.vocabulary)[0]

    def block(self, block: "Part", name: str, x: jax.Array, *args: Any) -> Any:
        """Applies a block under a `jit` of its own, so that equal blocks are traced once."""
        params = fetched(self._params(name), after=x)
        if self.settings.split is not None:
            params = self.settings.split.own(params, after=x)
        return _apply(block, params, x, *args)

    def _params(self, name: str) -> dict[str, Any]:
        return self.get_variable("params", name)

    def _embedding(self, name: str) -> nn.Embed:
        options: Any = dict(features=self.model.width, dtype=self.settings.dtype, name=name)
        params = self._params(name)
        rows = params["embedding"].shape[0]
        if is_packed(params["embedding"]):
            return streamed(QuantEmbed(rows, **options, **self._kernel_options()), params)
        return streamed(_FloatEmbed(rows, **options), params)

    def _dense(self, name: str, features: int, biased: bool = True) -> nn.Dense:
        params = self._params(name)
        biased = biased and "bias" in params
        options: Any = dict(use_bias=biased, dtype=self.settings.dtype, name=name)
        if is_packed(params["kernel"]):
            return streamed(QuantDense(features, **options, **self._kernel_options()), params)
        return streamed(nn.Dense(features, **options, precision="highest"), params)

    def _kernel_options(self) -> dict[str, Any]:
        return dict(precision=self.settings.precision, implementation=self.settings.implementation)


@functools.cache
def _add_and_normalize(epsilon: float, fused: bool) -> Callable[..., Sequence[jax.Array]]:
    def definition(x: jax.Array, branch: jax.Array, scale: jax.Array) -> list[Any]:
        norm = nn.RMSNorm(epsilon, x.dtype, parent=None)
        return [x := x + branch, norm.apply({"params": {"scale": scale}}, x)]

    kernel = functools.partial(fusions.add_and_normalize, epsilon=epsilon)
    return fusions.fused(definition, kernel) if fused else definition


@functools.partial(jax.jit, static_argnums=0)
def _apply(block: Part, params: Mapping[str, Any], *args: Any) -> Any:
    return block.apply({"params": params}, *args)
