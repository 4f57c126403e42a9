"""Times products on a GPU, over enough copies of a weight that none stays in the L2 cache."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Does some work a given number of times, and waits for it.
Work = Callable[[int], object]
# Gives the seconds of one product.
Timer = Callable[[], float]


class Layer(NamedTuple):
    """Weights that multiply the same inputs."""

    inputs: int
    outputs: tuple[int, ...]


LAYERS = {  # Those of Llama-3-8B, alone and as a model joins them.
    "k": Layer(4096, (1024,)),
    "o": Layer(4096, (4096,)),
    "q, k and v": Layer(4096, (4096, 1024, 1024)),
    "gate": Layer(4096, (14336,)),
    "gate and up": Layer(4096, (14336, 14336)),
    "down": Layer(14336, (4096,)),
}
ROWS = 1, 16, 64, 512
ROTATED_BYTES = 2**28  # Five times the cache of an H100.
_MOST_COPIES = 64


def nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def copies(size: int, rotated_bytes: int) -> int:
    return min(math.ceil(rotated_bytes / size), _MOST_COPIES)


def timer(work: Work, products: int) -> Timer:
    """Takes one round from three, which leaves out what a call costs the host."""

    def seconds(rounds: int) -> float:
        start = time.perf_counter()
        work(rounds)
        return time.perf_counter() - start

    return lambda: (seconds(3) - seconds(1)) / (2 * products)


def race(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Each one's median. They take turns, after one to warm up."""
    times = [{name: seconds() for name, seconds in timers.items()} for _ in range(1 + rounds)]
    return {name: statistics.median(each[name] for each in times[1:]) for name in timers}


class Rotation:
    """A compiled program that multiplies by each copy in turn, as a model's layers do."""

    def __init__(self, products: Callable, x: Any, weights: Sequence[Any], rotated_bytes: int):
        self._operands, count = (x, weights), copies(nbytes(weights), rotated_bytes)
        # A round should last some milliseconds.
        repeats = math.ceil(16 / math.ceil(len(x) / 64)) if rotated_bytes > 1 else 1
        self._count, self._products = count, count * repeats

        # Joined again in the shape that the kernel wrote, the results need no launch to slice them.
        # In a model, whatever reads them does that.
        @jax.jit
        def product(x: jax.Array, weights: Sequence[Any]) -> jax.Array:
            return jnp.concatenate([y[None] for y in products(x, weights)], axis=-1)[0]

        def program(pairs: list[Any], rounds: jax.Array) -> Any:
            def once(step: jax.Array, _: Any) -> Any:
                # Otherwise XLA could take the products out of the loop.
                _, xs = lax.optimization_barrier((step, [x for x, _ in pairs]))
                return [product(x, each) for x, (_, each) in zip(xs, pairs, strict=True)]

            blank = jax.tree.map(jnp.zeros_like, [jax.eval_shape(product, *pairs[0])] * count)
            return lax.fori_loop(0, rounds, lambda _, y: lax.fori_loop(0, repeats, once, y), blank)

        self._program = jax.jit(program).lower([self._operands] * count, np.int32(1)).compile()

    def start(self) -> tuple[Timer, jax.Array]:
        """Puts the copies on the card. Gives a timer, and the products side by side."""
        first = jax.device_put(self._operands)
        pairs = [jax.device_put(first, may_alias=False) for _ in range(self._count)]

        def work(rounds: int) -> Any:
            return jax.block_until_ready(self._program(pairs, np.int32(rounds)))[-1]

        return timer(work, self._products), work(1)


def bandwidth(size: int) -> float:
    """Bytes a second, when summing an array of that many bytes."""
    data, total = jnp.ones(size // 4, jnp.float32), jax.jit(jnp.sum)
    work: Work = lambda rounds: jax.block_until_ready([total(data) for _ in range(4 * rounds)])  # noqa: E731
    return size / race({"sum": timer(work, 4)}, rounds=5)["sum"]
