"""A product that rounds its operands as it trains. Both frameworks' layers are built on it.

The forward pass packs the weight and reads that back, so a packed model computes what was trained.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.array import QuantArray, with_spec
from jquant.array.ops.codes import limits, nearest_value
from jquant.array.ops.decode import dequantize
from jquant.array.ops.matmul import matmul
from jquant.array.ops.rounding import rotated, rounded
from jquant.array.sharding.placement import all_gather
from jquant.config.recipe import Recipe
from jquant.formats.activations import TOPS, check_blocks
from jquant.formats.scheme import Scheme
from jquant.quantizer.inputs import Inputs
from jquant.quantizer.tree import quantize_layer
from jquant.training.fake import passing_through
from jquant.training.grids import divide
from jquant.training.packing import from_positions


class Tracked(NamedTuple):
    """A layer's static scale for its inputs, and how many batches have shaped it."""

    input_scale: Any
    batches: Any

    @classmethod
    def initial(cls, stack: tuple[int, ...] = ()) -> "Tracked":
        return cls(jnp.ones(stack, jnp.float32), jnp.zeros(stack, jnp.int32))


def track(recipe: Recipe, x: jax.Array, old: Tracked, training: bool) -> tuple[jax.Array, Tracked]:
    """The scale to round x [..., in] with, and the layer's new state."""
    how, (scale, count) = recipe.activations, old
    check_blocks(how.hadamard, x.shape[-1])
    own = _scale_of(Inputs(how).map_inputs(lax.stop_gradient(x)), TOPS[str(how.format)], recipe)
    if not training or x.size == 0:
        # Paddle would round an untrained layer's inputs to whole numbers.
        return jnp.where(count > 0, scale, own), old
    online = count < recipe.online_steps
    rate = jnp.where(online, 1 / (count + 1), recipe.moving_rate)
    new = Tracked((1 - rate) * scale + rate * own, count + 1)
    return jnp.where(online, own, new.input_scale), new


@functools.partial(jax.jit, static_argnames="recipe")
def packed(recipe: Recipe, w: jax.Array, scale: jax.Array | None = None) -> QuantArray:
    """A weight [..., in, out], as the forward pass has it. `scale` broadcasts to its stack."""
    how, scheme = recipe.activations, dataclasses.replace(recipe.scheme, activations=None)
    # XLA would fold a constant weight, and then misreads the bits of one that it has transposed.
    mapped = Inputs(how).map_weight(lax.optimization_barrier(lax.stop_gradient(all_gather(w))))
    if scheme.method == "paddle" and how.is_static and scheme.tile[0] is None:
        q = _as_paddle_trains(mapped, scheme, recipe.epsilon / (how.hadamard or 1))
    else:
        q = quantize_layer("weight", mapped, scheme, axis=-2)
    if scale is not None:
        peak = jnp.broadcast_to(scale[..., None, None] * how.top, (*w.shape[:-2], 1, 1))
        q = dataclasses.replace(q, input_peak=peak)
    return with_spec(q, activations=how.stored(), dtype=w.dtype)


def rounded_table(recipe: Recipe, table: jax.Array) -> jax.Array:
    return passing_through(table, dequantize(packed(recipe, table.mT)).mT)


def dot_general(
    recipe: Recipe,
    scale_for: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    dimensions: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
) -> jax.Array:
    """As Flax's layers call it: the kernel's axes are the batch's, the summed, then the new."""
    (summed, _), (batch, _) = dimensions
    x = jnp.moveaxis(x, [*batch, *summed], [*range(len(batch)), *range(-len(summed), 0)])
    lead, rank = x.shape[: -len(summed)], len(batch) + len(summed)
    inputs = math.prod(x.shape[-len(summed) :])
    rows = (*lead[: len(batch)], math.prod(lead[len(batch) :])) if batch or not lead else lead
    x, w = x.reshape(*rows, inputs), kernel.reshape(*kernel.shape[: len(batch)], inputs, -1)
    scale = scale_for(x) if recipe.activations.is_static else None
    y = _product(recipe, x, w, scale, precision).reshape(*lead, *kernel.shape[rank:])
    return y.astype(preferred_element_type or jnp.result_type(x, kernel))


@functools.partial(jax.jit, static_argnames=("recipe", "precision"))
def _product(
    recipe: Recipe, x: jax.Array, w: jax.Array, scale: jax.Array | None, precision: Any
) -> jax.Array:
    """The rounded product. Two more, which `jit` never computes, carry its gradients."""
    dot = functools.partial(jnp.matmul, precision=precision, preferred_element_type=jnp.float32)
    x, w = all_gather(x, axis=-1), all_gather(w)
    q, seen, how = packed(recipe, w, scale), lax.stop_gradient(x), recipe.activations
    value = matmul(seen.astype(jnp.float32), q, implementation="xla")
    if recipe.weight_grad and scale is not None:
        seen = rounded(Inputs(how).map_inputs(seen), scale * how.top, how)
        seen = rotated(seen, how.hadamard) / (how.hadamard or 1)
    return _with_gradients(recipe, value, dot(x, dequantize(q)), dot(seen, w))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradients(recipe: Recipe, value: jax.Array, of_x: Any, of_w: Any) -> jax.Array:
    return value


def _backward(recipe: Recipe, _: None, grad: jax.Array) -> tuple[None, jax.Array, jax.Array]:
    of_x = _rounded_gradient(grad, recipe.input_grad, recipe)
    return None, of_x, _rounded_gradient(grad, recipe.weight_grad, recipe)


_with_gradients.defvjp(lambda recipe, value, *_: (value, None), _backward)


def _rounded_gradient(grad: jax.Array, name: str | None, recipe: Recipe) -> jax.Array:
    if name is None:
        return grad
    scheme = Scheme(name, (None, None))
    scale = _scale_of(grad, limits(scheme)[1], recipe)
    return nearest_value(divide(jnp, grad, scale), scheme) * scale


def _scale_of(x: jax.Array, top: float, recipe: Recipe) -> jax.Array:
    """Under `shard_map` or `pmap` too, every device gets the scale of the whole batch."""
    peak, axes = jnp.abs(x).max(initial=0), jax.sharding.get_abstract_mesh().manual_axes
    return (lax.pmax(peak, axes) if axes else peak) / top + recipe.epsilon


def _as_paddle_trains(w: jax.Array, scheme: Scheme, epsilon: float) -> QuantArray:
    axes = -2 if scheme.tile[1] else (-2, -1)
    scale = jnp.abs(w).max(axes, keepdims=True) / limits(scheme)[1] + epsilon
    return from_positions(divide(jnp, w, scale), scheme, scale)
