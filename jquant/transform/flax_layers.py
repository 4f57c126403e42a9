"""What the linen and the NNX layers share."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from jquant.array import QuantArray, check, is_packed, matrix_size
from jquant.array.ops.decode import take
from jquant.array.ops.matmul import Precision, matmul_each
from jquant.formats.scheme import Scheme
from jquant.params.shard import annotated
from jquant.quantizer.foreign.methods import stored_for
from jquant.quantizer.quantize import quantize
from jquant.quantizer.tree import with_activations
from jquant.utils.errors import naming

SchemeLike = str | Scheme | None


def packed_initializer(
    initializer: Callable[..., Any], scheme: str | Scheme, axis: int
) -> Callable[..., Any]:
    """Packs what `initializer` gives, inside any box that carries its partitioning."""

    def initialize(key: jax.Array, *args: Any) -> Any:
        rounding_key = jax.random.fold_in(key, 1)
        floats = initializer(key, *args)
        packed = jax.tree.map(lambda w: quantize(w, scheme, axis=axis, key=rounding_key), floats)
        if isinstance(packed, nn.Partitioned):
            return packed.replace(value=annotated(packed.value, packed, new=True))
        return packed

    return initialize


def checked(layer: str, weight: Any, scheme: SchemeLike, shape: tuple[int, int]) -> QuantArray:
    """The weight as the layer declares it, or an error. Flax itself compares only leaf shapes."""
    with naming(layer):
        if not is_packed(weight):
            raise ValueError(
                f"the layer needs a packed weight, but was given {type(weight).__name__}. "
                "Pack float parameters with jquant.quantize_tree."
            )
        check(weight)
        if weight.shape != shape:
            raise ValueError(f"the weight has shape {weight.shape}, but the layer needs {shape}.")
        if scheme is not None and weight.scheme != stored_for(
            Scheme.parse(scheme), *matrix_size(weight)
        ):
            raise ValueError(
                f"the weight is {weight.scheme}, but the layer declares {Scheme.parse(scheme)}. "
                "Make them agree, or leave `scheme` out to accept any."
            )
        return with_activations(weight, Scheme.parse(scheme).activations) if scheme else weight


def refuse_dot_general(*hooks: object) -> None:
    if any(hook not in (None, lax.dot_general) for hook in hooks):
        raise ValueError(
            "A custom dot_general cannot take a packed weight. Remove it, or use a float layer."
        )


def is_plain(layer: Any, promote_dtype: Any) -> bool:
    """Whether a Flax layer has no hook of its own."""
    hooks = "dot_general", "dot_general_cls", "einsum_op", "promote_dtype"
    usual = None, lax.dot_general, jnp.einsum, promote_dtype
    return all(getattr(layer, hook, None) in usual for hook in hooks)


def affine(
    x: jax.Array,
    weights: Sequence[tuple[QuantArray, jax.Array | None]],
    *,
    dtype: Any,
    implementation: str,
    precision: Precision,
) -> list[jax.Array]:
    """`x @ kernel + bias` for each pair, in `dtype` or else in the type that they promote to."""
    if dtype is None:
        dtype = jnp.result_type(x, *(w.dtype for pair in weights for w in pair if w is not None))
    kernels = [kernel.astype(dtype) for kernel, _ in weights]
    x = jnp.asarray(x, dtype)
    products = matmul_each(x, kernels, implementation=implementation, precision=precision)
    return [
        y if bias is None else y + bias.astype(dtype).reshape(*[1] * (y.ndim - 1), -1)
        for y, (_, bias) in zip(products, weights, strict=True)
    ]


def embed(table: QuantArray, ids: jax.Array, dtype: Any) -> jax.Array:
    # Flax's own layers give a table of one row for every id.
    return take(table, jnp.zeros_like(ids) if table.shape[0] == 1 else ids, dtype=dtype)
