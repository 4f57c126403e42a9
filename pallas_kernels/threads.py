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
_READ_ONLY: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}

Ref = Any
Operand = jax.Array | int


@dataclasses.dataclass(frozen=True)
class Threads:
    """The threads of one block.

    Attributes:
        width: How many consecutive outputs a thread serves: 2 or 4.
        dtype: The type of the floats in a pair.
    """

    width: int
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return THREADS, self.width

    def position(self) -> tuple[jax.Array, jax.Array]:
        """Each element's output in the tile, and which of four blocks of inputs it decodes."""
        thread, slot = (
            plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self._layout)
            for axis in (0, 1)
        )
        return (thread >> 2) * self.width + slot, thread & 3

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

    def gather(self, ref: Ref, index: Sequence[jax.Array]) -> jax.Array:
        """The bits of `ref[index]`, from global memory, widened to uint32."""

        def load(_: object, memory: ir.Value, *index: mgpu.FragmentedArray) -> Any:
            item = ir.IntegerType.get_signless(8 * ref.dtype.itemsize)
            items = [_load(item, _address(memory, index, slot)) for slot in range(self.width)]
            return self._array([v if item == _i32() else arith.extui(_i32(), v) for v in items])

        return self._inline(load, (ref, *index), refs=1)

    def gather_runs(self, ref: Ref, index: Sequence[jax.Array], offset: int) -> jax.Array:
        """Each thread's `width` words that start `offset` past its first index, in one load."""

        def load(_: object, memory: ir.Value, *index: mgpu.FragmentedArray) -> Any:
            run = ir.VectorType.get((self.width,), _i32())
            address = mgpu.utils.getelementptr(_address(memory, index, 0), [offset], _i32())
            return self._array(_elements(_load(run, address)))

        return self._inline(load, (ref, *index), refs=1)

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
            values = map(_slots, arrays)
            columns = [
                next(values) if c is None else [mgpu.c(c, _i32())] * self.width for c in constants
            ]
            rows, constraints = zip(*columns, strict=True), "=r" + ",r" * len(columns)
            return self._array([llvm.inline_asm(_i32(), row, text, constraints) for row in rows])

        return self._inline(emit, [a for a in operands if not isinstance(a, int)])

    def _inline(
        self, emit: Callable[..., Any], args: Sequence[Any], result: Any = None, refs: int = 0
    ) -> jax.Array:
        types = [plgpu.RefType(**_READ_ONLY)] * refs + [self._layout] * (len(args) - refs)
        result = result or plgpu.ShapeDtypeStruct(self.shape, jnp.uint32, self._layout)
        values = [plgpu.layout_cast(value, self._layout) for value in args[refs:]]
        return plgpu.inline_mgpu(arg_types=types, return_type=result)(emit)(*args[:refs], *values)

    def _array(self, slots: Sequence[Any]) -> mgpu.FragmentedArray:
        return _fragments(_objects([[_vector(slots)]]), self.shape, self._layout, signed=False)


def _address(memory: ir.Value, index: Sequence[mgpu.FragmentedArray], slot: int) -> ir.Value:
    """In 64 bits, since a stack of experts may hold more than 2^31 elements."""
    i64, kind = ir.IntegerType.get_signless(64), ir.MemRefType(memory.type)
    offset = mgpu.c(0, i64)
    for axis, stride in zip(index, kind.get_strides_and_offset()[0], strict=True):
        step = arith.muli(arith.extui(i64, _slots(axis)[slot]), mgpu.c(stride, i64))
        offset = arith.addi(offset, step)
    base = llvm.addrspacecast(llvm.PointerType.get(1), mgpu.utils.memref_ptr(memory))
    item = ir.IntegerType.get_signless(mgpu.bitwidth(kind.element_type))
    return mgpu.utils.getelementptr(base, [offset], item)


def _load(kind: ir.Type, address: ir.Value) -> ir.Value:
    return llvm.load(kind, address, alignment=mgpu.bytewidth(kind))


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


def _i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)
