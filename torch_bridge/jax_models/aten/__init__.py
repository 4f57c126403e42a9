"""torch's operators in JAX, as one table.

An entry takes the operator's own arguments, less those about devices and memory. `graph` converts
types for it: the operands of a pointwise operator, a `dtype=` keyword, and every result.
An operator that is not here is decomposed by torch, where torch knows how.
"""

from collections.abc import Callable
from typing import Any

from torch_bridge.jax_models.aten import (
    images,
    indexing,
    packed,
    pointwise,
    products,
    reductions,
    shapes,
)

# By the operator's name and overload, as in "add.Tensor".
OPS: dict[str, Callable[..., Any]] = {
    name: function
    for section in (pointwise, shapes, indexing, reductions, products, images, packed)
    for names, function in section.OPS.items()
    for name in names.split()
}


def name_of(op: Any) -> str:
    return op.name().removeprefix("aten::") if hasattr(op, "_schema") else op.__name__
