"""Quantizes a model's tensors a slab of rows at a time, so that no large one is whole in memory."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np

from jquant.array import QuantArray, to_plain
from jquant.checkpoint.mapped import join_rows, mapped, take_rows
from jquant.checkpoint.plain import PlainTensor, Tensor
from jquant.cpu import library
from jquant.errors import naming
from jquant.layout import BLOCK
from jquant.models import weights
from jquant.models.architecture import Architecture
from jquant.models.decoder import slots_of
from jquant.models.parts import Slot
from jquant.progress import Progress
from jquant.quantizer.quantize import slab_width
from jquant.scheme import FOREIGN_METHODS, Scheme
from jquant.sharding import quantizing
from jquant.sharding.cuts import OUTPUTS

# The most float weights that one thread holds.
SLAB_WEIGHTS = 2**22


class SlabReader:
    """Gives each slot's tensor, with the codes that `weights.read_params` would choose."""

    def __init__(
        self,
        model: Architecture,
        tensors: Mapping[str, Tensor],
        schemes: Mapping[str, Scheme | None],
        progress: Progress | None,
    ) -> None:
        self.slots = slots_of(model)
        self._readers = weights.readers_of(model, self.slots, mapped(tensors))
        self._schemes = schemes
        self._progress, self._total = progress, sum(math.prod(slot.shape) for slot in self.slots)
        # A tensor's thread waits for those of its slabs, so they cannot share a pool.
        threads = min(library.thread_count(), 8)
        self._slabs, self._tensors = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tensors.shutdown(wait=False, cancel_futures=True)
        self._slabs.shutdown(cancel_futures=True)
        self._tensors.shutdown()

    def scheme(self, slot: Slot) -> Scheme | None:
        return self._schemes.get(weights.layer_of(slot)) if slot.role in weights.KINDS else None

    def each(self, slots: Iterable[Slot]) -> Iterator[Tensor]:
        return self._tensors.map(self.tensor, slots)

    def tensor(self, slot: Slot) -> Tensor:
        return self.source(slot)()

    def source(self, slot: Slot) -> Callable[[], Tensor]:
        """Gives the tensor, however often it is called. What is left as it is stays on disk."""
        read, scheme = self.stored(slot), self.scheme(slot)
        if scheme is not None and isinstance(read(), np.ndarray) and _separable(slot, scheme):
            return _constant(self._in_slabs(slot, scheme, read))
        read = read if scheme is None else _constant(_quantized(slot, read(), scheme))
        self.report(slot)
        return read

    def stored(self, slot: Slot) -> Callable[[], Tensor]:
        """A mapping keeps every page that was read, so each call gives a new one."""
        tensor = self._readers[slot.name]()
        with naming(slot.name):
            weights.check_slot(slot, outline(tensor))
        data = tensor.parts["codes"] if isinstance(tensor, PlainTensor) else tensor
        return self._readers[slot.name] if isinstance(data, np.memmap) else _constant(tensor)

    def report(self, slot: Slot) -> None:
        if self._progress is not None:
            self._progress(weights.layer_of(slot), math.prod(slot.shape), self._total)

    def _in_slabs(self, slot: Slot, scheme: Scheme, read: Callable[[], Tensor]) -> PlainTensor:
        def slab(rows: tuple[int, int]) -> PlainTensor:
            name = f"{slot.name}, counting from row {rows[0]}" if rows[0] else slot.name
            piece = slot._replace(shape=(rows[1] - rows[0], slot.shape[1]))
            tensor = _quantized(piece._replace(name=name), take_rows(read(), *rows), scheme)
            self.report(piece)
            return tensor

        return join_rows(self._slabs.map(slab, _slab_cuts(scheme, *slot.shape)), slot.shape[0])


def row_cuts(rows: int, step: int, unit: int) -> list[tuple[int, int]]:
    """The bounds of pieces of `step` rows, rounded up to a multiple of `unit`."""
    step = max(-(-step // unit), 1) * unit
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def outline(tensor: Tensor) -> Any:
    """The weight's shapes and types in memory, with no data."""
    if not isinstance(tensor, PlainTensor):
        return jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
    *stack, outputs, inputs = tensor.shape
    words = -(-inputs // BLOCK), (outputs + tensor.spec.padding[1]) * tensor.scheme.bits
    parts: dict[str, Any] = {
        name: outline(part if name == "order" else part.swapaxes(-1, -2))
        for name, part in tensor.parts.items()
    }
    parts["codes"] = jax.ShapeDtypeStruct((*stack, *words), np.uint32)
    return QuantArray(tensor.spec, **parts)


def _constant(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


def _quantized(slot: Slot, tensor: Tensor, scheme: Scheme) -> PlainTensor:
    param = weights.to_param(slot, tensor, scheme)
    return to_plain(param.T if slot.role == "linear" else param)


def _slab_cuts(scheme: Scheme, rows: int, inputs: int) -> list[tuple[int, int]]:
    """Near ties in the search fall by the shape of its sums, so each slab keeps the matrix's."""
    width = slab_width(scheme, inputs, rows)
    steps = itertools.count(SLAB_WEIGHTS // inputs, width)
    return next(
        cuts
        for cuts in (row_cuts(rows, step, width) for step in steps)
        if all(slab_width(scheme, inputs, b - a) == min(width, b - a) for a, b in cuts)
    )


def _separable(slot: Slot, scheme: Scheme) -> bool:
    """Whether a row's codes and scales depend on no row outside its own tiles."""
    if scheme.method in FOREIGN_METHODS and not scheme.double_quant:
        # Their groups run on from one row into the next, unless they end with it.
        group, height = scheme.tile
        return slot.role != "conv1d" and height == 1 and slot.shape[1] % (group or 1) == 0
    return slot.role != "conv1d" and quantizing.unit(scheme, OUTPUTS) is not None
