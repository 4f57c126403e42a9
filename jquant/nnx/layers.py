"""Drop-in replacements for `nnx.Linear` and `nnx.Embed`."""

from typing import Any

import jax
from flax import nnx

from jquant.array import QuantArray
from jquant.array.ops.matmul import Precision, check_options
from jquant.params.shard import annotated
from jquant.quantizer.quantize import quantize
from jquant.transform import flax_layers
from jquant.transform.flax_layers import SchemeLike


class Packed(nnx.Variable):
    """Holds a QuantArray. It is no `nnx.Param`, so gradients and optimizers pass it by.

    It is built as any `nnx.Variable` is, and `get_value()` gives the QuantArray.
    """


class QuantLinear(nnx.Linear):
    """`nnx.Linear` with a packed kernel.

    Args:
        in_features, out_features: The sizes of the last axis of the input, and of the output.
        scheme: How the kernel is packed. None accepts any packed kernel, and initializes nf4.
        implementation: As in `jquant.matmul`, and so is `precision`.
        rngs: Seeds the first weights, and any stochastic rounding.
        **options: The other keywords of `nnx.Linear`, such as `use_bias`, `dtype` and `precision`.
            A `dot_general` of your own is refused.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        scheme: SchemeLike = None,
        implementation: str = "auto",
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, rngs=rngs, **options)
        check_options(implementation, self.precision)
        flax_layers.refuse_dot_general(self.dot_general)
        self.scheme, self.implementation = scheme, implementation
        self.kernel = _pack(self.kernel, scheme or "nf4", -2, rngs)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        shape = self.in_features, self.out_features
        kernel = flax_layers.checked("QuantLinear", _weight(self.kernel), self.scheme, shape)
        bias = None if self.bias is None else self.bias[...]
        (inputs,) = self.promote_dtype((inputs,), dtype=self.dtype, inexact=False)
        dtype = self.preferred_element_type or self.dtype
        return _product(self, inputs, kernel, bias, dtype, out_sharding)


class QuantEmbed(nnx.Embed):
    """`nnx.Embed` with a packed table, of which a call decodes only the rows asked for.

    Args:
        num_embeddings, features: The number of rows, and the length of each.
        scheme: How the table is packed, along its features. None accepts any packed table, and
            initializes int8.
        implementation, precision: For `attend`, as in `jquant.matmul`.
        rngs: Seeds the first table, and any stochastic rounding.
        **options: The other keywords of `nnx.Embed`, such as `dtype` and `embedding_init`.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        scheme: SchemeLike = None,
        implementation: str = "auto",
        precision: Precision = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(num_embeddings, features, rngs=rngs, **options)
        check_options(implementation, precision)
        self.scheme, self.implementation, self.precision = scheme, implementation, precision
        self.embedding = _pack(self.embedding, scheme or "int8", -1, rngs)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return placed(flax_layers.embed(self._table(), inputs, self.dtype), out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        """`query @ table.T` from the same packed table, for a tied output head.

        Args:
            query: Activations [..., features].
            out_sharding: If given, the result is resharded to it.

        Returns:
            Logits [..., num_embeddings].
        """
        return _product(self, query, self._table().T, None, self.dtype, out_sharding)

    def _table(self) -> QuantArray:
        shape = self.num_embeddings, self.features
        return flax_layers.checked("QuantEmbed", _weight(self.embedding), self.scheme, shape)


def _weight(variable: nnx.Variable) -> Any:
    return annotated(variable.get_value(), variable)


def _pack(weight: nnx.Variable, scheme: Any, axis: int, rngs: nnx.Rngs) -> Any:
    # Drawing a key only when it is needed keeps later layers' weights those of the float model.
    key = rngs.params() if getattr(scheme, "rounding", None) == "stochastic" else None
    packed = Packed(annotated(quantize(weight[...], scheme, axis=axis, key=key), weight, new=True))
    packed.set_metadata(**weight.get_metadata())
    return packed


def _product(
    layer: QuantLinear | QuantEmbed,
    x: jax.Array,
    kernel: QuantArray,
    bias: jax.Array | None,
    dtype: Any,
    out_sharding: Any,
) -> jax.Array:
    options: dict[str, Any] = dict(implementation=layer.implementation, precision=layer.precision)
    return placed(flax_layers.affine(x, [(kernel, bias)], dtype=dtype, **options)[0], out_sharding)


def placed(y: jax.Array, sharding: Any) -> jax.Array:
    return y if sharding is None else jax.sharding.reshard(y, sharding)
