"""Calls the CPU core on torch's tensors."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jquant.cpu import describe, library
from jquant.spec import GRIDS
from torch_bridge.arrays import numpy_dtype
from torch_bridge.form import read_form

_SLOTS = ("codes", *GRIDS)
# A `jq_product` as words: the spec's address, then an address and a size for each slot and for y.
_Product = ctypes.c_int64 * (1 + 2 * (len(_SLOTS) + 1))


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("bytes", ctypes.c_int64))


@functools.lru_cache(maxsize=1024)
def obstacle(form: str) -> str | None:
    """Why the core cannot multiply by this weight, or None if it can."""
    spec, size, names = read_form(form)
    return describe.obstacle(spec, size, [name for name in names if name in GRIDS])


def matmul(x: Tensor, parts: Sequence[Tensor], form: str, fast: bool) -> Tensor:
    """`x @ weight` for float32 x [..., in]."""
    _, (inputs, outputs), names = read_form(form)
    named = {name: part.contiguous() for name, part in zip(names, parts, strict=True)}
    x = x.index_select(-1, named.pop("order")) if "order" in named else x.contiguous()
    y = x.new_empty((*x.shape[:-1], outputs))
    if not x.numel():
        return y
    _held, address = _describe(form, *(part.dtype for part in parts))
    words = [address]
    for tensor in (*map(named.get, _SLOTS), y):
        words += (0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes)
    rows, one = ctypes.c_int64(x.numel() // inputs), ctypes.c_int64(1)
    x_buffer = _Buffer(x.data_ptr(), x.nbytes)
    if error := library.core().jq_matmul(x_buffer, one, rows, _Product(*words), one, fast):
        raise ValueError(f"Cannot multiply shape {tuple(x.shape)} by {form}: {error.decode()}.")
    return y


@functools.lru_cache(maxsize=1024)
def _describe(form: str, *dtypes: torch.dtype) -> tuple[np.ndarray, int]:
    """The `jq_spec`, which the caller must hold while the core reads it, and its address."""
    spec, size, names = read_form(form)
    pairs = zip(names, map(numpy_dtype, dtypes), strict=True)
    words = describe.describe(spec, size, tuple(pair for pair in pairs if pair[0] in GRIDS))
    return words, words.ctypes.data
