"""Fits a torch module's weights with JAX's calibration, which runs it through `to_function`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from torch import Tensor, nn

from jquant.array.views import View
from jquant.calibration.sites import calibrate_weights
from jquant.tracing import members
from torch_bridge.arrays import to_numpy
from torch_bridge.batches import as_call
from torch_bridge.conversion import Schemes, weights_to_pack
from torch_bridge.jax_arrays import to_torch
from torch_bridge.jax_models.function import in_order_of, to_function, weights_of
from torch_bridge.packed import Packed
from torch_bridge.weights import Weight


class UntraceableError(Exception):
    """No one JAX function runs the module on all of its batches."""


def fit_weights(model: nn.Module, schemes: Schemes, batches: Sequence[Any]) -> dict[str, Packed]:
    """Each float weight that has a scheme, packed, by its name. The model stays as it is."""
    if not (weights := weights_to_pack(model, schemes)):
        return {}
    try:
        found = _fitted(model, weights, schemes, list(map(as_call, batches)))
    except Exception as error:  # torch.export raises errors of many kinds, and so may the module.
        raise UntraceableError(str(error)) from error
    return {weight.name: to_torch(q).packed for weight, q in zip(weights, found, strict=True)}


def _fitted(
    model: nn.Module, weights: Sequence[Weight], schemes: Schemes, given: Sequence[tuple]
) -> Sequence[Any]:
    calls = _of_one_shape(given)
    args, kwargs = in_order_of(given[0], calls[0])
    fn, params = to_function(model, *args, **kwargs)
    names = {id(tensor): name for name, tensor in weights_of(model).items()}
    keys = [names[id(weight.parameter)] for weight in weights]

    def apply(arrays: Sequence[Any], call: tuple) -> Any:
        return fn(params | dict(zip(keys, arrays, strict=True)), *call[0], **call[1])

    followed = [_followed(weight, params[key]) for weight, key in zip(weights, keys, strict=True)]
    return calibrate_weights(apply, followed, [schemes[w.name] for w in weights], calls)  # type: ignore[misc]


def _followed(weight: Weight, array: jax.Array) -> members.Weight:
    view = View.plain(array.shape, -1 if weight.transposed else -2)
    if weight.kind == "convolution":
        view = View(array.shape, (len(array), math.prod(array.shape[1:])), -1)
    kind = "embedding" if weight.kind == "embedding" else "linear"
    like = jax.ShapeDtypeStruct(array.shape, array.dtype)
    return members.Weight(weight.name, kind, like, lambda: array, view)


def _of_one_shape(calls: Sequence[tuple]) -> list[tuple]:
    """Batches of text differ in length, and the last is often short. So each is repeated along
    such axes until it is as large as the largest: unlike zeros, that is still real data.
    """

    def alike(*leaves: Any) -> Sequence[Any]:
        if not isinstance(leaves[0], Tensor):
            return leaves
        shape = np.max([leaf.shape for leaf in leaves], 0)
        return [_repeated(to_numpy(leaf), shape) for leaf in leaves]

    structure: Any = jax.tree.structure(calls[0])
    columns = zip(*map(structure.flatten_up_to, calls), strict=True)
    return [
        structure.unflatten(row) for row in zip(*(alike(*each) for each in columns), strict=True)
    ]


def _repeated(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    for axis, size in enumerate(shape):
        x = x if x.shape[axis] == size else x.take(np.arange(size), axis, mode="wrap")
    return x
