"""What NNX's own layers become in a converted model."""

import functools
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jquant.nnx.layers import QuantEmbed, QuantLinear, placed
from jquant.transform import contraction, flax_layers, stacks


class FusedLinear(QuantLinear):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _affine(self, self.kernel, contraction.DENSE, inputs, out_sharding)


class FusedLinearGeneral(nnx.LinearGeneral):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _affine(self, self.kernel, _general(self, inputs.ndim), inputs, out_sharding)


class FusedEinsum(nnx.Einsum):
    def __call__(
        self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        return _affine(self, self.kernel, einsum_str or self.einsum_str, inputs, out_sharding)


class FusedEmbed(QuantEmbed):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = stacks.select(self.embedding.for_layer("Embed"))
        return placed(flax_layers.embed(table, inputs, self.dtype), out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _affine(self, self.embedding, contraction.ATTEND, query, out_sharding)


_FUSED: dict[Any, Any] = {
    nnx.Linear: FusedLinear,
    nnx.LinearGeneral: FusedLinearGeneral,
    nnx.Einsum: FusedEinsum,
    nnx.Embed: FusedEmbed,
}


def geometry(layer: nnx.Module) -> tuple[str, tuple[int, ...], str] | None:
    """The name and the shape of a known layer's weight, and its einsum."""
    match layer:
        case nnx.Linear():
            return "kernel", (layer.in_features, layer.out_features), contraction.DENSE
        case nnx.Embed():
            return "embedding", (layer.num_embeddings, layer.features), contraction.ATTEND
        case nnx.Einsum():
            return "kernel", tuple(layer.kernel_shape), layer.einsum_str
        case nnx.LinearGeneral():
            shape = *layer.batch_axis.values(), *layer.in_features, *layer.out_features
            # Any rank that keeps axes counted from the two ends apart gives the same view.
            return "kernel", shape, _general(layer, 26)
    return None


def fused_class(layer: nnx.Module) -> type | None:
    """The class that fuses a layer, unless the layer computes in a way of its own."""
    return _fused_class(type(layer)) if contraction.is_plain(layer, promote_dtype) else None


@functools.cache
def _fused_class(cls: type) -> type | None:
    for base, fused in _FUSED.items():
        if issubclass(cls, fused):
            return cls
        methods = [name for name in ("__call__", "attend") if hasattr(base, name)]
        if all(getattr(cls, name, None) is getattr(base, name) for name in methods):
            return fused if cls is base else type(cls.__name__, (fused, cls), {})
    return None


def _general(layer: nnx.LinearGeneral, rank: int) -> str:
    return contraction.general_equation(rank, layer.axis, layer.batch_axis, len(layer.out_features))


def _affine(layer: Any, weight: Any, equation: str, x: jax.Array, out_sharding: Any) -> jax.Array:
    stored = weight.for_layer(type(layer).__name__)
    bias = None if getattr(layer, "bias", None) is None else layer.bias[...]
    dtype = contraction.result_type(layer, x, weight.dtype, bias)
    options = contraction.Options(layer.implementation, layer.precision)
    y = contraction.einsum(equation, x, stored, weight.layer_shape, dtype, options)
    return placed(contraction.add_bias(equation, y, bias), out_sharding)
