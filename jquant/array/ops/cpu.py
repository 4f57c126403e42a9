"""The core as JAX calls, through `jax.ffi`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array.quant_array import QuantArray, matrix_size, parts
from jquant.cpu import describe, library
from jquant.formats.spec import GRID_DTYPES, GRIDS


def unsupported_reason(q: QuantArray, dtype: jnp.dtype) -> str | None:
    return describe.unsupported_reason(q.spec, matrix_size(q), _grids(q))


def matmul(x: jax.Array, weights: Sequence[QuantArray], fast: bool) -> list[jax.Array]:
    """The product of x [*stack, rows, in] with each weight [*stack, in, out], in one call.

    An x of just [rows, in] serves every member, and is not copied.
    """
    stack, (*matrices, rows, inputs) = weights[0].shape[:-2], x.shape
    shapes = [jax.ShapeDtypeStruct((*stack, rows, q.shape[-1]), jnp.float32) for q in weights]
    products = _call("matmul", shapes)(
        x.astype(jnp.float32).reshape(math.prod(matrices), rows, inputs),
        *(part for q in weights for part in _operands(q)),
        specs=np.concatenate([_spec(q) for q in weights]),
        fast=fast,
    )
    return [product.astype(x.dtype) for product in products]


def gathered_matmul(x: jax.Array, q: QuantArray, members: jax.Array, fast: bool) -> jax.Array:
    """Each row of x [rows, in] times the member of q [stack, in, out] that it names."""
    result = jax.ShapeDtypeStruct((x.shape[0], q.shape[-1]), jnp.float32)
    options = dict(specs=_spec(q), stack=np.int64(q.shape[0]), fast=fast)
    call = _call("gathered_matmul", result)
    return call(x.astype(jnp.float32), members, *_operands(q), **options).astype(x.dtype)


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    *peaks: jax.Array,
    cap: jax.Array | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """See `jq_attention` in core/jquant.h. 8-bit codes come with peaks; uint8 ones are e4m3."""
    none = jnp.zeros(0, jnp.float32)
    operands = [keys, values, mask, *(peaks or [none] * 2)]
    if cap is not None or sinks is not None:
        operands += [none if each is None else each.astype(jnp.float32) for each in (cap, sinks)]
    meant = np.dtype(jnp.float8_e4m3fn) if keys.dtype == jnp.uint8 else keys.dtype
    dtype = np.int64(GRID_DTYPES.index(meant))
    call = _call("attend", jax.ShapeDtypeStruct(queries.shape, jnp.float32))
    return call(queries.astype(jnp.float32), *operands, dtype=dtype).astype(queries.dtype)


def write_slots(cache: jax.Array, new: jax.Array, slots: jax.Array) -> jax.Array:
    """A bfloat16 cache with `new` in `slots`, in place. XLA would convert it all to float32."""
    result = jax.ShapeDtypeStruct(cache.shape, cache.dtype)
    return _call("write_slots", result, input_output_aliases={0: 0})(cache, new, slots)


def targets() -> list[str]:
    """Registers every custom call, and gives their names."""
    return [_target(name) for name in ("matmul", "gathered_matmul", "attend", "write_slots")]


def is_explicitly_sharded(*operands: Any) -> bool:
    """Whether an operand is split over an Explicit mesh axis, which a kernel cannot follow."""
    return any(any(jax.typeof(leaf).sharding.spec) for leaf in jax.tree.leaves(operands))


def _call(name: str, results: Any, **options: Any) -> Callable[..., Any]:
    """Inside `shard_map`, the results vary over each axis that an operand does, as XLA's would."""

    def call(*operands: jax.Array, **attributes: Any) -> Any:
        kernel = jax.ffi.ffi_call(_target(name), results, vmap_method="sequential", **options)
        axes = sorted(set().union(*(jax.typeof(a).manual_axis_type.varying for a in operands)))
        outputs = kernel(*operands, **attributes)
        return jax.lax.pcast(outputs, tuple(axes), to="varying") if axes else outputs

    return call


def _spec(q: QuantArray) -> np.ndarray:
    dtypes = tuple((name, grid.dtype) for name, grid in _grids(q).items())
    return describe.describe(q.spec, matrix_size(q), dtypes)


def _operands(q: QuantArray) -> list[jax.Array]:
    return [q.codes, *_grids(q).values()]


def _grids(q: QuantArray) -> dict[str, jax.Array]:
    return {name: part for name, part in parts(q).items() if name in GRIDS}


@functools.cache
def _target(name: str) -> str:
    handler = jax.ffi.pycapsule(getattr(library.core(), f"jq_xla_{name}"))
    # Exports hold this name. A call that the handler would misread needs a new version.
    target = f"jquant_{name}_v2"
    jax.ffi.register_ffi_target(target, handler, platform="cpu")
    return target
