"""Times products on a GPU, over enough copies of a weight that none stays in the L2 cache."""

import math
import time

import jax
import jax.numpy as jnp

# The inputs and outputs of Llama-3-8B's layers.
LAYERS = {
    "k, v": (4096, 1024),
    "q, o": (4096, 4096),
    "gate, up": (4096, 14336),
    "down": (14336, 4096),
}
ROWS = 1, 16, 64, 512
ROTATED_BYTES = 2**28  # Five times the cache of an H100.


def nbytes(tree):
    """Counts int4 at its packed size."""
    return sum(
        leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) // 8 for leaf in jax.tree.leaves(tree)
    )


def copies(size, rotated_bytes):
    return math.ceil(rotated_bytes / size)


def best_seconds(launch, wait, budget=0.05):
    """The time of one launch, in the best of three bursts. Launches queue up behind each other."""

    def burst(count):
        start = time.perf_counter()
        for _ in range(count):
            result = launch()
        wait(result)
        return (time.perf_counter() - start) / count

    burst(1)
    count = math.ceil(budget / burst(1))
    return min(burst(count) for _ in range(3))


def product_seconds(product, x, weight, rotated_bytes=ROTATED_BYTES):
    """One program multiplies by every copy, each with its own x, as a model's layers do."""
    count = copies(nbytes(weight), rotated_bytes)
    pairs = [jax.tree.map(jnp.copy, (x, weight)) for _ in range(count)]
    product = jax.jit(product)
    program = jax.jit(lambda pairs: [product(*pair) for pair in pairs])
    return best_seconds(lambda: program(pairs), jax.block_until_ready) / count


def bandwidth(size):
    """Bytes a second, when summing an array of that many bytes."""
    data, total = jnp.ones(size // 4, jnp.float32), jax.jit(jnp.sum)
    return size / best_seconds(lambda: total(data), jax.block_until_ready)


def normal(*shape):
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
