"""Operators of single elements."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def _divide(x: Array, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    if rounding_mode is None:
        return x / y
    is_whole = jnp.issubdtype(jnp.result_type(x, y), jnp.integer)
    return (x - jnp.fmod(x, y)) // y if is_whole else jnp.trunc(x / y)


def scaled(y: Any, alpha: Any) -> Any:
    return y if alpha == 1 else y * alpha


def _power(x: Any, y: Any) -> Array:
    """A whole exponent becomes products, which are faster."""
    return jnp.power(x, int(y) if isinstance(y, float) and y.is_integer() else y)


def _gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(x)
    return x / 2 * (1 + lax.erf(x * 0.5**0.5))  # JAX's own goes by erfc, which is slower.


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.minimum(x, 0) * input_scale))


def _dropout(x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    if train and p:
        raise ValueError("it drops values at random even in evaluation mode. Set its rate to 0.")
    return x, jnp.ones(x.shape, bool)


_UNARY = """abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh exp exp2 expm1 floor
isinf isnan log log10 log1p log2 logical_not reciprocal round sin sinh sqrt tan tanh trunc"""
_BINARY = "atan2 logical_and logical_or logical_xor maximum minimum"
# Each has an overload for a tensor, and one for a number.
_OVERLOADED: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: jnp.add(x, scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: jnp.subtract(x, scaled(y, alpha)),
    "mul": jnp.multiply,
    "div": jnp.divide,
    "fmod": jnp.fmod,
    "remainder": jnp.remainder,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "ge": jnp.greater_equal,
    "gt": jnp.greater,
    "le": jnp.less_equal,
    "lt": jnp.less,
    "bitwise_and": jnp.bitwise_and,
    "bitwise_or": jnp.bitwise_or,
    "bitwise_xor": jnp.bitwise_xor,
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
}

OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in f"{_UNARY} {_BINARY}".split()},
    **{f"{name}.Tensor {name}.Scalar": function for name, function in _OVERLOADED.items()},
    "div.Tensor_mode div.Scalar_mode": _divide,
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": _power,
    "round.decimals": jnp.round,
    "neg": jnp.negative,
    "sign": lambda x: (x > 0).astype(int) - (x < 0),
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "gelu": _gelu,
    "elu": _elu,
    "leaky_relu": jax.nn.leaky_relu,
    "hardtanh": lambda x, low=-1, high=1: jnp.clip(x, low, high),
    "clamp clamp.Tensor": jnp.clip,
    "where.self": lambda condition, x, y: jnp.where(condition.astype(bool), x, y),
    "native_dropout": _dropout,
    # Rotary embeddings are often written with complex numbers.
    "polar": lambda length, angle: lax.complex(length * jnp.cos(angle), length * jnp.sin(angle)),
    "view_as_complex": lambda x: lax.complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
}
