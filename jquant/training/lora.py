"""QLoRA: low-rank adapters over frozen packed weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jquant.array import (
    QuantArray,
    has_inputs,
    input_parts,
    is_packed,
    matrix_size,
    trees,
    with_spec,
)
from jquant.array.ops.decode import dequantize
from jquant.array.sharding import placement
from jquant.array.trees import offloaded_bytes
from jquant.config.rules import Rule, canonical
from jquant.formats.activations import Activations
from jquant.formats.scheme import Scheme, tile_sizes
from jquant.quantizer.inputs import Inputs
from jquant.quantizer.quantize import quantize
from jquant.training import named
from jquant.utils.errors import naming, suggest
from jquant.utils.forks import check_not_forked
from jquant.utils.values import positive

Adapters = Mapping[str, Mapping[str, jax.Array]]
Model = TypeVar("Model")


def init_adapters(
    model: Any, key: jax.Array, rank: int = 8, match: str | Sequence[str] = "*"
) -> dict[str, dict[str, jax.Array]]:
    """Makes low-rank adapters for a model's packed weights. They change nothing yet.

    Args:
        model: An NNX model, or a tree of parameters, with packed weights.
        key: A `jax.random` key, which seeds each `down`. Each `up` starts at zero.
        rank: The inner size of each adapter.
        match: A glob over layer names, as in a config, or several. `"*"` leaves embeddings out.

    Returns:
        `{layer: {"down": [in, rank], "up": [rank, out]}}` in float32, with a stack's axes in front.
        It is a plain tree, for `jax.grad`, optax and `jquant.save`.

    Examples:
        >>> frozen = {"mlp": {"kernel": jquant.quantize(jnp.eye(64), "int8")}}
        >>> adapters = jquant.training.init_adapters(frozen, jax.random.key(0), rank=4)
        >>> jax.tree.map(jnp.shape, adapters)
        {'mlp': {'down': (64, 4), 'up': (4, 64)}}
    """
    rank, weights = positive("rank", rank), _weights(model)
    patterns = [match] if isinstance(match, str) else match
    chosen = {layer for pattern in patterns for layer in _matching(Rule(pattern, None), weights)}
    if not chosen:
        raise ValueError("`match` is empty. Give patterns, such as '*.q_proj'.")
    return {
        layer: _initial(weights[layer][1], rank, jax.random.fold_in(key, index))
        for index, layer in enumerate(sorted(chosen))
    }


def with_adapters(model: Model, adapters: Adapters, scale: float = 1.0) -> Model:
    """Attaches adapters. Nothing is decoded or copied, so call it inside the loss.

    Args:
        model: An NNX model, or a tree of parameters, with packed weights. It is not changed.
        adapters: As `init_adapters` gives them.
        scale: Multiplies what the adapters add. PEFT's is alpha / rank.

    Returns:
        The model or tree, in which each adapted weight acts as `weight + scale * down @ up`.

    Examples:
        >>> frozen = {"mlp": {"kernel": jquant.quantize(jnp.eye(64), "int8")}}
        >>> adapters = jquant.training.init_adapters(frozen, jax.random.key(0), rank=4)
        >>> def loss(adapters, x):
        ...     params = jquant.training.with_adapters(frozen, adapters)
        ...     return (x @ params["mlp"]["kernel"]).sum()
        >>> jax.jit(jax.grad(loss))(adapters, jnp.ones((2, 64)))["mlp"]["up"].shape
        (4, 64)
    """
    return _changed(model, adapters, scale, lambda q: q)


def merge_adapters(
    model: Model, adapters: Adapters, scale: float = 1.0, *, scheme: str | Scheme | None = None
) -> Model:
    """Adds each adapter to its weight, and packs the sum anew.

    Args:
        model, adapters, scale: As in `with_adapters`.
        scheme: How to pack each sum; by default, as its weight was. That rounds the sum, so a
            scheme with more bits keeps more of what was learnt.

    Returns:
        The model or tree, with ordinary packed weights that `jquant.save` takes.

    Examples:
        >>> frozen = {"mlp": {"kernel": jquant.quantize(jnp.eye(64), "int8")}}
        >>> adapters = jquant.training.init_adapters(frozen, jax.random.key(0), rank=4)
        >>> jquant.training.merge_adapters(frozen, adapters)
        {'mlp': {'kernel': QuantArray(int8-g32-sym, float32[64, 64])}}
    """
    scheme = None if scheme is None else Scheme.parse(scheme)
    return _changed(
        model, adapters, scale, lambda q: _lying_as(q, _merged(q, scheme or _scheme_of(q)))
    )


def _weights(model: Any) -> dict[str, tuple[str, QuantArray]]:
    """Each layer's packed weight, and the name of its leaf."""
    check_not_forked()
    if offloaded_bytes(model):
        raise ValueError(
            "Offloaded weights take no adapters. Load the model with no memory_budget."
        )
    weights = {
        canonical(name.removesuffix(".kernel").removesuffix(".embedding")): (name, leaf)
        for name, leaf in named.leaves(model).items()
        if is_packed(leaf)
    }
    if not weights:
        raise ValueError(
            f"The {type(model).__name__} has no packed weight to adapt. Quantize it first; for a "
            "language model, pass its `params`."
        )
    return weights


def _matching(rule: Rule, weights: Mapping[str, tuple[str, QuantArray]]) -> list[str]:
    layers = [
        layer
        for layer, (leaf, _) in weights.items()
        if rule.matches(layer) and not (rule.is_catch_all and leaf.endswith("embedding"))
    ]
    if not layers:
        raise ValueError(f"{rule.match!r} matches no packed layer.{suggest(rule.match, weights)}")
    return layers


def _initial(q: QuantArray, rank: int, key: jax.Array) -> dict[str, jax.Array]:
    stack, (inputs, outputs) = q.shape[:-2], matrix_size(q)
    down = jax.random.uniform(key, (*stack, inputs, rank), jnp.float32, -1, 1) / inputs**0.5
    return {"down": down, "up": jnp.zeros((*stack, rank, outputs), jnp.float32)}


def _changed(
    model: Any, adapters: Adapters, scale: float, finish: Callable[[QuantArray], QuantArray]
) -> Any:
    if trees.is_nnx(model):
        change = functools.partial(_changed, adapters=adapters, scale=scale, finish=finish)
        return trees.map_state(change, model, copy=True)
    weights, new = _weights(model), {}
    for layer, adapter in adapters.items():
        if layer not in weights:
            raise ValueError(f"The model has no packed layer {layer!r}.{suggest(layer, weights)}")
        name, q = weights[layer]
        with naming(layer):
            new[name] = finish(_adapted(q, adapter, scale))
    return named.replace(model, new)


def _adapted(q: QuantArray, adapter: Any, scale: float) -> QuantArray:
    if q.adapter is not None:
        raise ValueError("it has an adapter already. Start from the frozen model, or merge first.")
    stack, (inputs, outputs) = q.shape[:-2], matrix_size(q)
    shapes = jax.tree.map(jnp.shape, adapter)
    rank = shapes.get("down", ())[-1:] if isinstance(shapes, dict) else ()
    wanted = {"down": (*stack, inputs, *rank), "up": (*stack, *rank, outputs)}
    if shapes != wanted:
        raise ValueError(f"its adapter has the shapes {shapes}, but {q!r} needs {wanted}.")
    return dataclasses.replace(q, adapter=(adapter["down"], scale * adapter["up"]))


def _lying_as(old: QuantArray, new: QuantArray) -> QuantArray:
    if old.spec.shards is None:
        return new
    traced = isinstance(new.codes, jax.core.Tracer)
    mesh = placement.mesh_of(old.codes) if traced else old.codes.sharding.mesh  # type: ignore[attr-defined]
    return placement.placed(new, mesh, old.spec.shards)


@functools.partial(jax.jit, static_argnames="scheme")
def _merged(q: QuantArray, scheme: Scheme) -> QuantArray:
    if q.ndim > 2:
        q = jax.tree.map(lambda part: placement.all_gather(part, -part.ndim), q)
        return jax.lax.map(lambda member: _merged(member, scheme), q)
    assert q.adapter is not None
    parts = {name: part.ravel() for name, part in input_parts(q).items()}
    if "output_shift" in parts:
        parts["output_shift"] += parts["input_shift"] @ q.adapter[0] @ q.adapter[1]
    inputs = Inputs(_activations_for(q, scheme) or Activations(), parts)
    w = inputs.map_weight(dequantize(with_spec(q, transposed=False), jnp.float32))
    # In the stored order, the groups are those that the weight was fitted in.
    w = w if q.order is None else w[q.order]
    merged = quantize(w, dataclasses.replace(scheme, activations=None))
    merged = inputs.attach(dataclasses.replace(merged, order=q.order))
    return with_spec(merged, transposed=q.spec.transposed, dtype=q.dtype)


def _activations_for(q: QuantArray, scheme: Scheme) -> Activations | None:
    """The weight's own. If it has none, the scheme's may rotate too, as the sum is packed anew."""
    if scheme.activations is None:
        return q.spec.activations
    if has_inputs(q):
        return scheme.activations.for_packed(q.spec.activations, bool(input_parts(q)))
    scheme.activations.check_without_data()
    return scheme.activations


def _scheme_of(q: QuantArray) -> Scheme:
    """A weight's scheme, and the double quantization that only its parts tell of."""
    if q.outer_scale is None or not jnp.issubdtype(q.scale.dtype, jnp.integer):
        return q.scheme
    tiles = q.spec.outer_tile, q.scheme.tile
    outer, inner = (math.prod(tile_sizes(tile, *matrix_size(q))) for tile in tiles)
    return dataclasses.replace(q.scheme, double_quant=-(-outer // inner))
