"""A packed weight in a traced function: its products and its lookups, as jquant's ops."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import QuantArray, with_spec
from jquant.array.ops import backends
from jquant.array.ops.decode import dequantize, take
from jquant.array.ops.grouped import grouped_matmul
from jquant.array.ops.matmul import Precision, matmul
from jquant.array.sharding import per_device, placement
from jquant.formats.cuts import INPUTS, Axes
from jquant.formats.spec import FLOAT_DTYPES
from jquant.tracing import layout
from jquant.tracing.interpreter import PARTIAL_PRODUCT
from jquant.tracing.layout import Labelled, Operands, sizes
from jquant.tracing.products import Contraction
from jquant.tracing.refs import Digit, Digits, WeightRef, size_of


class Options(NamedTuple):
    """The arguments of `jquant.matmul`."""

    implementation: str = "auto"
    precision: Precision = "exact"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedWeight:
    """See `tracing.interpreter.Weight`. `report` gets the cause of each use that is not fused."""

    q: QuantArray
    options: Options = dataclasses.field(metadata={"static": True})
    report: Callable[[str], None] = dataclasses.field(metadata={"static": True})

    def multiply(
        self, ref: WeightRef, contraction: Contraction, result: Any, x: jax.Array, *groups: Any
    ) -> jax.Array | None:
        if not {x.dtype, result.dtype} <= set(FLOAT_DTYPES):
            self.report(f"decoded for a product of {x.dtype} that gives {result.dtype}")
            return None
        x = contraction.prepare(x) if contraction.prepare else jnp.asarray(x)
        sides = self.q.ndim - 2, self.q.ndim - 1
        found = layout.operands_of(
            ref, contraction, x.shape, *sides[:: -1 if self.q.spec.transposed else 1]
        )
        if found is None:
            self.report("decoded for a product over other axes than those that it is grouped along")
            return None
        dtype = jnp.result_type(x.dtype, ref.dtype, result.dtype)
        q = (self.q.T if self.q.spec.transposed else self.q).astype(dtype)
        options = self.options._asdict()
        if x.dtype == jnp.bfloat16 != dtype and backends.default_platform() == "cuda":
            # There, "fast" takes float32 inputs in bfloat16, which is what these were.
            options["precision"] = "fast"
        product = _grouped if groups else _indexed if ref.picked or layout.indexed(ref) else _plain
        y = product(Labelled(x.astype(dtype), found.x), q, ref, found, *groups, **options)
        return _finished(y, found.result).transpose(contraction.order)

    def read(self, ref: WeightRef, reader: str | None) -> jax.Array:
        q = self.q.astype(ref.dtype)
        sides = [axis for axis in (q.ndim - 2, q.ndim - 1) if layout.is_picked(ref, axis)]
        # To give some rows is what a table is for, unless they are then a product's matrix.
        if reader and (not sides or reader == PARTIAL_PRODUCT):
            self.report(f"decoded for {reader}")
        values = _rows(q, ref, sides[0]) if sides else _members(q, ref)
        for digit in (digit for digit in ref.picked if digit in values.digits):
            values = _chosen(values, ref, digit)
        return layout.array_of(ref, values)

    def split(self, axes: dict[int, Axes], mesh: Any) -> "tuple[PackedWeight, Any] | None":
        q, spec = self.q, placement.spec_of([axes.get(axis, ()) for axis in range(self.q.ndim)])
        shards = placement.shards_for(q.shape, q.spec.transposed, jax.NamedSharding(mesh, spec))
        mixes = shards.cuts[INPUTS].num_shards > 1 and per_device.mixes_inputs(q)
        if mixes or not all(cut.is_even for cut in shards.cuts):
            return None
        q = with_spec(placement.placed(q, mesh, shards), shards=shards)
        return self._with(q), self._with(placement.specs(q))

    def local(self) -> "PackedWeight":
        return self._with(per_device.local(self.q))

    def _with(self, q: QuantArray) -> "PackedWeight":
        return dataclasses.replace(self, q=q)


def _plain(x: Labelled, q: QuantArray, ref: WeightRef, found: Operands, **options: Any) -> Labelled:
    """A matrix, or every member of a stack."""
    rows, stack = sizes(found.rows), q.shape[:-2]
    if set(found.members) & set(x.digits):
        array = x.spread(found.rows + found.members + found.inputs).reshape(*rows, *stack, 1, -1)
    else:
        array = x.to(found.rows + found.inputs)
        array = array.reshape(*rows, *[1] * (len(stack) + bool(stack)), q.shape[-2])
    return Labelled(matmul(array, q, **options), found.rows + found.members + found.outputs)


def _indexed(
    x: Labelled, q: QuantArray, ref: WeightRef, found: Operands, **options: Any
) -> Labelled:
    """Members that a loop or the data picked. The whole stack goes to the kernel, with an index."""
    lead = found.members + found.rows
    stack, index = _one_stack(q, ref, lead)
    array = x.spread(lead + found.inputs).reshape(*sizes(lead), q.shape[-2])
    index = index if found.members else index.reshape(())
    return Labelled(matmul(array, stack, index=index, **options), lead + found.outputs)


def _grouped(
    x: Labelled, q: QuantArray, ref: WeightRef, found: Operands, groups: jax.Array, **options: Any
) -> Labelled:
    """A ragged product. Where an expert has several matrices, each is a call."""
    lead, count = found.members + found.groups, size_of(found.members)
    stack, index = _one_stack(q, ref, lead)
    members = jnp.broadcast_to(index, sizes(lead)).reshape(count, -1)
    arrays = x.spread(found.members + found.rows + found.inputs)
    arrays = arrays.reshape(count, size_of(found.rows), q.shape[-2])
    ys = [grouped_matmul(arrays[i], stack, groups, members[i], **options) for i in range(count)]
    return Labelled(jnp.stack(ys), found.members + found.rows + found.outputs)


def _finished(y: Labelled, axes: Sequence[Digits]) -> jax.Array:
    """With the result's axes. Members that it does not have were contracted, so they are added."""
    wanted = sum(axes, ())
    if summed := tuple(digit for digit in y.digits if digit not in wanted):
        y = Labelled(y.to(summed + wanted).sum(range(len(summed))), wanted)
    return y.to(wanted).reshape([size_of(digits) for digits in axes])


def _one_stack(q: QuantArray, ref: WeightRef, wanted: Digits) -> tuple[QuantArray, Any]:
    """The weight as [members, :, :], and the member at each place of `wanted`.

    On a mesh, members are numbered by their device first, so that merging the axes moves none.
    """
    stack, mesh = q.shape[:-2], placement.mesh_of(q.codes)
    places = [layout.position(ref, axis, wanted) for axis in range(len(stack))]
    if len(stack) != 1:
        names = placement.stack_axes(q) if q.spec.shards and not mesh.empty else [()] * len(stack)
        counts = [placement.device_count(mesh, each) for each in names]
        lengths = [size // count for size, count in zip(stack, counts, strict=True)]
        pairs = [divmod(place, length) for place, length in zip(places, lengths, strict=True)]
        if math.prod(counts) > 1:
            places, stack = [pair[i] for i in (0, 1) for pair in pairs], (*counts, *lengths)
        q = jax.tree.map(lambda part: _merged(part, counts, lengths), q)
        q = with_spec(q, shards=q.spec.shards and q.spec.shards._replace(stack=(sum(names, ()),)))
    index = layout.ravel(places, stack)
    if ref.fill is not None:
        index = jnp.where(
            Labelled(ref.index, layout.indexed(ref)).to(wanted) < 0, len(q.codes), index
        )
    return q, index


def _merged(part: jax.Array, counts: Sequence[int], lengths: Sequence[int]) -> jax.Array:
    rank, rest = len(counts), part.shape[len(counts) :]
    if math.prod(counts) == 1:
        return part.reshape(-1, *rest)
    axes, mesh = placement.typed_axes(part), placement.mesh_of(part)
    lies = jax.NamedSharding(mesh, placement.spec_of([sum(axes[:rank], ()), *axes[rank:]]))
    part = part.reshape(*np.ravel([counts, lengths], "F"), *rest)
    part = jnp.moveaxis(part, range(0, 2 * rank, 2), range(rank))
    return part.reshape(-1, *rest, out_sharding=lies if mesh.explicit_axes else None)


def _places(ref: WeightRef, *axes: int) -> Digits:
    """The digits that the positions along these axes of the weight vary with."""
    unpicked = (digit for digit in layout.along(ref, *axes) if digit not in ref.picked)
    return (*layout.indexed(ref), *unpicked)


def _rows(q: QuantArray, ref: WeightRef, side: int) -> Labelled:
    """Decodes the rows or the columns that are picked, of every member."""
    places = _places(ref, side)
    values = take(q, jnp.broadcast_to(layout.position(ref, side, places), sizes(places)), side)
    before, after = layout.along(ref, *range(side)), layout.along(ref, side + 1)
    return Labelled(values, before + places + after)


def _members(q: QuantArray, ref: WeightRef) -> Labelled:
    """Decodes the members that are picked, or else all."""
    stack, matrix = range(q.ndim - 2), layout.along(ref, q.ndim - 2, q.ndim - 1)
    if not layout.is_picked(ref, *stack):
        return Labelled(dequantize(q), layout.along(ref, *stack) + matrix)
    places = _places(ref, *stack)
    merged, index = _one_stack(q, ref, places)
    return Labelled(take(merged, jnp.broadcast_to(index, sizes(places))), places + matrix)


def _chosen(values: Labelled, ref: WeightRef, digit: Digit) -> Labelled:
    """Picks along a digit that was decoded whole."""
    at = Labelled(ref.coordinate(digit), layout.indexed(ref)).to(values.digits)
    array = jnp.take_along_axis(values.to(values.digits), at, values.digits.index(digit))
    return Labelled(array, tuple(other for other in values.digits if other != digit))
