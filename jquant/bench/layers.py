"""How error builds up through a quantized language model."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jquant.array import is_packed, trees
from jquant.array.ops.decode import dequantize
from jquant.array.views import View
from jquant.calibration.walk import Stream, walk
from jquant.config.rules import canonical
from jquant.models.calibration.floats import float_logits
from jquant.models.language_model import LanguageModel
from jquant.tracing.members import Weight
from jquant.tracing.program import program_of


def errors_by_layer(
    reference: LanguageModel, lm: LanguageModel, ids: np.ndarray
) -> dict[str, float]:
    """The relative error of each of the blocks' linear outputs, from all the weights before it.

    It is the median over the tokens, as a few tokens' outputs dwarf the rest.
    """
    if _kernel_shapes(reference) != _kernel_shapes(lm):
        raise ValueError(
            "Models whose layers differ cannot be compared layer by layer. Give a quantized copy "
            "of the same model."
        )
    pairs = zip(_outputs(reference, ids), _outputs(lm, ids), strict=True)
    return {name: float(_error(ours, theirs)) for (name, theirs), (_, ours) in pairs}


def _kernel_shapes(lm: LanguageModel) -> dict[tuple[str, ...], tuple[int, ...]]:
    """Of the blocks' linear layers."""
    flat = traverse_util.flatten_dict(lm.params)
    return {path: w.shape for path, w in flat.items() if path[-1] == "kernel" and len(path) > 2}


def _outputs(lm: LanguageModel, ids: np.ndarray) -> Iterator[tuple[str, jax.Array]]:
    flat, keys = traverse_util.flatten_dict(lm.params), list(_kernel_shapes(lm))
    weights = [_weight(canonical(trees.layer_name(path)), flat[path]) for path in keys]

    def model(arrays: list, ids: jax.Array) -> jax.Array:
        params = traverse_util.unflatten_dict(flat | dict(zip(keys, arrays, strict=True)))
        return float_logits(lm._model, params, ids)

    program = program_of(model, weights, ids[None])
    stream = Stream(program, [ids[None]])
    for products in walk(program, [stream]):
        for product in products:
            weight = weights[product.weight]
            yield weight.name, stream.rows(product)[0][0] @ weight.matrix(0)


def _weight(name: str, kernel: Any) -> Weight:
    def read() -> jax.Array:
        return dequantize(kernel) if is_packed(kernel) else kernel

    like = jax.ShapeDtypeStruct(kernel.shape, jnp.float32)
    return Weight(name, "linear", like, read, View.plain(kernel.shape))


@jax.jit
def _error(ours: jax.Array, theirs: jax.Array) -> jax.Array:
    # Centred, since a shift may have moved a constant into a bias.
    ours, theirs = (y - jnp.median(y, axis=0) for y in (ours, theirs))
    return jnp.nanmedian(jnp.linalg.norm(ours - theirs, axis=1) / jnp.linalg.norm(theirs, axis=1))
