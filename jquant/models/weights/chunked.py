"""Quantizes a model's tensors a chunk of rows at a time, so that none need be whole in memory."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jquant.architectures.description import Architecture
from jquant.architectures.tensors import KINDS, TensorInfo, tensor_infos
from jquant.array import QuantArray, to_plain
from jquant.array.sharding import quantizing
from jquant.checkpoint.experts import FloatStack
from jquant.checkpoint.mapped import join_rows, mapped, take_rows
from jquant.formats.cuts import OUTPUTS
from jquant.formats.layout import BLOCK
from jquant.formats.plain import PlainTensor, Tensor
from jquant.formats.scheme import FOREIGN_METHODS, Scheme
from jquant.models.weights import state_dict
from jquant.models.weights.readers import readers_of
from jquant.quantizer.inputs import Inputs
from jquant.quantizer.quantize import chunk_width
from jquant.utils import system
from jquant.utils.errors import naming
from jquant.utils.progress import Progress

# The most float weights that one thread holds.
CHUNK_WEIGHTS = 2**22


class Preparation(NamedTuple):
    """What calibration has found, for the quantizer to apply.

    Attributes:
        inputs: By layer, the inputs part of each of its matrices.
        vectors: By name, the norms' tensors that take the place of the checkpoint's.
    """

    inputs: Mapping[str, Sequence[Inputs]] = {}
    vectors: Mapping[str, np.ndarray] = {}


class ChunkedReader:
    """Gives each tensor, with the codes that `state_dict.read_params` would choose."""

    def __init__(
        self,
        model: Architecture,
        tensors: Mapping[str, Tensor],
        schemes: Mapping[str, Scheme | None],
        progress: Progress | None,
        preparation: Preparation = Preparation(),  # noqa: B008
    ) -> None:
        self.infos = tensor_infos(model)
        self._readers = readers_of(model, self.infos, mapped(tensors))
        self._readers |= {name: _constant(vector) for name, vector in preparation.vectors.items()}
        self._schemes, self._inputs = schemes, preparation.inputs
        self._progress, self._total = progress, sum(math.prod(info.shape) for info in self.infos)
        # A tensor's thread waits for those of its chunks, so they cannot share a pool.
        threads = min(system.thread_count(), 8)
        self._chunks, self._tensors = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tensors.shutdown(wait=False, cancel_futures=True)
        self._chunks.shutdown(cancel_futures=True)
        self._tensors.shutdown()

    def scheme(self, info: TensorInfo) -> Scheme | None:
        return self._schemes.get(info.layer) if info.kind in KINDS else None

    def each(self, infos: Iterable[TensorInfo]) -> Iterator[Tensor]:
        return self._tensors.map(self.tensor, infos)

    def tensor(self, info: TensorInfo) -> Tensor:
        tensor = self.source(info)()
        return np.asarray(tensor) if isinstance(tensor, FloatStack) else tensor

    def source(self, info: TensorInfo) -> Callable[[], Tensor]:
        """Gives the tensor, however often it is called. What is left as it is stays on disk."""
        read, scheme = self.stored(info), self.scheme(info)
        if scheme is not None and isinstance(read(), np.ndarray) and _separable(info, scheme):
            return _constant(self._in_chunks(info, scheme, read))
        read = read if scheme is None else _constant(self._quantized(info, read(), scheme))
        self.report(info)
        return read

    def stored(self, info: TensorInfo) -> Callable[[], Tensor]:
        """A mapping keeps every page that was read, so each call gives a new one."""
        tensor = self._readers[info.name]()
        with naming(info.name):
            state_dict.check_tensor(info, outline(tensor))
        data = tensor.parts["codes"] if isinstance(tensor, PlainTensor) else tensor
        return self._readers[info.name] if isinstance(data, np.memmap) else _constant(tensor)

    def report(self, info: TensorInfo) -> None:
        if self._progress is not None:
            self._progress(info.layer, math.prod(info.shape), self._total)

    def _in_chunks(
        self, info: TensorInfo, scheme: Scheme, read: Callable[[], Tensor]
    ) -> PlainTensor:
        def chunk(rows: tuple[int, int]) -> PlainTensor:
            name = f"{info.name}, counting from row {rows[0]}" if rows[0] else info.name
            tensor = self._quantized(info, take_rows(read(), *rows), scheme, name)
            self.report(info._replace(shape=tensor.shape))
            return tensor

        return join_rows(self._chunks.map(chunk, _chunk_bounds(scheme, *info.shape)), info.shape[0])

    def _quantized(
        self, info: TensorInfo, tensor: Tensor, scheme: Scheme, name: str = ""
    ) -> PlainTensor:
        """The tensor; or some of its rows, which errors are to call by this name."""
        part = info._replace(name=name, shape=tensor.shape) if name else info
        param = state_dict.to_param(part, tensor, scheme, self._inputs.get(info.layer, ()))
        return to_plain(state_dict.turned(info, param))


def row_bounds(rows: int, step: int, unit: int) -> list[tuple[int, int]]:
    """The bounds of chunks of `step` rows, rounded up to a multiple of `unit`."""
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


def _chunk_bounds(scheme: Scheme, rows: int, inputs: int) -> list[tuple[int, int]]:
    """Near ties in the search fall by the shape of its sums, so each chunk keeps the matrix's."""
    width = chunk_width(scheme, inputs, rows)
    steps = itertools.count(CHUNK_WEIGHTS // inputs, width)
    return next(
        cuts
        for cuts in (row_bounds(rows, step, width) for step in steps)
        if all(chunk_width(scheme, inputs, b - a) == min(width, b - a) for a, b in cuts)
    )


def _separable(info: TensorInfo, scheme: Scheme) -> bool:
    """Whether a row's codes and scales depend on no row outside its own tiles."""
    if info.is_stack:
        return False  # It is read an expert at a time anyway.
    if scheme.method in FOREIGN_METHODS and not scheme.double_quant:
        # Their groups run on from one row into the next, unless they end with it.
        group, height = scheme.tile
        return info.kind != "conv1d" and height == 1 and info.shape[1] % (group or 1) == 0
    return info.kind != "conv1d" and quantizing.unit(scheme, OUTPUTS) is not None
