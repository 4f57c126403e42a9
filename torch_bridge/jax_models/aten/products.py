"""Products of float matrices, written so that `jquant.quantize_function` can follow a weight."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.jax_models.aten.pointwise import scaled

# From this many scores a head, a CPU is faster with one head at a time, which stays in its cache.
_MANY_SCORES = 2**19


def _addmm(bias: Array, x: Array, w: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    return scaled(x @ w, alpha) + (scaled(bias, beta) if beta else 0)


def _linear(x: Array, w: Array, bias: Array | None = None) -> Array:
    y = jnp.tensordot(x, w, (-1, -1))
    return y if bias is None else y + bias


def _grouped_mm(x: Array, w: Array, offs: Array | None = None) -> Array:
    if (x.ndim, w.ndim) != (2, 3) or offs is None:
        raise ValueError(f"only rows times a stack are supported, not {x.shape} and {w.shape}.")
    return lax.ragged_dot(x, w, jnp.diff(offs, prepend=0))


def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    if dropout_p:
        raise ValueError("it drops values at random even in evaluation mode. Set its rate to 0.")
    if enable_gqa:
        k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    if is_causal:
        mask = jnp.tri(q.shape[-2], k.shape[-2], dtype=bool)
    attend = functools.partial(_attend, q.shape[-1] ** -0.5 if scale is None else scale)
    operands = [q, k, v] if mask is None else [q, k, v, jnp.atleast_2d(mask)]
    scores = q.shape[-2] * k.shape[-2]
    if jax.export.is_symbolic_dim(scores) or scores < _MANY_SCORES or q.ndim == 2:
        return attend(*operands)
    return lax.platform_dependent(
        *operands, cpu=functools.partial(_by_head, attend), default=attend
    )


def _attend(scale: float, q: Array, k: Array, v: Array, mask: Array | None = None) -> Array:
    scores = jnp.matmul(q, k.mT, preferred_element_type=float) * scale
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    # A query that may see no key gives zeros.
    peak = lax.stop_gradient(scores.max(-1, keepdims=True)).clip(jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    y = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=float)
    return y / jnp.where(total == 0, 1, total)


def _by_head(attend: Callable[..., Array], *operands: Array) -> Array:
    heads = jnp.broadcast_shapes(*(x.shape[:-2] for x in operands))

    def one(head: Array) -> Array:
        place = jnp.unravel_index(head, heads)
        # An index past the end is clipped, which is how an axis of size 1 broadcasts.
        return attend(*(x.at[place[len(heads) + 2 - x.ndim :]].get(mode="clip") for x in operands))

    y = lax.map(one, jnp.arange(math.prod(heads)))
    return y.reshape(*heads, *y.shape[1:])


OPS: dict[str, Callable[..., Any]] = {
    "mm bmm": jnp.matmul,
    "addmm": _addmm,
    "linear": _linear,
    "_grouped_mm transformers::grouped_mm_fallback": _grouped_mm,
    "scaled_dot_product_attention": _attention,
}
