"""Any layer's kernel as packed matrices, and its einsum as their product.

A kernel's axes have roles: "c" is contracted, "f" is free (it goes to the output alone), and "b" is
a batch axis. The last run of "c" and the last run of "f" merge into the sides of a matrix, and the
axes before them form a stack. So a packed kernel is always a plain reshape of the float one.
"""

import math
import re
import string
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jquant.array.ops.matmul import Precision
from jquant.array.views import View
from jquant.transform import stacks
from jquant.transform.stacks import Stored
from jquant.utils.errors import notice_once

DENSE = "...i,io->...o"
ATTEND = "...i,oi->...o"


class Options(NamedTuple):
    """The arguments of `jquant.matmul`."""

    implementation: str
    precision: Precision


def view_of(shape: tuple[int, ...], equation: str) -> View | None:
    """The view in which an einsum is a matrix product, if there is one."""
    x, kernel, out = _terms(equation)
    roles = "".join("?fcb"[2 * (axis in x) + (axis in out)] for axis in kernel)
    match = re.fullmatch(r"([bcf]*?)(?:(c+)f+|(f+)c+)", roles)
    if match is None or not len(shape) == len(kernel) == len(set(kernel)):
        return None
    return View(shape, (match.end(1), max(match.end(2), match.end(3))), -2 if match[2] else -1)


def general_equation(
    rank: int, contracted: Collection[int], batch: Collection[int], features: int
) -> str:
    """The einsum of a `DenseGeneral` or a `LinearGeneral`, for an input of this rank."""
    x, new = string.ascii_lowercase[:rank], string.ascii_uppercase[:features]
    summed, shared = ("".join(sorted(x[axis] for axis in axes)) for axes in (contracted, batch))
    return f"{x},{shared}{summed}{new}->{''.join(a for a in x if a not in summed)}{new}"


def einsum(
    equation: str,
    x: jax.Array,
    weight: Stored,
    shape: tuple[int, ...],
    dtype: Any,
    options: Options,
) -> jax.Array:
    """`jnp.einsum` with a kernel of `shape`, in `dtype`; fused if it was packed to suit."""
    view, q, x = view_of(shape, equation), stacks.abstract(weight), jnp.asarray(x, dtype)
    if view is None or not suits(view, q.shape, q.spec.transposed):
        notice_once(f"jquant decodes {q!r} for {equation!r}, which is slower than a fused product.")
        return jnp.einsum(equation, x, stacks.decode(weight, shape, dtype))
    inputs, kernel, out = _terms(equation)
    stack, *sides = view.split(kernel)
    summed, new = sides if view.axis == -2 else sides[::-1]
    rows = "".join(axis for axis in re.findall(r"\.\.\.|\w", out) if axis not in kernel)
    rows = rows if "..." in inputs else rows.replace("...", "")

    shared = [axis for axis in stack if axis in inputs]
    x = jnp.einsum(f"{inputs}->{''.join(shared)}{rows}{summed}", x)
    row_sizes, sizes = x.shape[len(shared) : -len(summed)], dict(zip(kernel, shape, strict=True))
    if x.shape[-len(summed) :] != tuple(sizes[axis] for axis in summed):
        raise ValueError(f"In {equation!r}, the input's {x.shape} does not fit the kernel {shape}.")
    lead = [x.shape[shared.index(axis)] if axis in shared else 1 for axis in stack]
    x = x.reshape(*lead, math.prod(row_sizes), q.shape[view.axis])
    y = stacks.product(x, weight, transposed=view.axis == -1, **options._asdict())
    y = y.reshape(*y.shape[:-2], *row_sizes, *(sizes[axis] for axis in new))
    return jnp.einsum(f"{stack}{rows}{new}->{out}", y)


def suits(view: View, packed_shape: tuple[int, ...], transposed: bool) -> bool:
    return (view.packed_shape, view.axis == -1) == (packed_shape, transposed)


def add_bias(equation: str, y: jax.Array, bias: jax.Array | None) -> jax.Array:
    """As in Flax, the bias has the kernel's axes that reach the output, in the output's order."""
    if bias is None:
        return y
    _, kernel, out = _terms(equation)
    axes = out.replace("...", "." * (y.ndim - len(out) + 3))
    shape = [size if axis in kernel else 1 for axis, size in zip(axes, y.shape, strict=True)]
    return y + bias.astype(y.dtype).reshape(shape)


def result_type(layer: Any, *operands: Any) -> Any:
    """The type that a Flax layer would give its result."""
    chosen = getattr(layer, "preferred_element_type", None) or layer.dtype
    return chosen or jnp.result_type(*(item for item in operands if item is not None))


def is_plain(layer: Any, promote_dtype: Any) -> bool:
    """Whether a Flax layer has none of the hooks that would need its kernel as floats."""
    hooks = "dot_general", "dot_general_cls", "einsum_op", "promote_dtype"
    usual = None, jax.lax.dot_general, jnp.einsum, promote_dtype
    return all(getattr(layer, hook, None) in usual for hook in hooks)


def _terms(equation: str) -> list[str]:
    terms = re.split(",|->", equation.replace(" ", ""))
    if len(terms) != 3 or "->" not in equation:
        raise ValueError(f"A layer's einsum has two operands and an output, unlike {equation!r}.")
    return terms
