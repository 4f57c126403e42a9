"""What the threads of a block do with their own registers, where Pallas has no word for it.

A value is an array [128, width]: a row for each thread. A pair is a uint32 that holds two 16-bit
floats. Each method has a stand-in in `emulation`, since the interpreter runs no PTX.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

THREADS = 128
WARPGROUP = "warpgroup"  # The axis that counts a block's groups of that many threads.
_READ_ONLY: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}

Ref = Any
Operand = jax.Array | int
Index = Sequence[Operand]


@dataclasses.dataclass(frozen=True)
class Threads:
    """The threads of one warpgroup.

    Attributes:
        width: How many consecutive outputs a thread serves: 2, 4 or 8.
        dtype: The type of the floats in a pair.
    """

    width: int
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return THREADS, self.width

    def position(self) -> tuple[jax.Array, jax.Array]:
        """Each element's thread and slot."""
        thread, slot = (
            plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self._layout)
            for axis in (0, 1)
        )
        return thread, slot

    def spread(self, value: jax.Array | int, dtype: Any = jnp.int32) -> jax.Array:
        """The same scalar in every element."""
        return plgpu.layout_cast(jnp.full(self.shape, value, dtype), self._layout)

    def held(self, constant: int) -> jax.Array:
        """A constant that ptxas cannot see, and so keeps in a register between its uses."""
        return self.masked_or(self.position()[0].astype(jnp.uint32), 2**30, constant)

    def masked_or(self, a: jax.Array, mask: int, b: Operand) -> jax.Array:
        """`a & mask | b`. With two constants, the compiler would spend two instructions."""
        return self._ptx("lop3.b32 $0, {}, {}, {}, 0xea;", a, mask, b)

    def pick_bytes(self, low: Operand, high: Operand, selector: Operand) -> jax.Array:
        """Byte i is the one of the eight in (low, high) that the selector's nibble i names."""
        return self._ptx("prmt.b32 $0, {}, {}, {};", low, high, selector)

    def fma(self, a: jax.Array, b: Operand, c: Operand) -> jax.Array:
        """`a * b + c` on pairs, rounded once. Subnormals are kept."""
        return self._ptx(f"fma.rn.{self._pair_type} $0, {{}}, {{}}, {{}};", a, b, c)

    def clamp(self, a: jax.Array, low: int, high: int) -> jax.Array:
        """Keeps pairs within the bounds. NaN stays NaN."""
        a = self._ptx(f"max.NaN.{self._pair_type} $0, {{}}, {{}};", a, low)
        return self._ptx(f"min.NaN.{self._pair_type} $0, {{}}, {{}};", a, high)

    def to_pair(self, a: jax.Array) -> jax.Array:
        """A float32, rounded, in both halves of a pair."""
        bits = jax.lax.bitcast_convert_type(a, jnp.uint32)
        return self._ptx(f"cvt.rn.{self._pair_type}.f32 $0, {{0}}, {{0}};", bits)

    def gather(self, refs: Sequence[Ref], index: Index) -> jax.Array:
        """The bits of `refs[index[0]][index[1:]]`, widened to uint32."""
        item = 8 * refs[0].dtype.itemsize

        def load(address: Callable[[int], ir.Value]) -> Any:
            return self._array([_load(_bits(item), address(slot)) for slot in range(self.width)])

        return self._at(load, refs, index)

    def gather_runs(self, refs: Sequence[Ref], index: Index, offset: int = 0) -> jax.Array:
        """Each thread's `width` items that start `offset` past its first index, in one load."""
        item = 8 * refs[0].dtype.itemsize

        def load(address: Callable[[int], ir.Value]) -> Any:
            start = mgpu.utils.getelementptr(address(0), [offset], _bits(item))
            return self._array(
                _elements(_load(ir.VectorType.get((self.width,), _bits(item)), start))
            )

        return self._at(load, refs, index)

    def gather_pairs(self, ref: Ref, index: Index, count: int) -> list[jax.Array]:
        """The `count` pairs from each thread's first index on, each in all of its slots."""

        def load(address: Callable[[int], ir.Value]) -> Any:
            pairs = _elements(_load(ir.VectorType.get((count,), _bits(32)), address(0)))
            return [self._array([pair] * self.width) for pair in pairs]

        return self._at(load, [ref], (0, *index), [self._type(jnp.uint32)] * count)

    def copy(self, target: Ref, at: Index, refs: Sequence[Ref], index: Index, items: int) -> None:
        """Starts each thread's copy of 4, 8 or 16 bytes from its first index to shared memory."""
        size = items * target.dtype.itemsize
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size};"

        def emit(_: object, shared: ir.Value, *args: Any) -> Any:
            axes = [_slots(axis)[0] for axis in args[len(refs) :]]
            source = _address(args[: len(refs)], axes[: len(index)])
            _run(text, llvm.ptrtoint(_bits(32), _address([shared], axes[len(index) :])), source)
            return []

        axes = self._axes((*index, 0, *at))
        self._inline(emit, (target, *refs, *axes), [], 1 + len(refs), writes=1)

    def commit_copies(self) -> None:
        """Makes one group of the copies that were started since the last."""
        self._statement("cp.async.commit_group;")

    def wait_for_copies(self, pending: int) -> None:
        """Returns when all of the warp's copies have landed, but for the last `pending` groups."""
        self._statement(f"cp.async.wait_group {pending};")
        self.synchronize_warp()

    def synchronize_warp(self) -> None:
        self._statement("bar.warp.sync 0xffffffff;")

    def store_runs(self, ref: Ref, index: Index, values: jax.Array, wanted: jax.Array) -> None:
        """Writes each thread's values from its first index on, if the thread is `wanted`."""

        def store(address: Callable[[int], ir.Value], values: Any, wanted: Any) -> Any:
            run = values.registers.item()
            with mgpu.when(_slots(wanted)[0]):
                llvm.store(run, address(0), alignment=_alignment(run.type))
            return []

        self._at(store, [ref], (0, *index), [], (values, wanted))

    def warp_mma(
        self, sums: Sequence[jax.Array], a: Sequence[jax.Array], b: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """Adds a product over 16 inputs, which each warp computes by itself.

        The four threads 4 g to 4 g + 3 hold two pairs of weights each for the same outputs, in `a`,
        and two pairs of row g each, in `b`. Thread t's two sums are for row 2 (t % 4) and the next.
        """
        kind = self._pair_type.removesuffix("x2")
        text = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        )

        def emit(_: object, *arrays: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
            even, odd, low, high, *rows = map(_slots, arrays)
            f32, found = ir.F32Type.get(), []
            for one, two in zip(range(0, self.width, 2), range(1, self.width, 2), strict=True):
                weights = low[one], low[two], high[one], high[two]
                result: Any = llvm.inline_asm(
                    llvm.StructType.get_literal([f32] * 4),
                    [*weights, rows[0][0], rows[1][0], even[one], odd[one], even[two], odd[two]],
                    text,
                    "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
                    has_side_effects=True,
                )
                found += [llvm.extractvalue(f32, result, [i]) for i in range(4)]
            halves = (_objects([[_vector(found[row::2])]]) for row in (0, 1))
            return [_fragments(half, self.shape, self._layout) for half in halves]

        return self._inline(emit, (*sums, *a, *b), [self._type(jnp.float32)] * 2)

    def to_matrix(self, pairs: Sequence[jax.Array], layout: Any) -> jax.Array:
        """The tensor cores' left operand [32 * width, 8 * len(pairs)]. No data moves.

        Thread t's pair p fills columns 8 p + 2 (t % 4) and the next. Its outputs land in
        scattered rows, which `from_matrix` puts back in order.
        """
        shape = 32 * self.width, 8 * len(pairs)

        def rename(_: object, *pairs: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(self.dtype))
            slots = [[llvm.bitcast(pair, v) for v in _slots(values)] for values in pairs]
            registers = _objects(slots).reshape(len(pairs), -1, 2).swapaxes(0, 1)
            return _fragments(registers, shape, layout)

        return self._inline(rename, pairs, plgpu.ShapeDtypeStruct(shape, self.dtype, layout))

    def from_matrix(self, sums: jax.Array, layout: Any) -> jax.Array:
        """The tensor cores' sums [outputs, rows] as [rows, outputs], in order. No data moves."""
        outputs, rows = sums.shape
        tiling = plgpu.Tiling(((8, outputs), (8, outputs // 4), (2, self.width)))
        turned = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -4), vector_dim=-1)

        def rename(_: object, sums: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            scalars = _objects([_elements(register) for register in sums.registers.flat])
            runs = scalars.reshape(-1, rows // 8, 2, 2).transpose(1, 3, 0, 2)
            registers = _objects([[_vector(run)] for run in runs.reshape(-1, self.width)])
            return _fragments(registers, (rows, outputs), turned)

        result = plgpu.ShapeDtypeStruct((rows, outputs), sums.dtype, turned)
        return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(rename)(sums)

    def mma(self, sums: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return plgpu.mma(sums, a, b)

    def wgmma(self, sums: Ref, a: jax.Array, b: Ref) -> None:
        plgpu.wgmma(sums, a, b)

    @property
    def _layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED(self.shape, vec_size=self.width)

    @property
    def _pair_type(self) -> str:
        return "f16x2" if self.dtype == jnp.float16 else "bf16x2"

    def _ptx(self, template: str, *operands: Operand) -> jax.Array:
        text = template.format(*(f"${number + 1}" for number in range(len(operands))))
        constants = [operand if isinstance(operand, int) else None for operand in operands]

        def emit(_: object, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            values, word = map(_slots, arrays), _bits(32)
            columns = [
                next(values) if c is None else [mgpu.c(c, word)] * self.width for c in constants
            ]
            rows, constraints = zip(*columns, strict=True), "=r" + ",r" * len(columns)
            return self._array([llvm.inline_asm(word, row, text, constraints) for row in rows])

        return self._inline(emit, [a for a in operands if not isinstance(a, int)])

    def _at(
        self,
        access: Callable[..., Any],
        refs: Sequence[Ref],
        index: Index,
        result: Any = None,
        values: Sequence[jax.Array] = (),
    ) -> Any:
        """Calls `access` with a function from a slot to its address, and then the values."""

        def emit(_: object, *args: Any) -> Any:
            memories, axes = args[: len(refs)], args[len(refs) :][: len(index)]
            rest = args[len(refs) + len(index) :]
            return access(lambda slot: _address(memories, [_slots(a)[slot] for a in axes]), *rest)

        args = *refs, *self._axes(index), *values
        return self._inline(emit, args, result, len(refs), writes=len(refs) if values else 0)

    def _axes(self, index: Index) -> list[jax.Array]:
        return [jnp.asarray(axis) if jnp.ndim(axis) else self.spread(axis) for axis in index]

    def _statement(self, text: str) -> None:
        plgpu.inline_mgpu()(lambda _: _run(text))()

    def _inline(
        self,
        emit: Callable[..., Any],
        args: Sequence[Any],
        result: Any = None,
        refs: int = 0,
        writes: int = 0,
    ) -> Any:
        """The first `refs` arguments are references, and the first `writes` of those change."""
        types = [plgpu.RefType(**({} if n < writes else _READ_ONLY)) for n in range(refs)]
        types += [self._layout] * (len(args) - refs)
        result = self._type(jnp.uint32) if result is None else result
        values = [plgpu.layout_cast(value, self._layout) for value in args[refs:]]
        return plgpu.inline_mgpu(arg_types=types, return_type=result)(emit)(*args[:refs], *values)

    def _type(self, dtype: Any) -> Any:
        return plgpu.ShapeDtypeStruct(self.shape, dtype, self._layout)

    def _array(self, slots: Sequence[Any]) -> mgpu.FragmentedArray:
        words = [v if v.type == _bits(32) else arith.extui(_bits(32), v) for v in slots]
        return _fragments(_objects([[_vector(words)]]), self.shape, self._layout, signed=False)


def quotient(position: jax.Array, side: int) -> jax.Array:
    """Unsigned, which is a single shift where `side` is a power of two."""
    return (position.astype(jnp.uint32) // side).astype(jnp.int32)


def _run(text: str, *operands: ir.Value) -> None:
    """An instruction with no result, which stays in its place among loads and stores."""
    kinds = ["r" if operand.type == _bits(32) else "l" for operand in operands]
    void, constraints = ir.Type.parse("!llvm.void"), ",".join([*kinds, "~{memory}"])
    llvm.inline_asm(void, operands, text, constraints, has_side_effects=True)


def _address(memories: Sequence[ir.Value], index: Sequence[ir.Value]) -> ir.Value:
    """In 64 bits, since a stack of experts may hold more than 2^31 elements."""
    (which, *axes), kinds = index, [ir.MemRefType(memory.type) for memory in memories]

    def chosen(options: Sequence[ir.Value]) -> ir.Value:
        value = options[0]
        for number, option in enumerate(options[1:], 1):
            matches = arith.cmpi(arith.CmpIPredicate.eq, which, mgpu.c(number, _bits(32)))
            value = arith.select(matches, option, value)
        return value

    offset = mgpu.c(0, _bits(64))
    for axis, *strides in zip(axes, *(k.get_strides_and_offset()[0] for k in kinds), strict=True):
        stride = chosen([mgpu.c(stride, _bits(64)) for stride in strides])
        offset = arith.addi(offset, arith.muli(arith.extui(_bits(64), axis), stride))
    base = chosen([mgpu.utils.memref_ptr(memory) for memory in memories])
    if not mgpu.utils.is_smem_ref(kinds[0]):
        base = llvm.addrspacecast(llvm.PointerType.get(1), base)
    return mgpu.utils.getelementptr(base, [offset], _bits(mgpu.bitwidth(kinds[0].element_type)))


def _load(kind: ir.Type, address: ir.Value) -> ir.Value:
    return llvm.load(kind, address, alignment=_alignment(kind))


def _alignment(kind: ir.Type) -> int:
    return min(mgpu.bytewidth(kind), 16)


def _fragments(
    registers: np.ndarray, shape: tuple[int, int], layout: Any, signed: bool | None = None
) -> mgpu.FragmentedArray:
    layout = layout.to_mgpu()
    registers = registers.reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)


def _slots(array: mgpu.FragmentedArray) -> list[ir.Value]:
    return _elements(array.registers.item())


def _elements(register: ir.Value) -> list[ir.Value]:
    return [vector.extract(register, [], [i]) for i in range(ir.VectorType(register.type).shape[0])]


def _vector(elements: Any) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(elements),), elements[0].type), [*elements])


def _objects(rows: Sequence[Sequence[ir.Value]]) -> np.ndarray:
    return np.array(rows, dtype=object)


def _bits(count: int) -> ir.Type:
    return ir.IntegerType.get_signless(count)
