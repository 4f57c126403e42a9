"""How an NNX model uses its weights, as far as its layers' classes tell with no example call."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jquant.array import is_packed, trees
from jquant.array.views import Shape, View
from jquant.nnx.layers import Packed
from jquant.tracing.interpreter import CONVOLUTION
from jquant.transform.flax_layers import is_plain
from jquant.transform.survey import Uses

Held = tuple[trees.Keys, nnx.Module, nnx.Variable]


def weights_of(model: nnx.Module) -> Iterator[tuple[Held, Uses]]:
    """Each parameter, with the layer that holds it. A tied one comes once for each."""
    layers = [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]
    stacks = {path: _stack(layer) for path, layer in layers if _roles(layer)}
    for path, layer in layers:
        for name, variable in vars(layer).items():
            if isinstance(variable, nnx.Param | Packed) and hasattr(variable, "shape"):
                known = (_roles(layer) or [None])[0] == name
                near = stacks[path] if known else _stack_around(path, stacks)
                rank = len(_common(near, shape := _float_shape(variable)))
                yield ((*path, name), layer, variable), _uses(layer, known, shape, rank)


def is_stock(layer: nnx.Module) -> bool:
    """Whether it is one of Flax's dense layers or embeddings, and computes as Flax wrote it."""
    bases = nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Embed
    names = "__call__", "attend"
    own = [inspect.unwrap(getattr(type(layer), name, id)) for name in names]
    is_same = any(own == [inspect.unwrap(getattr(base, n, id)) for n in names] for base in bases)
    return is_same and is_plain(layer, promote_dtype)


def _float_shape(variable: nnx.Variable) -> Shape:
    """A plain parameter may hold a packed matrix that stands for a kernel of more axes."""
    value: Any = variable.get_raw_value() if isinstance(variable, nnx.Param) else None
    return View.of(value).shape if is_packed(value) else variable.shape


def _uses(layer: nnx.Module, known: bool, shape: Shape, rank: int) -> Uses:
    uses = Uses(shape, stack=tuple(range(rank)))
    view = uses.view_for("b" * rank + _roles(layer)[2]) if known else None
    if view and view.is_reshape:
        uses.products.append(view._replace(stack=uses.stack))
    elif isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        uses.readers.append(CONVOLUTION)
    else:
        uses.readers.append("code that no example call showed")
    return uses


def _roles(layer: nnx.Module) -> tuple:
    """The name and the shape of the weight of one of Flax's layers, and each axis's role."""
    match layer:
        case nnx.Linear():
            return "kernel", (layer.in_features, layer.out_features), "cf"
        case nnx.Embed():
            return "embedding", (layer.num_embeddings, layer.features), "fc"
        case nnx.Einsum():
            x, kernel, out = re.split(",|->", layer.einsum_str.replace(" ", ""))
            roles = "".join("?fcb"[2 * (axis in x) + (axis in out)] for axis in kernel)
            return "kernel", tuple(layer.kernel_shape), roles
        case nnx.LinearGeneral():
            parts = tuple(layer.batch_axis.values()), layer.in_features, layer.out_features
            roles = "".join(role * len(part) for role, part in zip("bcf", parts, strict=True))
            return "kernel", sum(map(tuple, parts), ()), roles
    return ()


def _stack(layer: nnx.Module) -> Shape:
    """The axes that `vmap` or `scan` put in front of a known layer's weight."""
    name, shape, _ = _roles(layer)
    found = _float_shape(getattr(layer, name))
    if found[-len(shape) :] != shape:
        raise ValueError(
            f"A {type(layer).__name__} of shape {shape} has a {name} of shape {found}. In "
            "NNX, layers must be stacked along leading axes; or else use jquant.quantize_function."
        )
    return found[: -len(shape)]


def _stack_around(path: trees.Keys, stacks: dict[trees.Keys, Shape]) -> Shape:
    """A custom layer does not say which axes are a stack. Its nearest known relatives do."""
    for depth in reversed(range(len(path) + 1)):
        if near := [stack for other, stack in stacks.items() if other[:depth] == path[:depth]]:
            return _common(*near)
    return ()


def _common(*shapes: Shape) -> Shape:
    shared = itertools.takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes, strict=False))
    return tuple(sizes[0] for sizes in shared)
