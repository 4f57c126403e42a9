"""`torch.ops.jquant.gathered`: each row times the member of a packed stack that it names.

Which members are read depends on the data, so to a compiler the operator is opaque.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jquant.cpu import describe
from torch_bridge import core, ops
from torch_bridge.decode import decode
from torch_bridge.form import read_form, without_inputs


def gathered(x: Tensor, index: Tensor, parts: Sequence[Tensor], form: str, *options: str) -> Tensor:
    """Takes x [rows, in] and index [rows]. The result has x's type, or autocast's."""
    return torch.ops.jquant.gathered(ops.autocast(x), index, parts, form, *options)


def by_member(
    x: Tensor, index: Tensor, outputs: int, product: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Calls `product` once for each member that is chosen, with all of its rows."""
    y = x.new_empty((len(x), outputs))
    for member in index.unique().tolist():
        rows = index == member
        y[rows] = product(x[rows], member).to(y.dtype)
    return y


def _gathered(
    x: Tensor,
    index: Tensor,
    parts: Sequence[Tensor],
    form: str,
    precision: str,
    implementation: str,
) -> Tensor:
    ops.checked_options(precision, implementation)
    ops.check_input(x, parts[0], form)
    _check_index(x, index, parts[0])
    if _is_one_call(form) and ops.uses_core(x, form, implementation):
        rows, is_scaled = x.float(), read_form(form).names[-1] == "input_scale"
        rows = rows * parts[-1][index, :, 0] if is_scaled else rows
        weight = parts[: len(parts) - is_scaled], without_inputs(form, rotating=True)
        return core.gathered(rows, index, *weight, precision == "fast").to(x.dtype)

    def product(rows: Tensor, member: int) -> Tensor:
        return ops.linear(rows, None, _member(parts, member), form, precision, implementation)

    return by_member(x, index, read_form(form).size[1], product)


def _is_one_call(form: str) -> bool:
    """Whether the inputs need at most a scale, and a rotation that the core can make."""
    spec, _, names = read_form(form)
    others = set(names) - {*read_form(without_inputs(form)).names, "input_scale"}
    return not others and (spec.activations is None or describe.rotates(spec, names))


def _member(parts: Sequence[Tensor], member: int) -> list[Tensor]:
    return [part[member] for part in parts]


def _check_index(x: Tensor, index: Tensor, codes: Tensor) -> None:
    if (x.ndim, codes.ndim) != (2, 3) or index.shape != x.shape[:1] or index.is_floating_point():
        raise ValueError(
            f"The input has shape {tuple(x.shape)}, and the index is {index.dtype} of shape "
            f"{tuple(index.shape)}. A stack of matrices needs [rows, in] and integers [rows]."
        )
    low, high = map(int, index.aminmax()) if len(index) else (0, 0)
    if low < 0 or high >= len(codes):
        raise IndexError(
            f"The index {low if low < 0 else high} is outside a stack of {len(codes)}."
        )


def _shape(x: Tensor, index: Tensor, parts: Sequence[Tensor], form: str, *_: str) -> Tensor:
    return x.new_empty((x.shape[0], read_form(form).size[1]))


def _transposed(dy: Tensor, index: Tensor, parts: Sequence[Tensor], form: str) -> Tensor:
    """Decodes the chosen members again, one at a time."""

    def product(rows: Tensor, member: int) -> Tensor:
        return rows @ decode(_member(parts, member), form, rows.dtype, None)

    return by_member(dy, index, read_form(form).size[0], product)


def _transposed_shape(dy: Tensor, index: Tensor, parts: Sequence[Tensor], form: str) -> Tensor:
    return dy.new_empty((dy.shape[0], read_form(form).size[0]))


def _keep_weight(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.weight = inputs[1:4]


def _backward(ctx: Any, dy: Tensor) -> tuple:
    dx = torch.ops.jquant.gathered_backward(dy, *ctx.weight)
    return dx, None, [None] * len(ctx.weight[1]), None, None, None


_OPS = torch.library.Library("jquant", "FRAGMENT")
_OPS.define(
    "gathered(Tensor x, Tensor index, Tensor[] parts, str form, str precision, str implementation)"
    " -> Tensor"
)
_OPS.impl("gathered", _gathered, "CompositeExplicitAutograd")
torch.library.register_fake("jquant::gathered", _shape, lib=_OPS)
torch.library.register_autograd("jquant::gathered", _backward, setup_context=_keep_weight, lib=_OPS)
_OPS.define("gathered_backward(Tensor dy, Tensor index, Tensor[] parts, str form) -> Tensor")
_OPS.impl("gathered_backward", _transposed, "CompositeExplicitAutograd")
torch.library.register_fake("jquant::gathered_backward", _transposed_shape, lib=_OPS)
