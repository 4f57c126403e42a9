"""Compares each kernel variant with XLA on the card itself, once, before its first use."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_default_device
from jax.typing import ArrayLike

from jquant.array.ops.decode import dequantize
from jquant.array.ops.gpu import kernel
from jquant.array.quant_array import QuantArray, parts
from jquant.formats.layout import LAYOUTS
from jquant.formats.scheme import grid_shape
from jquant.formats.spec import GRIDS, Spec
from pallas_kernels.tiles import Card, Strips, Tiles
from pallas_kernels.weights import CHUNK


class Variant(NamedTuple):
    """All that shapes a kernel, apart from the sizes of its arrays."""

    spec: Spec
    grids: tuple[tuple[str, np.dtype], ...]
    sizes: Strips | Tiles
    card: Card
    indexed: bool


def failure(q: QuantArray, sizes: Strips | Tiles, card: Card, indexed: bool = False) -> str | None:
    """How the kernel for activations of type `q.dtype` goes wrong, or None if it does not."""
    grids = tuple((name, part.dtype) for name, part in parts(q).items() if name in GRIDS)
    if isinstance(sizes, Tiles):
        sizes = dataclasses.replace(sizes, splits=min(sizes.splits, 2))
    # Whether a thread's scales are aligned for one load depends on the outputs.
    outputs = 136 + q.shape[-1] % 8
    variant = Variant(q.spec._replace(size=(0, outputs)), grids, sizes, card, indexed)
    return _failure(_error, variant, 4 * float(jnp.finfo(q.dtype).eps))


def mismatch(kernel: Callable[..., Any], definition: Callable[..., Any], *types: Any) -> str | None:
    """How a kernel over floats goes wrong on arguments of these types, or None if it does not."""
    leaves, tree = jax.tree.flatten(types)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    narrowest = max(float(jnp.finfo(s.dtype).eps) for s in shapes if _is_float(s))
    return _failure(_difference, (kernel, definition, tree, shapes), max(4 * narrowest, 1e-4))


@functools.cache
def _failure(measure: Callable[..., float], case: Hashable, bound: float) -> str | None:
    # A new thread is outside the caller's traces, mesh and guards, which are all thread-local.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            error = pool.submit(measure, case, get_default_device()).result()
        except Exception as fault:
            return f"fails to compile or run ({type(fault).__name__}: {fault!s:.300})"
    return None if error <= bound else f"differs from XLA (by {error:.2g} of the result)"


def _difference(case: Any, device: jax.Device) -> float:
    """With masks that allow all, and indices that are 1."""
    (kernel, definition, tree, shapes), rng = case, np.random.default_rng(0)

    def drawn(like: jax.ShapeDtypeStruct) -> np.ndarray:
        values = rng.standard_normal(like.shape, np.float32) / 2 if _is_float(like) else 1
        return np.broadcast_to(values, like.shape).astype(like.dtype)

    with jax.default_device(device):
        args = tree.unflatten(map(drawn, shapes))
        got, want = (jax.tree.leaves(jax.jit(each)(*args)) for each in (kernel, definition))
    return float(np.max([_distance(*pair) for pair in zip(got, want, strict=True)]))


def _distance(got: ArrayLike, want: ArrayLike) -> float:
    got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
    return float(np.max(np.abs(got - want) / (np.abs(want) + want.std())))


def _is_float(like: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(like.dtype, jnp.floating)


def _error(variant: Variant, device: jax.Device) -> float:
    """On a stack of two, with a partial tile on each axis and enough steps to reuse a buffer."""
    spec, grids, sizes, card, indexed = variant
    rng = np.random.default_rng(0)
    shares = sizes.warps if isinstance(sizes, Strips) else sizes.splits
    shape = 2, CHUNK * shares * (sizes.stages + 2) - 40, spec.size[1]
    with jax.default_device(device):
        q = sample(spec, grids, shape, rng)
        x = rng.normal(size=(2, sizes.rows - 1, shape[1])).astype(spec.dtype)
        if indexed:  # Out of order, and around a matrix that is skipped.
            members = np.array([1, -1, 0], np.int32)
            [got] = kernel.products(jnp.asarray(x[members]), [q], sizes, card, jnp.asarray(members))
            got = got[::-2]
        else:
            got = kernel.product(jnp.asarray(x), q, sizes, card)
        return _distance(got, x.astype(np.float32) @ np.asarray(dequantize(q, jnp.float32)))


def sample(
    spec: Spec,
    grids: Iterable[tuple[str, np.dtype]],
    shape: tuple[int, ...],
    rng: np.random.Generator,
) -> QuantArray:
    """A weight [..., in, out] of random codes, with grids of the given types."""
    *stack, inputs, outputs = shape
    spec, table = spec._replace(size=(inputs, outputs)), spec.scheme.table
    padded = *stack, inputs + spec.padding[0], outputs + spec.padding[1]
    codes = rng.choice(np.flatnonzero(np.isfinite(table)), padded).astype(np.uint32)
    arrays = {"codes": LAYOUTS[spec.layout].pack(codes, spec.scheme.bits)}
    for name, dtype in grids:
        values = rng.uniform(1, 4, (*stack, *grid_shape(spec.tile(name), inputs, outputs)))
        arrays[name] = values * _typical(name, dtype, float(np.nanmax(table)))
        arrays[name] = arrays[name].astype(dtype)
    return QuantArray(spec, **jax.device_put(arrays))


def _typical(name: str, dtype: np.dtype, largest: float) -> float:
    """A size for a grid's entries that keeps sums well within float16."""
    if "scale" not in name or np.issubdtype(dtype, np.integer):
        return 1.0
    return 1 / 16 if "outer" in name else max(1 / largest, float(jnp.finfo(dtype).tiny))
