"""Products of a few rows and one weight."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jquant.array.ops.matmul import matmul
from jquant.bench.timing import ROTATION_BYTES, Contender, race
from jquant.quantizer.quantize import quantize

# Gives the contender for a number of rows.
Entrant = Callable[[int], Contender]


@functools.cache
def random_weight(size: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (size, size))


def copies_needed(nbytes: int) -> int:
    return min(max(-(-ROTATION_BYTES // nbytes), 2), 256)


def rotating(product: Callable[[Any], Any], weights: Sequence[Any], rows: int) -> Contender:
    """Multiplies by each weight in turn. Many rows take long, so a turn then uses fewer."""
    count, taken = max(len(weights) // max(rows // 4, 1), 1), 0

    def run() -> float:
        nonlocal taken
        turn = [weights[(taken + i) % len(weights)] for i in range(count)]
        taken += count
        jax.block_until_ready([product(weight) for weight in turn])
        return count

    return run


def jax_entrant(
    product: Callable[..., jax.Array], weights: Sequence[Any], size: int, dtype: Any
) -> Entrant:
    compiled = jax.jit(product)

    def contender(rows: int) -> Contender:
        x = jax.random.normal(jax.random.key(1), (rows, size), dtype)
        return rotating(functools.partial(compiled, x), weights, rows)

    return contender


def copies(weight: Any) -> list[Any]:
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(weight))
    return [jax.tree.map(jnp.copy, weight) for _ in range(copies_needed(nbytes))]


def float_entrants(size: int) -> dict[str, Entrant]:
    return {
        name: jax_entrant(jnp.matmul, copies(random_weight(size).astype(name)), size, name)
        for name in ("float32", "bfloat16")
    }


def packed_entrants(scheme: str, size: int) -> tuple[dict[str, Entrant], int]:
    """The scheme in both precisions, and the bytes of its weight."""
    weights = copies(quantize(random_weight(size), scheme, method="minmax"))
    entrants = {
        name: jax_entrant(functools.partial(matmul, precision=name), weights, size, jnp.float32)
        for name in ("fast", "exact")
    }
    return entrants, weights[0].nbytes


def milliseconds(
    entrants: dict[str, Entrant], rows: int, reader: Contender, nbytes: int, rounds: int
) -> dict[str, float]:
    """The time of each entrant's product, and under "read" that of reading `nbytes`."""
    rates = race({name: enter(rows) for name, enter in entrants.items()} | {"read": reader}, rounds)
    rates["read"] /= nbytes
    return {name: 1e3 / rate for name, rate in rates.items()}
