"""Sends linen's own layers to a box that stands in for their weight.

Flax unboxes a parameter as a layer reads it, so a box that decodes makes any layer right. The
interceptor then gives the layers that it knows a way around the decoding.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.linen.dtypes import promote_dtype

from jquant.transform import contraction, stacks


class Box(nn.meta.AxisMetadata):
    """Stands in for a weight during one `apply`."""

    @property
    def dtype(self) -> Any:
        raise NotImplementedError

    def einsum(self, equation: str, x: jax.Array, dtype: Any) -> jax.Array:
        raise NotImplementedError

    def embed(self, ids: jax.Array, dtype: Any) -> jax.Array:
        raise NotImplementedError

    def seen_in_convolution(self) -> None:
        pass

    def replace_boxed(self, value: Any) -> "Box":
        return self

    def add_axis(self, index: int, params: dict[Any, Any]) -> "Box":
        return self

    # `variables` and `get_variable` do not unbox, and a tied head often reads its table by them.
    def __jax_array__(self) -> jax.Array:
        return self.unbox()

    def __getitem__(self, index: Any) -> jax.Array:
        return self.unbox()[index]

    def __getattr__(self, name: str) -> Any:
        if name not in stacks.ARRAY_METHODS:
            raise AttributeError(name)
        return getattr(self.unbox(), name)


def interceptor(call: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
    layer = context.module
    if isinstance(layer, nn.Conv | nn.ConvLocal | nn.ConvTranspose) and (
        box := _box(layer, "kernel")
    ):
        box.seen_in_convolution()
    name, handler = _HANDLERS.get(context.orig_method.func, ("", None))
    if handler and (box := _box(layer, name)) and contraction.is_plain(layer, promote_dtype):
        return handler(layer, box, *args, **kwargs)
    return call(*args, **kwargs)


def _box(layer: nn.Module, name: str) -> Box | None:
    value: Any = layer.get_variable("params", name) if layer.scope else None
    return value if isinstance(value, Box) else None


def _affine(layer: Any, box: Box, equation: str, x: jax.Array) -> jax.Array:
    bias = None
    if getattr(layer, "use_bias", False):
        if not layer.has_variable("params", "bias"):
            raise ValueError(f"{'.'.join(layer.path)} uses a bias, but the variables have none.")
        bias = nn.meta.unbox(layer.get_variable("params", "bias"))
    dtype = contraction.result_type(layer, x, box.dtype, bias)
    return contraction.add_bias(equation, box.einsum(equation, x, dtype), bias)


def _dense(layer: nn.Dense, box: Box, inputs: jax.Array) -> jax.Array:
    return _affine(layer, box, contraction.DENSE, inputs)


def _dense_general(layer: nn.DenseGeneral, box: Box, inputs: jax.Array) -> jax.Array:
    axes = np.atleast_1d(layer.axis).tolist(), np.atleast_1d(layer.batch_dims).tolist()
    equation = contraction.general_equation(inputs.ndim, *axes, np.size(layer.features))
    return _affine(layer, box, equation, inputs)


def _einsum(layer: nn.Einsum, box: Box, inputs: jax.Array, einsum_str: Any = None) -> jax.Array:
    return _affine(layer, box, nn.merge_param("einsum_str", layer.einsum_str, einsum_str), inputs)


def _embed(layer: nn.Embed, box: Box, inputs: jax.Array) -> jax.Array:
    return box.embed(inputs, layer.dtype)


def _attend(layer: nn.Embed, box: Box, query: jax.Array) -> jax.Array:
    return _affine(layer, box, contraction.ATTEND, query)


def _embed_setup(layer: Any, box: Box) -> None:
    """`setup` would decode the whole table. This instance decodes it only if someone asks."""
    object.__setattr__(layer, "__class__", _with_lazy_table(layer.__class__))


@functools.cache
def _with_lazy_table(cls: type) -> type:
    if isinstance(getattr(cls, "embedding", None), property):
        return cls
    lazy: Any = type(cls.__name__, (cls,), {})
    lazy.embedding = property(lambda self: nn.meta.unbox(self.get_variable("params", "embedding")))
    return lazy


# By the method and not the class, so that a subclass's own method is never skipped.
_HANDLERS: dict[Any, tuple[str, Callable[..., Any]]] = {
    inspect.unwrap(nn.Dense.__call__): ("kernel", _dense),
    inspect.unwrap(nn.DenseGeneral.__call__): ("kernel", _dense_general),
    inspect.unwrap(nn.Einsum.__call__): ("kernel", _einsum),
    inspect.unwrap(nn.Embed.__call__): ("embedding", _embed),
    inspect.unwrap(nn.Embed.attend): ("embedding", _attend),
    inspect.unwrap(nn.Embed.setup): ("embedding", _embed_setup),
}
