"""Selective decoding: 2 of 64 experts against all of them, and the gathered product.

    python benchmarks/flax_experts.py

The result is a line of JSON, in milliseconds a call. Taking 2 should cost under a tenth of all.
"""

import json
from collections.abc import Callable

import jax
import jax.numpy as jnp

import jquant
from jquant.bench import timing

EXPERTS, INPUTS, OUTPUTS = 64, 512, 1024


def contender(function: Callable[..., jax.Array], *args: object) -> timing.Contender:
    compiled = jax.jit(function)

    def run() -> float:
        compiled(*args).block_until_ready()
        return 1

    return run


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
    times = {name: round(1000 / rate, 3) for name, rate in timing.race(contenders, 9).items()}
    print(json.dumps({"machine": timing.machine()} | times))


if __name__ == "__main__":
    main()
