"""A weight's inputs part in torch's own ops. `jquant.array.ops.inputs` is the definition."""

from collections.abc import Mapping

import torch
from torch import Tensor

from jquant.formats.activations import LEAST_PEAK, TOPS, Activations

_EXPONENT = 0x7F800000


def transformed(x: Tensor, parts: Mapping[str, Tensor], hadamard: int) -> Tensor:
    """Inputs as they are just before rounding, in float32 or wider."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = x - parts["input_shift"][:, 0] if "input_shift" in parts else x
    x = x * parts["input_scale"][:, 0] if "input_scale" in parts else x
    return rotated(x, hadamard)


def rotated(x: Tensor, side: int) -> Tensor:
    """Each run of `side` features times the Hadamard matrix; by sums, which autocast leaves be."""
    for level in range(side.bit_length() - 1):
        pairs = x.shape[-1] >> level + 1, 2, 1 << level
        low, high = x.unflatten(-1, pairs).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x


def to_codes(x: Tensor, peak: Tensor, how: Activations) -> tuple[Tensor, Tensor]:
    """Codes as floats, and the step that they count in. Derivatives pass straight through."""
    peak = peak.detach().clamp(min=LEAST_PEAK)
    # A number over a tensor would go through the reciprocal, and round twice.
    scaled = x * (torch.full_like(peak, how.top) / peak)
    finite = scaled.nan_to_num()
    return _nearest(scaled.detach(), how) + (finite - finite.detach()), peak / how.top


def rounded(x: Tensor, peak: Tensor, how: Activations) -> Tensor:
    return torch.mul(*to_codes(x, peak, how))


def rounded_values(x: Tensor, how: Activations, parts: Mapping[str, Tensor]) -> Tensor:
    if not how.threshold:
        return rounded(x, peaks(x, how, parts), how)
    large = x.abs() > how.threshold
    outliers = large.reshape(-1, x.shape[-1]).any(0)
    return torch.where(outliers, x, rounded(x, peaks(x.masked_fill(large, 0), how, parts), how))


def peaks(x: Tensor, how: Activations, parts: Mapping[str, Tensor]) -> Tensor:
    if how.is_static:
        return parts["input_peak"][:, 0]
    if not how.group:
        return x.abs().amax() if how.scale == "tensor" and x.numel() else x.abs().amax(-1, True)
    inputs = x.shape[-1]
    group = min(how.group, inputs)
    groups = torch.nn.functional.pad(x.abs(), (0, -inputs % group)).unflatten(-1, (-1, group))
    return groups.amax(-1).repeat_interleave(group, -1)[..., :inputs]


def _nearest(x: Tensor, how: Activations) -> Tensor:
    top = TOPS[str(how.format)]
    x = x.clamp(-top - how.full_range, top)
    if how.format == "int8":
        return _whole(x, how)
    # Not every device or compiler knows the 8-bit floats, and their cast has only one rounding.
    power = (x.float().view(torch.int32) & _EXPONENT).view(torch.float32)
    gap = power.clamp(min=2.0**-6) / 8
    return _whole(x / gap, how) * gap


def _whole(x: Tensor, how: Activations) -> Tensor:
    return x.trunc() + (2 * x.frac()).trunc() if how.rounding == "ties-away" else x.round()
