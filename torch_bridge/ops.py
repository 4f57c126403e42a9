"""The operators, in `torch.ops.jquant`.

`linear` and `decode` are composite: an exported graph holds each as one node, and a compiler sees
the ops inside. `matmul` is the CPU core.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jquant.cpu import describe
from jquant.formats.activations import Activations
from jquant.utils.errors import check_choice, notice_once
from torch_bridge import core, inputs
from torch_bridge.decode import decode
from torch_bridge.form import read_form, without_inputs

# "xla" is jquant's name for the plain definition, so that one setting serves both frameworks.
_IMPLEMENTATIONS = ("auto", "cpu", "torch", "xla")
_PRECISIONS = ("exact", "fast")


def checked_options(precision: Any, implementation: str) -> tuple[str, str]:
    """The two options as strings. None and a `lax.Precision` mean exact, as they do in JAX."""
    if precision is None or type(precision).__name__ == "Precision":
        precision = "exact"
    check_choice("precision", precision, _PRECISIONS)
    check_choice("implementation", implementation, _IMPLEMENTATIONS)
    return precision, implementation


def linear(
    x: Tensor,
    bias: Tensor | None,
    parts: Sequence[Tensor],
    form: str,
    precision: str = "exact",
    implementation: str = "auto",
) -> Tensor:
    """`F.linear` with a packed matrix. The result has x's type, or autocast's."""
    op = torch.ops.jquant.linear if torch.compiler.is_compiling() else _linear
    return op(autocast(x), bias, parts, form, precision, implementation)


def autocast(x: Tensor) -> Tensor:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x


def _linear(
    x: Tensor,
    bias: Tensor | None,
    parts: Sequence[Tensor],
    form: str,
    precision: str,
    implementation: str,
) -> Tensor:
    checked_options(precision, implementation)
    check_input(x, parts[0], form)
    product = _product if without_inputs(form) == form else _prepared_product
    return product(x, bias, parts, form, precision == "fast", implementation)


def _prepared_product(
    x: Tensor,
    bias: Tensor | None,
    parts: Sequence[Tensor],
    form: str,
    fast: bool,
    implementation: str,
) -> Tensor:
    """Takes x through the weight's inputs part, and adds its adapter's term."""
    (spec, _, names), bare = read_form(form), without_inputs(form)
    how, named = spec.activations or Activations(), dict(zip(names, parts, strict=True))
    on_core = uses_core(x, bare, implementation)
    rotating = on_core and describe.rotates(spec, names)
    weight = parts[: len(read_form(bare).names)], without_inputs(form, rotating)
    wide = inputs.transformed(x, named, 0 if rotating else how.hadamard)
    if how.has_integer_product and on_core:
        # The core's int8 kernel takes whole numbers from -127 to 127 as they are.
        exact = not how.full_range and spec.scheme.row.kind == "int"
        codes, step = inputs.to_codes(wide, inputs.peaks(wide, how, named), how)
        y = _product(codes, None, *weight, fast or exact, implementation) * step
    else:
        wide = inputs.rounded_values(wide, how, named) if how.format else wide
        wide = wide if x.is_cpu else wide.to(x.dtype)
        y = _product(wide, None, *weight, fast and not how.format, implementation)
    y = y + named["output_shift"][0] if "output_shift" in named else y
    if "adapter_up" in named:
        y = y + x @ named["adapter_down"].to(x.dtype) @ named["adapter_up"].to(x.dtype)
    return (y if bias is None else y + bias).to(x.dtype)


def _product(
    x: Tensor,
    bias: Tensor | None,
    parts: Sequence[Tensor],
    form: str,
    fast: bool,
    implementation: str,
) -> Tensor:
    if uses_core(x, form, implementation):
        matmul = _Transformable.apply if _is_transformed(x) else torch.ops.jquant.matmul.default
        y = matmul(x.float(), parts, form, fast)
    elif torch.compiler.is_compiling() and statically_known_true(x.numel() == x.shape[-1]):
        # A compiler fuses decoding into a sum, where for a matmul it would build the weight.
        y = (x[..., None] * decode(parts, form, torch.float32, None).T).sum(-2)
    else:
        if implementation == "auto" and not (x.is_cpu or x.is_meta):
            _notice_decoding(x.device.type)
        bias = None if bias is None else bias.to(x.dtype)
        return torch.nn.functional.linear(x, decode(parts, form, x.dtype, None), bias)
    return (y if bias is None else y + bias).to(x.dtype)


def _notice_decoding(device: str) -> None:
    notice_once(
        f"jquant has no torch kernel for {device}, so each product decodes its whole weight, which "
        "takes time and memory. torch.compile avoids that for one row, and torch_bridge.to_flax "
        "takes the weights to JAX, which has kernels for NVIDIA GPUs. implementation='torch' "
        "silences this."
    )


def check_input(x: Tensor, codes: Tensor, form: str) -> None:
    features = read_form(form).size[0]
    if x.ndim == 0 or x.shape[-1] != features or not x.is_floating_point():
        raise ValueError(
            f"The input is {x.dtype} of shape {tuple(x.shape)}, but the layer needs floats with "
            f"{features} features on the last axis."
        )
    if x.device != codes.device:
        raise ValueError(
            f"The input is on {x.device}, but the weight on {codes.device}. Move one with .to(), "
            "or load the weight if it is on the meta device."
        )


def uses_core(x: Tensor, form: str, implementation: str) -> bool:
    if implementation not in ("auto", "cpu") or (implementation == "auto" and not x.is_cpu):
        return False
    reason = core.unsupported_reason(form) if x.is_cpu else f"the input is on {x.device}"
    if x.dtype == torch.float64:
        reason = "the CPU kernels do not compute in float64"
    if reason is None:
        return True
    scheme = read_form(form).spec.scheme
    if implementation == "cpu":
        raise ValueError(
            f"implementation='cpu' cannot multiply by {scheme}: {reason}. "
            "implementation='auto' falls back to torch's ops."
        )
    notice_once(f"jquant multiplies by {scheme} in torch's ops, which is slower: {reason}.")
    return False


def _matmul_shape(x: Tensor, parts: Sequence[Tensor], form: str, fast: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], read_form(form).size[1]))


def _matmul_mapped(info: Any, axes: tuple, x: Tensor, *weight: Any) -> tuple[Tensor, int]:
    """Under `vmap`, mapped inputs become more rows."""
    if any(axis is not None for axis in axes[1]):
        raise ValueError("The CPU kernels cannot map over weights. Use implementation='torch'.")
    return torch.ops.jquant.matmul(x.movedim(axes[0], 0), *weight), 0


def _keep_weight(ctx: Any, inputs: tuple, output: Tensor) -> None:
    # Parts never change, and `save_for_backward` would refuse those made in inference mode.
    _, ctx.parts, ctx.form, _ = inputs


def _matmul_backward(ctx: Any, dy: Tensor) -> tuple:
    """Decodes again, so that no float weight is kept between the passes."""
    return dy @ decode(ctx.parts, ctx.form, dy.dtype, None), [None] * len(ctx.parts), None, None


def _is_transformed(x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return torch.func.debug_unwrap(x) is not x or forward_ad.unpack_dual(x).tangent is not None


class _Transformable(torch.autograd.Function):
    """`matmul` for `torch.func` and forward mode, which an operator's own rule does not serve."""

    generate_vmap_rule = True
    setup_context = staticmethod(_keep_weight)

    @staticmethod
    def forward(x: Tensor, parts: Sequence[Tensor], form: str, fast: bool) -> Tensor:
        return torch.ops.jquant.matmul(x, parts, form, fast)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        return _matmul_backward(ctx, dy)[0], None, None, None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, *_: Any) -> Tensor:
        return _Transformable.apply(dx, ctx.parts, ctx.form, False)


_OPS = torch.library.Library("jquant", "DEF")
_OPS.define("decode(Tensor[] parts, str form, ScalarType dtype, Tensor? ids) -> Tensor")
_OPS.impl("decode", decode, "CompositeImplicitAutograd")
_OPS.define(
    "linear(Tensor x, Tensor? bias, Tensor[] parts, str form, str precision, str implementation)"
    " -> Tensor"
)
_OPS.impl("linear", _linear, "CompositeImplicitAutograd")
_OPS.define("matmul(Tensor x, Tensor[] parts, str form, bool fast) -> Tensor")
_OPS.impl("matmul", core.matmul, "CPU")
torch.library.register_fake("jquant::matmul", _matmul_shape, lib=_OPS)
torch.library.register_vmap("jquant::matmul", _matmul_mapped, lib=_OPS)
torch.library.register_autograd(
    "jquant::matmul", _matmul_backward, setup_context=_keep_weight, lib=_OPS
)
