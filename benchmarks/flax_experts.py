"""Selective decoding: 2 of 64 experts against all of them, and the products that read only some.

    python benchmarks/flax_experts.py

The result is a line of JSON, in milliseconds a call. Taking 2 should cost under a tenth of all. The
grouped product is raced against `lax.ragged_dot`, with each token routed to 2 or 8 experts.
"""

import functools
import json
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from jquant.array.ops.grouped import grouped_matmul
from jquant.bench import timing

EXPERTS, INPUTS, OUTPUTS = 64, 512, 1024


def contender(function: Callable[..., jax.Array], *args: object) -> timing.Contender:
    compiled = jax.jit(function)
    return timing.repeated(lambda: compiled(*args).block_until_ready())


def grouped(
    w: jax.Array, q: jquant.QuantArray, tokens: int, top: int
) -> dict[str, timing.Contender]:
    chosen = np.random.default_rng(0).random((tokens, EXPERTS)).argsort()[:, :top]
    sizes = jnp.bincount(chosen.ravel(), length=EXPERTS)
    x = jax.random.normal(jax.random.key(1), (tokens * top, INPUTS))
    products = {
        "packed": contender(grouped_matmul, x, q, sizes),
        "packed, fast": contender(functools.partial(grouped_matmul, precision="fast"), x, q, sizes),
        "float32": contender(jax.lax.ragged_dot, x, w, sizes),
    }
    return {f"grouped, {tokens} x top {top}, {name}": run for name, run in products.items()}


def main() -> None:
    w = jax.random.normal(jax.random.key(0), (EXPERTS, INPUTS, OUTPUTS))
    q = jquant.quantize(w, "int4", method="minmax")
    x, chosen = jnp.ones((2, INPUTS)), jnp.array([41, 7])
    contenders = {
        "decode all": contender(jquant.dequantize, q),
        "take 2": contender(jquant.take, q, chosen),
        "product, packed": contender(lambda x, q, i: jquant.matmul(x, q, index=i), x, q, chosen),
        "product, float32": contender(lambda x, w, i: x[:, None] @ w[i], x, w, chosen),
    }
    for tokens, top in (1, 2), (1, 8), (256, 2):
        contenders |= grouped(w, q, tokens, top)
    times = {name: round(1000 / rate, 3) for name, rate in timing.race(contenders, 9).items()}
    print(json.dumps({"machine": timing.machine()} | times))


if __name__ == "__main__":
    main()
