"""Drop-in replacements for `nn.Dense` and `nn.Embed`."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jquant.array import QuantArray
from jquant.array.ops.matmul import Precision
from jquant.params.shard import annotated
from jquant.transform import flax_layers
from jquant.transform.flax_layers import SchemeLike


class QuantDense(nn.Dense):
    """`nn.Dense` with a packed kernel. It takes the same arguments, and these.

    `init` gives a packed kernel. For trained float parameters, use `jquant.quantize_tree`. A call
    takes inputs [..., in] and gives [..., features].

    Attributes:
        scheme: How the kernel is packed. None accepts any packed kernel, and initializes nf4.
        implementation: As in `jquant.matmul`, and so is `precision`.

    Examples:
        >>> trained = {"params": {"kernel": jnp.eye(64), "bias": jnp.zeros(64)}}
        >>> variables = jquant.quantize_tree(trained, "int8")
        >>> jquant.QuantDense(64).apply(variables, jnp.ones((2, 64))).shape
        (2, 64)
    """

    scheme: SchemeLike = None
    implementation: str = "auto"

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return dense_each([self], inputs)[0]

    @nn.compact
    def _weights(self, in_features: int) -> tuple[QuantArray, jax.Array | None]:
        flax_layers.refuse_dot_general(self.dot_general, self.dot_general_cls)
        initializer = flax_layers.packed_initializer(
            self.kernel_init, self.scheme or "nf4", axis=-2
        )
        kernel = _packed_param(self, "kernel", initializer, (in_features, self.features))
        if not self.use_bias:
            return kernel, None
        return kernel, self.param("bias", self.bias_init, (self.features,), self.param_dtype)


def dense_each(group: Sequence[QuantDense], inputs: jax.Array) -> list[jax.Array]:
    """Applies layers with the same settings to one input, in a single kernel."""
    first = group[0]
    weights = [layer._weights(jnp.shape(inputs)[-1]) for layer in group]
    x: Any = first.promote_dtype(inputs, None, None, dtype=first.dtype, inexact=False)[0]
    options: dict[str, Any] = dict(implementation=first.implementation, precision=first.precision)
    return flax_layers.affine(x, weights, dtype=first.dtype, **options)


class QuantEmbed(nn.Embed):
    """`nn.Embed` with a packed table, of which a call decodes only the rows asked for.

    It takes the same arguments, and these.

    Attributes:
        scheme: How the table is packed, along its features. None accepts any packed table, and
            initializes int8.
        implementation: For `attend`, as in `jquant.matmul`.
        precision: Likewise.
    """

    scheme: SchemeLike = None
    implementation: str = "auto"
    precision: Precision = None

    def setup(self) -> None:
        if not self.has_variable("params", "embedding"):
            self._table()

    @property
    def embedding(self) -> QuantArray:
        """The packed table."""
        return self._table()

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return flax_layers.embed(self._table(), inputs, self.dtype)

    def attend(self, query: jax.Array) -> jax.Array:
        """`query @ table.T` from the same packed table, for a tied output head.

        Args:
            query: Activations [..., features].

        Returns:
            Logits [..., num_embeddings].
        """
        options: dict[str, Any] = dict(implementation=self.implementation, precision=self.precision)
        return flax_layers.affine(query, [(self._table().T, None)], dtype=self.dtype, **options)[0]

    def _table(self) -> QuantArray:
        initializer = flax_layers.packed_initializer(
            self.embedding_init, self.scheme or "int8", axis=-1
        )
        return _packed_param(self, "embedding", initializer, (self.num_embeddings, self.features))


def _packed_param(
    layer: QuantDense | QuantEmbed,
    name: str,
    initializer: Callable[..., Any],
    shape: tuple[int, int],
) -> QuantArray:
    # `param` would trace the quantizer at every call, only to compare shapes.
    if layer.has_variable("params", name):
        box: Any = layer.get_variable("params", name)
    else:
        box = layer.param(name, initializer, shape, layer.param_dtype, unbox=False)
    # Flax would give the same spec to every leaf, whatever its shape.
    weight = annotated(box.value, box) if isinstance(box, nn.Partitioned) else nn.meta.unbox(box)
    return flax_layers.checked(
        ".".join(layer.path) or type(layer).__name__, weight, layer.scheme, shape
    )
