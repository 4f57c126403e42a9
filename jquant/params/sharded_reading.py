"""Reads a tensor onto a mesh. Each process reads only what its own devices will hold."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jquant.array import QuantArray, is_packed, with_spec
from jquant.array.sharding import placement, quantizing, resharding
from jquant.checkpoint.reader import Checkpoint
from jquant.checkpoint.safetensors_files import Box, Entry
from jquant.formats import cuts
from jquant.formats.bitstream import stream_bytes
from jquant.formats.cuts import SIDES, UNITS, Cut, Shards
from jquant.formats.plain import PlainTensor, Tensor
from jquant.formats.scheme import FOREIGN_METHODS, Scheme
from jquant.formats.spec import GRIDS, PARTS
from jquant.utils.errors import naming


class Source(NamedTuple):
    """A tensor that can be read in boxes.

    Attributes:
        units: For each axis, what a box's bounds must be multiples of. None: it spans the axis.
        read: Gives a box as a NumPy array, or as a packed weight whose parts are. Parts that every
            device holds whole stay whole.
        scheme: The scheme, if it is packed.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    units: tuple[int | None, ...]
    read: Callable[..., Any]
    scheme: Scheme | None = None
    transposed: bool = False

    @property
    def T(self) -> "Source":  # noqa: N802
        """With its last two axes swapped."""

        def read(box: Box) -> Any:
            values = self.read(_swapped(box))
            return values.T if is_packed(values) else values.mT

        turned = self._replace(shape=_swapped(self.shape), units=_swapped(self.units))
        return turned._replace(read=read, transposed=not self.transposed)

    def then(self, change: Callable[[Any], Any]) -> "Source":
        return self._replace(read=lambda box: change(self.read(box)))


def _swapped(each: Any) -> tuple:
    return *each[:-2], each[-1], each[-2]


def source_of(checkpoint: Mapping[str, Tensor], name: str) -> Source:
    """Another library's tensors are read whole."""
    entries = checkpoint.entries if isinstance(checkpoint, Checkpoint) else {}
    if name not in entries:
        return in_memory(checkpoint[name])
    parts = {p: entries[key] for p in ("spec", *PARTS) if (key := f"{name}.{p}") in entries}
    if not parts:
        entry = entries[name]
        return Source(entry.shape, entry.dtype, (1,) * len(entry.shape), entry.read)
    with naming(f"{entries[name].file}, tensor {name!r}"):
        return _packed_source(parts)


def in_memory(tensor: Tensor) -> Source:
    if not isinstance(tensor, PlainTensor):
        return Source(tensor.shape, tensor.dtype, (1,) * tensor.ndim, tensor.__getitem__)
    return _source(tensor, lambda name, box: tensor.parts[name][box])


def quantized(source: Source, scheme: Scheme, axis: int, pack: Callable[[Any], Any]) -> Source:
    """A float matrix or stack, packed box by box. A packed one is only passed to `pack`."""
    source = source.then(lambda box: jax.tree.map(np.asarray, pack(box)))
    stack = source.units[:-2]
    if source.scheme is not None:
        is_foreign = scheme.method in FOREIGN_METHODS
        return source._replace(units=(*stack, None, None)) if is_foreign else source
    units = tuple(quantizing.unit(scheme, side) for side in SIDES)[:: -1 if axis == -1 else 1]
    return source._replace(units=(*stack, *units), scheme=scheme, transposed=axis == -1)


def read_sharded(source: Source, sharding: NamedSharding) -> Any:
    mesh: Any = sharding.mesh
    if source.scheme is None:
        return jax.make_array_from_callback(source.shape, sharding, source.read)
    shards = placement.shards_for(source.shape, source.transposed, sharding)
    return read_cut(source, mesh, placement.cuts_of(source.shape, source.transposed, shards, mesh))


def read_cut(source: Source, mesh: Mesh, each: Sequence[Cut]) -> Any:
    """The tensor, given the cut of each axis. A float one has the padded shape of its shards."""
    read = functools.lru_cache(1)(lambda bounds: source.read(tuple(slice(*b) for b in bounds)))

    @functools.lru_cache(1)
    def shard(numbers: tuple[int, ...]) -> Any:
        units = (unit or size for unit, size in zip(source.units, source.shape, strict=True))
        bounds = tuple(map(cuts.covering, each, numbers, units))
        return _from_box(read(bounds), each, numbers, [start for start, _ in bounds])

    numbers = {d: tuple(_number(mesh, d, cut) for cut in each) for d in mesh.local_devices}
    held = [jax.device_put(shard(numbers[d]), d) for d in sorted(numbers, key=numbers.__getitem__)]
    spec = placement.spec_of([cut.axes for cut in each])
    specs = placement.specs(held[0]) if is_packed(held[0]) else spec
    whole = jax.tree.map(functools.partial(_assembled, mesh), specs, *held)
    return placement.drop_whole_shards(whole) if is_packed(whole) else whole


def _number(mesh: Mesh, device: Any, cut: Cut) -> int:
    place = dict(zip(mesh.axis_names, np.argwhere(mesh.devices == device)[0], strict=True))
    return functools.reduce(lambda n, axis: n * mesh.shape[axis] + int(place[axis]), cut.axes, 0)


def _from_box(box: Any, each: Sequence[Cut], numbers: Sequence[int], starts: Sequence[int]) -> Any:
    """One shard, out of a box that covers it."""
    axes = list(zip(each, numbers, starts, strict=True))
    if not is_packed(box):
        for axis, (cut, number, start) in enumerate(axes, -len(axes)):
            box = resharding.take(
                box, np.maximum(cuts.padded_indices(cut)[number] - start, 0), axis
            )
        return box
    for axis, (cut, number, start) in enumerate(axes[:-2]):
        if not cut.is_even:
            own = cuts.padded_indices(cut)[number] - start
            box = jax.tree.map(functools.partial(np.take, indices=own, axis=axis), box)
    sides = axes[-2:][:: -1 if box.spec.transposed else 1]
    for side, (cut, number, start) in zip(SIDES, sides, strict=True):
        box = resharding.to_shards(box, side, cut, slice(number, number + 1), start)
    (rows, *_), (columns, *_) = sides
    shards = Shards((rows, columns), tuple(cut.axes for cut in each[:-2]))
    return with_spec(box, size=(rows.size, columns.size), shards=shards)


def _assembled(mesh: Mesh, spec: Any, *held: jax.Array) -> jax.Array:
    pairs = zip(held[0].shape, placement.axes_of(spec, held[0].ndim), strict=True)
    shape = tuple(size * placement.device_count(mesh, axes) for size, axes in pairs)
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, spec), list(held))


def _packed_source(entries: dict[str, Entry]) -> Source:
    """Stand-ins for the large parts let the whole tensor's shapes be checked."""
    arrays = {
        name: np.broadcast_to(np.zeros((), entry.dtype), entry.shape)
        if name in ("codes", *GRIDS)
        else entry.read()
        for name, entry in entries.items()
    }
    return _source(PlainTensor.from_arrays(arrays), lambda name, box: entries[name].read(box))


def _source(tensor: PlainTensor, read_part: Callable[[str, Box], np.ndarray]) -> Source:
    grids = [name for name in GRIDS if name in tensor.parts]
    tiles = [[tensor.spec.tile(name)[side] or 1 for name in grids] for side in SIDES]
    units = tuple(math.lcm(UNITS[side], *tiles[side]) for side in SIDES)
    *stack, outputs, inputs = tensor.shape
    order = -1 if tensor.transposed else 1

    def read(box: Box) -> QuantArray:
        return _read_box(tensor, read_part, box[:-2], *box[-2:][::order])

    shape, units = (*stack, *(inputs, outputs)[::order]), (*[1] * len(stack), *units[::order])
    return Source(shape, tensor.dtype, units, read, tensor.scheme, tensor.transposed)


def _read_box(
    tensor: PlainTensor,
    read_part: Callable[[str, Box], np.ndarray],
    stack: Box,
    inputs: slice,
    outputs: slice,
) -> QuantArray:
    def tiles(span: slice, side: int | None) -> slice:
        return slice(span.start // side, -(-span.stop // side)) if side else slice(None)

    words = slice(*(stream_bytes(at, tensor.scheme.bits) for at in (inputs.start, inputs.stop)))
    parts = {"codes": read_part("codes", (*stack, outputs, words))}
    for name in tensor.parts.keys() & GRIDS:
        down, across = tensor.spec.tile(name)
        parts[name] = read_part(name, (*stack, tiles(outputs, across), tiles(inputs, down)))
    shape = tuple(span.stop - span.start for span in (*stack, outputs, inputs))
    box = dataclasses.replace(tensor, shape=shape, parts=parts, activations=None)
    rest: Any = {n: part[stack] for n, part in tensor.parts.items() if n not in parts}
    rest = {name: part if name == "order" else part.mT for name, part in rest.items()}
    return QuantArray(box.spec._replace(activations=tensor.activations), **rest | box.to_memory())
