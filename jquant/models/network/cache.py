"""The KV cache."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jquant.architectures.description import Architecture
from jquant.array.ops.rounding import rounded, to_codes
from jquant.array.serialization import exportable
from jquant.formats.activations import Activations, CacheRounding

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
    """A fixed number of slots, which all sequences fill in step. A pytree, made to be donated.

    Attributes:
        layers: Each layer has arrays of its own, so that an update copies nothing.
        real: [batch, slots]; whether a slot holds a token, not padding or nothing yet.
        filled: How many slots are used.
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
        return self.real.shape[1]


def uncached(model: Architecture, rounding: CacheRounding | None) -> list[LayerCache | None]:
    """What each layer gets in a call with no cache, which still rounds as the cache would."""
    if rounding is None:
        return [None] * model.layers
    peaks: Any = np.array(rounding.peaks or 0, np.float32)
    peaks = np.broadcast_to(peaks, (model.layers, 2, model.kv_heads))[:, :, None, :, None, None]
    return [(Rounded(rounding.how, None, k), Rounded(rounding.how, None, v)) for k, v in peaks]


def extend(held: KeysOrValues, new: jax.Array, start: jax.Array) -> KeysOrValues:
    """With these keys or values [batch, kv heads, tokens, depth] from slot `start` on."""
    if not isinstance(held, Rounded):
        return write(held, new, start, axis=2)
    wide, how = new.astype(jnp.float32), held.how
    peaks = held.peaks[:, :, :1] if how.is_static else jnp.abs(wide).max(-1, keepdims=True)
    if held.codes is None:
        return rounded(wide, peaks, how).astype(new.dtype)
    codes = to_codes(wide, peaks, how)[0]
    codes = codes.astype(jnp.float8_e4m3fn).view(jnp.uint8) if how.format == "fp8" else codes
    codes = write(held.codes, codes, start, axis=2)
    return Rounded(how, codes, held.peaks if how.is_static else write(held.peaks, peaks, start, 2))


def as_floats(held: KeysOrValues) -> jax.Array:
    if not isinstance(held, Rounded):
        return held
    codes = held.codes.view(jnp.float8_e4m3fn) if held.how.format == "fp8" else held.codes
    return codes.astype(jnp.float32) * (held.peaks / held.how.top)


def write(stored: jax.Array, new: jax.Array, start: jax.Array, axis: int) -> jax.Array:
    new = new.astype(stored.dtype)
    return lax.dynamic_update_slice_in_dim(stored, new, start, axis, allow_negative_indices=False)
