"""Calls the CPU core on torch's tensors."""

import ctypes
import functools
import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jquant.cpu import describe, library
from jquant.formats.spec import GRIDS
from torch_bridge.arrays import numpy_dtype
from torch_bridge.form import read_form

_PARENT = os.getpid()  # OpenMP hangs in a forked child, where the core's own threads do not.
_SLOTS = ("codes", *GRIDS)
# A `jq_product` as words: the spec's address, then an address and a size for each slot and for y.
_Product = ctypes.c_int64 * (1 + 2 * (len(_SLOTS) + 1))


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("bytes", ctypes.c_int64))


@functools.lru_cache(maxsize=1024)
def unsupported_reason(form: str) -> str | None:
    """Why the core cannot multiply by this weight, or None if it can."""
    spec, size, names = read_form(form)
    return describe.unsupported_reason(spec, size, [name for name in names if name in GRIDS])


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
    if error := _run(_Buffer(x.data_ptr(), x.nbytes), x.numel() // inputs, _Product(*words), fast):
        raise ValueError(f"Cannot multiply shape {tuple(x.shape)} by {form}: {error.decode()}.")
    return y


def _run(x: _Buffer, rows: int, product: ctypes.Array, fast: bool) -> bytes | None:
    """Runs on torch's threads, which would otherwise spin on the cores that ours need."""
    core, one = library.core(), ctypes.c_int64(1)
    arguments = x, one, ctypes.c_int64(rows), product, one, fast
    # With one thread, as in a DataLoader's worker, OpenMP is never entered.
    if _openmp() is None or (os.getpid() != _PARENT and torch.get_num_threads() > 1):
        return core.jq_matmul(*arguments)
    core.jq_borrow_threads(_openmp(), torch.get_num_threads())
    try:
        return core.jq_matmul(*arguments)
    finally:
        core.jq_borrow_threads(None, 0)


@functools.cache
def _openmp() -> object:
    """What starts a parallel region in the OpenMP that torch is linked to, or None."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


@functools.lru_cache(maxsize=1024)
def _describe(form: str, *dtypes: torch.dtype) -> tuple[np.ndarray, int]:
    """The `jq_spec`, which the caller must hold while the core reads it, and its address."""
    spec, size, names = read_form(form)
    pairs = zip(names, map(numpy_dtype, dtypes), strict=True)
    words = describe.describe(spec, size, tuple(pair for pair in pairs if pair[0] in GRIDS))
    return words, words.ctypes.data
