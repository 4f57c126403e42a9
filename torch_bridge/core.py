"""Calls the CPU core on torch's tensors."""

import ctypes
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
    named = _named(parts, form)
    x = x.index_select(-1, named.pop("order")) if "order" in named else x.contiguous()
    one, rows = ctypes.c_int64(1), ctypes.c_int64(x.numel() // x.shape[-1])
    return _multiply(library.core().jq_matmul, x, (one, rows), named, form, (one, fast))


def gathered(x: Tensor, index: Tensor, parts: Sequence[Tensor], form: str, fast: bool) -> Tensor:
    """Each row of float32 x [rows, in] times the member of the stack that it names."""
    named, members = _named(parts, form), index.int().contiguous()
    x = x.gather(-1, named.pop("order")[members].long()) if "order" in named else x.contiguous()
    sizes = ctypes.c_void_p(members.data_ptr()), *map(ctypes.c_int64, (len(x), len(parts[0])))
    return _multiply(_gathered_matmul(), x, sizes, named, form, (fast,))


def _named(parts: Sequence[Tensor], form: str) -> dict[str, Tensor]:
    names = read_form(form).names
    return {name: part.contiguous() for name, part in zip(names, parts, strict=True)}


def _multiply(
    function: Any, x: Tensor, before: tuple, named: Mapping[str, Tensor], form: str, after: tuple
) -> Tensor:
    """Calls a function of the core that takes x, then `before`, a `jq_product` and `after`."""
    y = x.new_empty((*x.shape[:-1], read_form(form).size[1]))
    if not x.numel():
        return y
    _held, address = _describe(form, *((n, p.dtype) for n, p in named.items() if n in GRIDS))
    words = [address]
    for tensor in (*map(named.get, _SLOTS), y):
        words += (0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes)
    if error := _run(function, _Buffer(x.data_ptr(), x.nbytes), *before, _Product(*words), *after):
        raise ValueError(f"Cannot multiply shape {tuple(x.shape)} by {form}: {error.decode()}.")
    return y


def _run(function: Callable[..., bytes | None], *arguments: Any) -> bytes | None:
    """Runs on torch's threads, which would otherwise spin on the cores that ours need."""
    # With one thread, as in a DataLoader's worker, OpenMP is never entered.
    if _openmp() is None or (os.getpid() != _PARENT and torch.get_num_threads() > 1):
        return function(*arguments)
    core = library.core()
    core.jq_borrow_threads(_openmp(), torch.get_num_threads())
    try:
        return function(*arguments)
    finally:
        core.jq_borrow_threads(None, 0)


@functools.cache
def _gathered_matmul() -> Any:
    function = library.core().jq_gathered_matmul
    function.restype = ctypes.c_char_p
    return function


@functools.cache
def _openmp() -> object:
    """What starts a parallel region in the OpenMP that torch is linked to, or None."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


@functools.lru_cache(maxsize=1024)
def _describe(form: str, *grids: tuple[str, torch.dtype]) -> tuple[np.ndarray, int]:
    """The `jq_spec`, which the caller must hold while the core reads it, and its address."""
    spec, size, _ = read_form(form)
    words = describe.describe(spec, size, tuple((name, numpy_dtype(t)) for name, t in grids))
    return words, words.ctypes.data
