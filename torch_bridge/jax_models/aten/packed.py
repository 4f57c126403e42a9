"""jquant's own operators. Each of a weight's parts stands for all of it, as [..., in, out].

That is a float array while `jquant.quantize_function` traces.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

import jquant
from jquant.array import is_packed
from torch_bridge.jax_models.aten.indexing import from_zero


def _product(x: Array, w: Any, precision: Any, implementation: str, index: Any = None) -> Array:
    if not is_packed(w):
        return x @ w if index is None else jnp.einsum("ri,rio->ro", x, jnp.take(w, index, 0))
    # In torch, "cpu" can only say that a kernel must serve. JAX may have one for another device.
    implementation = "xla" if implementation in ("torch", "xla") else "auto"
    options = dict(precision=precision, implementation=implementation, index=index)
    return jquant.matmul(x, w.astype(x.dtype), **options)


def _linear(x: Array, bias: Array | None, parts: Sequence[Any], form: str, *options: str) -> Array:
    y = _product(x, parts[0], *options)
    return y if bias is None else y + bias


def _gathered(x: Array, index: Array, parts: Sequence[Any], form: str, *options: str) -> Array:
    return _product(x, parts[0], *options, index=index)  # type: ignore[misc]


def _decode(parts: Sequence[Any], form: str, dtype: Any, ids: Array | None) -> Array:
    ids = None if ids is None else from_zero(ids)
    if not is_packed(w := parts[0]):
        return w.mT if ids is None else jnp.take(w.T, ids, 0)
    return jquant.dequantize(w.T) if ids is None else jquant.take(w.T, ids)


OPS: dict[str, Callable[..., Any]] = {
    "jquant::linear": _linear,
    "jquant::gathered": _gathered,
    "jquant::decode": _decode,
}
