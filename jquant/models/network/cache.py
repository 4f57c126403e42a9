"""The KV cache."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jquant.architectures.description import Architecture
from jquant.array.ops import cpu
from jquant.array.ops.rounding import rounded, to_codes
from jquant.array.serialization import exportable
from jquant.cpu import library
from jquant.formats.activations import Activations, CacheRounding
from jquant.params import hosts

# fp8 is held as its bits, since XLA on a CPU converts a whole fp8 array to update one slot.
_CODE_DTYPES = {"int8": jnp.int8, "fp8": jnp.uint8}


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounded:
    """Keys or values in 8 bits.

    Attributes:
        codes: [batch, kv heads, slots, depth], as bytes; or None, if rounded but not kept.
        peaks: Float32 [batch, kv heads, slots, 1]; what the largest code stands for. Static ones
            are there from the start.
    """

    how: Activations = dataclasses.field(metadata={"static": True})
    codes: Any
    peaks: jax.Array


# Keys or values [batch, kv heads, slots, depth], and one layer's of both.
KeysOrValues = jax.Array | Rounded
LayerCache = tuple[KeysOrValues, KeysOrValues]


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """Keys and values, in rows that each have a length of their own. A pytree, made to be donated.

    Its methods are pure, and work under `jit`. There nothing can raise, so `truncate` takes a
    negative length for zero, `put` passes over a row that is out of range, and `take` gives a full
    row for it, whose logits are NaN.

    Attributes:
        layers: Each layer has arrays of its own, so that an update copies nothing.
        real: [batch, slots]; whether a slot holds a token. Earlier releases left gaps for padding.
        filled: No row reaches past this. Steps that those releases exported write all rows here.
    """

    layers: tuple[LayerCache, ...]
    real: jax.Array
    filled: jax.Array

    @classmethod
    def empty(
        cls,
        model: Architecture,
        batch: int,
        slots: int,
        dtype: DTypeLike,
        rounding: CacheRounding | None = None,
    ) -> "Cache":
        shape = batch, model.kv_heads, slots, model.depth

        def blank(unkept: Rounded | None) -> KeysOrValues:
            if unkept is None:
                return jnp.zeros(shape, dtype)
            codes = jnp.zeros(shape, _CODE_DTYPES[str(unkept.how.format)])
            return Rounded(unkept.how, codes, jnp.full((*shape[:3], 1), unkept.peaks))

        pairs: list[Any] = [pair or (None, None) for pair in uncached(model, rounding)]
        layers = tuple((blank(keys), blank(values)) for keys, values in pairs)
        return cls(layers, jnp.zeros((batch, slots), bool), jnp.zeros((), jnp.int32))

    @property
    def slots(self) -> int:
        """The most tokens that a row can hold."""
        return self.real.shape[1]

    @property
    def lengths(self) -> jax.Array:
        """The tokens in each row, as int32 [batch]."""
        return jnp.sum(self.real, axis=1, dtype=jnp.int32)

    def truncate(self, lengths: ArrayLike) -> "Cache":
        """Forgets the last tokens of each row. The keys and values are shared, and not copied.

        Args:
            lengths: How many tokens to keep: one number, or one for each row. Zero frees a row.

        Returns:
            The shorter cache. A row that is no longer than its number stays as it is.
        """
        batch, lengths = self.real.shape[0], _integers("lengths", lengths, 0, 2**31)
        if lengths.shape not in ((), (batch,)):
            raise ValueError(f"Give one length or {batch}, one for each row; not {lengths.size}.")
        real = self.real & (jnp.cumsum(self.real, axis=1, dtype=jnp.int32) <= lengths[..., None])
        filled = ends_of(real).max()
        if axes := tuple(jax.typeof(filled).manual_axis_type.varying):  # Inside `shard_map`.
            filled = lax.pmax(filled, axes)
        return Cache(self.layers, real, filled)

    def take(self, rows: ArrayLike) -> "Cache":
        """Copies some rows.

        Args:
            rows: Their numbers, in any order. One that repeats shares a prefix among several rows.

        Returns:
            A cache with a row for each number.
        """
        rows = self._rows(rows)

        def taken(part: jax.Array) -> jax.Array:
            part = jnp.asarray(part)
            return part.at[rows].get(mode="fill", out_sharding=_sharding(part, rows.shape[0]))

        # Even `filled` is a copy, so that either cache can be donated.
        return Cache(jax.tree.map(taken, self.layers), taken(self.real), jnp.copy(self.filled))

    def put(self, rows: ArrayLike, other: "Cache") -> "Cache":
        """Replaces some rows. Under `jit`, with this cache donated, only those are written.

        Args:
            rows: Their numbers.
            other: A cache of the same model, with a row for each number or one for all. It may
                have fewer slots.

        Returns:
            This cache, with the other's rows in their places.
        """
        rows = self._rows(rows)
        _check_fit(self, rows.shape[0], other)

        def placed(part: jax.Array, new: jax.Array) -> jax.Array:
            part = jnp.asarray(part)
            places = part.at[rows, :, : other.slots] if part.ndim > 2 else part.at[rows]
            return places.set(new, mode="drop", out_sharding=_sharding(part, part.shape[0]))

        real = jnp.pad(other.real, [(0, 0), (0, self.slots - other.slots)])
        layers = jax.tree.map(placed, self.layers, other.layers)
        return Cache(layers, placed(self.real, real), jnp.maximum(self.filled, other.filled))

    def _rows(self, rows: ArrayLike) -> jax.Array:
        batch = self.real.shape[0]
        return jnp.atleast_1d(_integers("rows", rows, -batch, batch))


def ends_of(real: Any) -> jax.Array:
    """The slot after each row's last true one."""
    return jnp.where(real, jnp.arange(1, real.shape[-1] + 1, dtype=jnp.int32), 0).max(-1)


def uncached(model: Architecture, rounding: CacheRounding | None) -> list[LayerCache | None]:
    """What each layer gets in a call with no cache, which still rounds as the cache would."""
    if rounding is None:
        return [None] * model.layers
    peaks: Any = np.array(rounding.peaks or 0, np.float32)
    peaks = np.broadcast_to(peaks, (model.layers, 2, model.kv_heads))[:, :, None, :, None, None]
    return [(Rounded(rounding.how, None, k), Rounded(rounding.how, None, v)) for k, v in peaks]


def extend(
    held: KeysOrValues, new: jax.Array, slots: jax.Array, fused: bool = False
) -> KeysOrValues:
    """With these keys or values [batch, kv heads, tokens, depth] in `slots` [batch, tokens]."""
    if not isinstance(held, Rounded):
        has_kernel = fused and held.dtype == jnp.bfloat16 and not library.unsupported_reason()
        write = _write if has_kernel and not cpu.is_explicitly_sharded(held, new) else _scatter
        return write(held, new.astype(held.dtype), slots)
    wide, how = new.astype(jnp.float32), held.how
    peaks = held.peaks[:, :, :1] if how.is_static else jnp.abs(wide).max(-1, keepdims=True)
    if held.codes is None:
        return rounded(wide, peaks, how).astype(new.dtype)
    codes = to_codes(wide, peaks, how)[0]
    codes = codes.astype(jnp.float8_e4m3fn).view(jnp.uint8) if how.format == "fp8" else codes
    codes = _scatter(held.codes, codes, slots)
    return Rounded(how, codes, held.peaks if how.is_static else _scatter(held.peaks, peaks, slots))


def as_floats(held: KeysOrValues) -> jax.Array:
    if not isinstance(held, Rounded):
        return held
    codes = held.codes.view(jnp.float8_e4m3fn) if held.how.format == "fp8" else held.codes
    return codes.astype(jnp.float32) * (held.peaks / held.how.top)


@jax.custom_jvp
def _write(*args: jax.Array) -> jax.Array:
    return lax.platform_dependent(*args, cpu=cpu.write_slots, default=_scatter)


_write.defjvp(lambda primals, tangents: jax.jvp(_scatter, primals, tangents))


def _scatter(stored: jax.Array, new: jax.Array, slots: jax.Array) -> jax.Array:
    """A slot past the end is passed over."""
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=(1, 3),
        inserted_window_dims=(2,),
        scatter_dims_to_operand_dims=(2,),
        operand_batching_dims=(0,),
        scatter_indices_batching_dims=(0,),
    )
    return lax.scatter(stored, slots[..., None], new.astype(stored.dtype), numbers, mode="drop")


def _sharding(part: jax.Array, rows: int) -> Any:
    """On Explicit mesh axes, indexing must be told how its result lies: as before, if it can."""
    sharding = jax.typeof(part).sharding
    if not any(sharding.spec):
        return None
    devices = part.shape[0] // sharding.shard_shape(part.shape)[0]
    return sharding.update(spec=jax.P(None, *sharding.spec[1:])) if rows % devices else sharding


def _integers(name: str, value: Any, least: int, end: Any) -> jax.Array:
    leaves = jax.tree.leaves(value)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in leaves) or hosts.spans_hosts(leaves)
    array = jnp.asarray(value) if is_traced else np.asarray(value)
    if array.dtype.kind not in "iu" or array.ndim > 1 or not array.size:
        raise ValueError(f"{name} must be an integer or a list of them, not {value!r:.80}.")
    if not is_traced and (outside := array[(array < least) | (array >= end)]).size:
        raise ValueError(f"{name} must be from {least} to {end - 1}, not {outside[0]}.")
    return jnp.asarray(array, jnp.int32)


def _check_fit(cache: Cache, count: int, other: Any) -> None:
    def kind(layers: Any) -> Any:
        return jax.tree.map(lambda part: (part.shape[1::2], part.dtype.name), layers)

    if not isinstance(other, Cache) or kind(other.layers) != kind(cache.layers):
        raise ValueError("put takes a cache of the same model, from its init_cache or take.")
    if other.real.shape[0] not in (1, count) or other.slots > cache.slots:
        raise ValueError(
            f"A cache of {other.real.shape[0]} rows of {other.slots} slots does not fit {count} "
            f"rows of {cache.slots}. Give it one row or {count}, and no more slots."
        )
