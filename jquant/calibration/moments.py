"""What a layer's inputs say about its errors."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.calibration.compensation import Curvature, curvature_of
from jquant.calibration.walk import Stream
from jquant.quantizer.inputs import Inputs
from jquant.tracing.program import Product

# A symmetric product is computed in strips of this many rows, above the diagonal only.
_STRIP = 384
_CHUNK = 512

_matmul = functools.partial(jnp.matmul, precision="highest")


class Streams(NamedTuple):
    """The float model, and the one whose layers so far are quantized."""

    ideal: Stream
    real: Stream


class Moments:
    """Of a product's inputs, in the space where its weight is quantized."""

    def __init__(
        self, streams: Streams, product: Product, inputs: Inputs | None, in_groups: bool
    ) -> None:
        self._streams, self._product, self._inputs = streams, product, inputs
        self._in_groups = in_groups

    @functools.cached_property
    def curvature(self) -> Curvature:
        return measure_curvature(self._real, self._inputs, self._in_groups)

    def correction(self, w: jax.Array) -> jax.Array:
        """What to add to w, for the real inputs to give back what the outputs have lost.

        A layer that adds to a sum answers for all that the sum has lost.
        """
        if (residual := self._product.residual) is None:
            # The drifts, [in, in], do not depend on w, so layers with one input share them.
            return self.curvature.solve_agreed(*(_matmul(drift, w) for drift in self._drifts))
        ideal, real = (self._weighted(stream[residual]) for stream in self._streams)
        lost = map(functools.partial(_lost_from_sum, w), self._lost(), ideal, real)
        return self.curvature.solve_agreed(*_in_halves(self._real, lost))

    @functools.cached_property
    def _drifts(self) -> list[jax.Array]:
        return _in_halves(self._real, self._lost())

    @functools.cached_property
    def _real(self) -> list[jax.Array]:
        return list(self._rows(self._streams.real))

    def _lost(self) -> Iterable[jax.Array]:
        return map(jnp.subtract, self._rows(self._streams.ideal), self._real)

    def _rows(self, stream: Stream) -> Iterable[jax.Array]:
        rows = stream.rows(self._product)
        return self._weighted(rows if self._inputs is None else map(self._inputs.map_inputs, rows))

    def _weighted(self, batches: Iterable[jax.Array]) -> Iterable[jax.Array]:
        if (residual := self._product.residual) is None:
            return batches
        return map(_tempered, batches, self._streams.ideal[residual])


@jax.jit
def _tempered(x: jax.Array, sums: jax.Array) -> jax.Array:
    """Shrinks the rows in which the sum is unusually large.

    A norm will divide their errors away. In a language model they would outweigh all others.
    """
    sizes = jnp.linalg.norm(sums.astype(jnp.float32), axis=-1).reshape(*x.shape[:-1], 1)
    usual = jnp.median(sizes)
    return x * jnp.where((sizes > usual) & (usual > 0), usual / sizes, 1)


def measure_curvature(
    batches: Sequence[jax.Array],
    inputs: Inputs | None = None,
    in_groups: bool = False,
    rows: int | None = None,
) -> Curvature:
    """Of batches that have been through `inputs`. If zeros pad them, `rows` are real."""
    upper: Any = 0.0
    for x in batches:
        upper = (upper + _upper_square(x) / len(batches)).block_until_ready()
    rows = rows or sum(x.size for x in batches) // len(upper)
    return curvature_of(
        jnp.triu(upper) + jnp.triu(upper, 1).T,
        rows,
        inputs.how.hadamard if inputs else 0,
        in_groups,
    )


def curvature_of_rows(rows: np.ndarray, inputs: Inputs | None, in_groups: bool) -> Curvature:
    """Of [rows, in]. They are taken in chunks of one size, so that no count is compiled for."""
    chunks = []
    for start in range(0, len(rows), _CHUNK):
        chunk = rows[start : start + _CHUNK]
        x = jnp.asarray(np.pad(chunk, [(0, _CHUNK - len(chunk)), (0, 0)]))
        # A shift would move the padding away from zero.
        is_real = np.arange(_CHUNK)[:, None] < len(chunk)
        chunks.append(x if inputs is None else inputs.map_inputs(x) * is_real)
    return measure_curvature(chunks, inputs, in_groups, len(rows))


def _in_halves(inputs: Sequence[jax.Array], lost: Iterable[jax.Array]) -> list[jax.Array]:
    """The mean outer product in the even batches, and in the odd. A lone batch is cut in two."""
    pairs: Iterable[Any] = zip(inputs, lost, strict=True)
    if len(inputs) == 1:
        pairs = zip(*(jnp.array_split(_as_rows(x), 2) for x in next(iter(pairs))), strict=True)
    totals: list[Any] = [0.0, 0.0]
    for index, pair in enumerate(pairs):
        totals[index % 2] = (totals[index % 2] + _outer(*pair)).block_until_ready()
    return [total * (2 / max(len(inputs), 2)) for total in totals]


def _as_rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


@jax.jit
def _outer(left: jax.Array, right: jax.Array) -> jax.Array:
    left = _as_rows(left)
    return _matmul(left.T / len(left), _as_rows(right))


@jax.jit
def _upper_square(x: jax.Array) -> jax.Array:
    starts = range(0, x.shape[-1], _STRIP)
    strips = (_outer(x[..., start : start + _STRIP], x[..., start:]) for start in starts)
    return jnp.vstack([jnp.pad(s, [(0, 0), (at, 0)]) for at, s in zip(starts, strips, strict=True)])


@jax.jit
def _lost_from_sum(w: jax.Array, lost: jax.Array, ideal: jax.Array, real: jax.Array) -> jax.Array:
    own = _matmul(lost, w)
    return own + (ideal.astype(jnp.float32) - real).reshape(own.shape)
