"""`Threads` in plain JAX, for the interpreter. Each method follows NVIDIA's PTX manual."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.threads import WARPGROUP, Index, Operand, Ref, Threads


class EmulatedThreads(Threads):
    def masked_or(self, a: jax.Array, mask: int, b: Operand) -> jax.Array:
        return a & _word(mask) | _word(b)

    def pick_bytes(self, low: Operand, high: Operand, selector: Operand) -> jax.Array:
        return _pick_bytes(*(jnp.broadcast_to(_word(a), self.shape) for a in (low, high, selector)))

    def fma(self, a: jax.Array, b: Operand, c: Operand) -> jax.Array:
        return _fma(a, *(jnp.broadcast_to(_word(v), self.shape) for v in (b, c)), dtype=self.dtype)

    def clamp(self, a: jax.Array, low: int, high: int) -> jax.Array:
        return _joined(jnp.clip(*(_halves(_word(v), self.dtype) for v in (a, low, high))))

    def to_pair(self, a: jax.Array) -> jax.Array:
        return _joined(jnp.stack([a.astype(self.dtype)] * 2, axis=-1))

    def gather(self, refs: Sequence[Ref], index: Index) -> jax.Array:
        which, *axes = (jnp.broadcast_to(axis, self.shape) for axis in index)
        arrays = (lax.bitcast_convert_type(r[...], np.dtype(f"u{r.dtype.itemsize}")) for r in refs)
        # Out of bounds reads as all ones, which as a scale is NaN.
        found = (bits.at[*axes].get(mode="fill").astype(jnp.uint32) for bits in arrays)
        return lax.select_n(which, *found)

    def gather_runs(self, refs: Sequence[Ref], index: Index, offset: int = 0) -> jax.Array:
        *leading, last = self._firsts(index)
        return self.gather(refs, [*leading, last + offset + lax.iota(jnp.int32, self.width)])

    def gather_pairs(self, ref: Ref, index: Index, count: int) -> list[jax.Array]:
        *leading, last = self._firsts(index)
        floats = ref[...].at[*leading, last + lax.iota(jnp.int32, 2 * count)].get(mode="fill")
        pairs = _joined(floats.reshape(-1, count, 2))
        return [jnp.broadcast_to(pairs[:, pair, None], self.shape) for pair in range(count)]

    def copy(self, target: Ref, at: Index, refs: Sequence[Ref], index: Index, items: int) -> None:
        """It lands at once, so a missing wait goes unseen."""
        (which, *leading, last), (*rows, column) = self._firsts(index), self._firsts(at)
        run = lax.iota(jnp.int32, items)
        found = [ref[...].at[*leading, last + run].get(mode="fill") for ref in refs]
        values = lax.select_n(jnp.broadcast_to(which, found[0].shape), *found)
        target[...] = target[...].at[*rows, column + run].set(values)

    def store_runs(self, ref: Ref, index: Index, values: jax.Array, wanted: jax.Array) -> None:
        *leading, last = self._firsts(index)
        last = jnp.where(wanted[:, :1], last, ref.shape[-1]) + lax.iota(jnp.int32, self.width)
        ref[...] = ref[...].at[*leading, last].set(values, mode="drop")

    def warp_mma(
        self, sums: Sequence[jax.Array], a: Sequence[jax.Array], b: Sequence[jax.Array]
    ) -> list[jax.Array]:
        return _warp_mma(*map(jnp.stack, (sums, a, b)), dtype=self.dtype)

    def to_matrix(self, pairs: Sequence[jax.Array], layout: Any) -> jax.Array:
        halves = _halves(jnp.stack(pairs), self.dtype)
        # [pair, warp, row, lane in the row, tile of 64 rows, upper 8 rows, half]
        parts = halves.reshape(len(pairs), 4, 8, 4, self.width // 2, 2, 2)
        return parts.transpose(4, 1, 5, 2, 0, 3, 6).reshape(32 * self.width, -1)

    def from_matrix(self, sums: jax.Array, layout: Any) -> jax.Array:
        parts = sums.reshape(self.width // 2, 4, 2, 8, -1)
        return parts.transpose(4, 1, 3, 0, 2).reshape(sums.shape[::-1])

    def mma(self, sums: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return sums + jnp.dot(a.astype(sums.dtype), b.astype(sums.dtype), precision="highest")

    def wgmma(self, sums: Ref, a: jax.Array, b: Ref) -> None:
        if jax.__version_info__ >= (0, 12):
            return super().wgmma(sums, a, b)

        # Before 0.12, the interpreter takes the left operand from shared memory only.
        def through_memory(buffers: Ref) -> None:
            buffer = buffers.at[lax.axis_index(WARPGROUP)]
            buffer[...] = a
            plgpu.commit_smem()
            plgpu.wgmma(sums, buffer, b)

        swizzle = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
        buffers = plgpu.SMEM((lax.axis_size(WARPGROUP), *a.shape), a.dtype, transforms=swizzle)
        pl.run_scoped(through_memory, buffers, collective_axes=WARPGROUP)

    def _statement(self, text: str) -> None:
        pass

    def _firsts(self, index: Index) -> list[jax.Array]:
        return [jnp.broadcast_to(axis, self.shape)[:, :1] for axis in index]


@jax.jit(static_argnames="dtype")
def _warp_mma(sums: jax.Array, a: jax.Array, b: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    # [pair, warp, group of four threads, thread in it, slot, half]
    a, b = (_halves(v, dtype).astype(jnp.float32).reshape(2, 4, 8, 4, -1, 2) for v in (a, b))
    products = jnp.einsum("pwgtsh,pwrth->wgrs", a, b[..., 0, :], precision="highest")
    return list(sums + products.reshape(sums.shape[1], 2, -1).swapaxes(0, 1))


@jax.jit
def _pick_bytes(low: jax.Array, high: jax.Array, selector: jax.Array) -> jax.Array:
    places = lax.iota(jnp.uint32, 4)
    nibbles = selector[..., None] >> 4 * places
    word = jnp.where(nibbles & 4, high[..., None], low[..., None])
    picked = word >> 8 * (nibbles & 3) & 255
    picked = jnp.where(nibbles & 8, (picked >> 7) * 255, picked)
    return (picked << 8 * places).sum(-1, dtype=jnp.uint32)


@jax.jit(static_argnames="dtype")
def _fma(a: jax.Array, b: jax.Array, c: jax.Array, dtype: np.dtype) -> jax.Array:
    x, y, z = (_halves(v, dtype).astype(jnp.float32) for v in (a, b, c))
    # XLA's CPU code flushes bfloat16's subnormals, so they are multiplied as whole numbers.
    bits, info = _halves(a, np.dtype(np.uint16)), jnp.finfo(dtype)
    steps = jnp.where(bits >> 15, -1.0, 1.0) * (bits & 0x7FFF)
    small = steps * 2.0**-info.nmant * lax.optimization_barrier(y * 2.0**info.minexp)
    product = jnp.where(bits & 0x7FFF < 2**info.nmant, small.astype(jnp.float32), x * y)
    return _joined((product + z).astype(dtype))


def _word(value: Operand) -> jax.Array:
    return jnp.asarray(value, jnp.uint32)


def _halves(pairs: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.bitcast_convert_type(pairs, dtype)


def _joined(halves: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(halves, jnp.uint32)
