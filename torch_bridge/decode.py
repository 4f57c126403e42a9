"""Decoding in torch's own ops, for any device.

There are only views, lookups and elementwise ops, so that a compiler can fuse them into one loop.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jquant.formats import layout
from jquant.formats.layout import PANEL
from jquant.formats.scheme import Scheme, tile_sizes
from torch_bridge.arrays import numpy_dtype
from torch_bridge.form import read_form
from torch_bridge.inputs import rotated


def decode(parts: Sequence[Tensor], form: str, dtype: torch.dtype, ids: Tensor | None) -> Tensor:
    """The weight as [..., out, in]; or, given `ids`, only those outputs, as [*ids.shape, in]."""
    if ids is None:
        return _decode(parts, form, dtype, None).mT
    inputs, outputs = read_form(form).size
    # A lookup in a range gives nn.Embedding's own handling of every index and index type.
    found = torch.embedding(torch.arange(outputs, device=parts[0].device)[:, None], ids)
    return _decode(parts, form, dtype, found.flatten()).T.contiguous().view(*ids.shape, inputs)


def _decode(parts: Sequence[Tensor], form: str, dtype: torch.dtype, ids: Tensor | None) -> Tensor:
    """The formula of `jquant.formats.spec`, as [..., in, out]."""
    spec, (inputs, outputs), names = read_form(form)
    named = dict(zip(names, parts, strict=True))

    def grid(name: str) -> Tensor:
        rows, columns = tile_sizes(spec.tile(name), inputs, outputs)
        values = _as_float(named[name], ids if ids is None else ids // columns)
        values = values if ids is not None else _repeat(values, columns, outputs, -1)
        return _repeat(values, rows, inputs, -2)

    def two_level(name: str) -> Tensor:
        return grid(name) * grid(f"outer_{name}") if f"outer_{name}" in named else grid(name)

    codes = _codes(named["codes"], spec.scheme.bits, ids)[..., :inputs, :]
    values = _values(codes[..., :outputs] if ids is None else codes, spec.scheme)
    values = two_level("scale") * (values - grid("zero") if "zero" in named else values)
    values = values + two_level("offset") if "offset" in named else values
    if "order" in named:
        values = values.gather(-2, named["order"].argsort()[..., None].expand_as(values))
    if spec.activations is not None:
        values = rotated(values.mT, spec.activations.hadamard).mT
    values = values * named["input_scale"] if "input_scale" in named else values
    if "adapter_up" in named:
        up = named["adapter_up"] if ids is None else named["adapter_up"][:, ids]
        values = values + named["adapter_down"].float() @ up.float()
    # A weight near the end of its type's range may have been rounded past it.
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return values.clamp(-largest, largest).to(dtype)


def _codes(words: Tensor, bits: int, ids: Tensor | None) -> Tensor:
    """Codes [..., in, out] with their padding, or [in, ids]."""

    def shifts(width: int) -> Tensor:
        return torch.arange(0, 32, width, dtype=torch.int32, device=words.device)[:, None]

    panels = layout.split_panels(words, bits)
    if ids is None:
        lanes = panels.transpose(-3, -2).flatten(-2)
        return layout.unpack_blocks(lanes, bits, shifts).flatten(-3, -2)
    # The ids lead, since torch 2.11 cannot export a reshape whose last size is symbolic.
    lanes = panels[:, ids // PANEL, :, ids % PANEL][..., None]
    return layout.unpack_blocks(lanes, bits, shifts).flatten(1).T


def _values(codes: Tensor, scheme: Scheme) -> Tensor:
    if scheme.row.kind == "int":
        return codes.float() + float(scheme.table[0])
    return torch.tensor(scheme.table.tolist(), dtype=torch.float32, device=codes.device)[codes]


def _as_float(grid: Tensor, columns: Tensor | None) -> Tensor:
    """The grid, or those columns of it, in float32."""
    picked = slice(None) if columns is None else columns
    if grid.itemsize > 1 or not grid.is_floating_point():
        return grid[..., picked].float()
    # Not every device or compiler knows the 8-bit floats.
    values = np.arange(256, dtype=np.uint8).view(numpy_dtype(grid.dtype)).astype(float).tolist()
    codes = grid.view(torch.uint8)[..., picked].int()
    return torch.tensor(values, dtype=torch.float32, device=grid.device)[codes]


def _repeat(grid: Tensor, times: int, length: int, axis: int) -> Tensor:
    """Spreads tiles over `length` weights. A lone tile is left to broadcast."""
    if times == 1 or grid.shape[axis] == 1:
        return grid
    return grid.index_select(axis, torch.arange(length, device=grid.device) // times)
