"""The speed of W8A8 products and of attention over an 8-bit cache, as ratios to float.

python benchmarks/activations_speed.py
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from jquant.bench import timing
from jquant.formats.activations import Activations
from jquant.models.network.attention import Mask, attend
from jquant.models.network.cache import Rounded, extend
from jquant.models.network.layers import Settings

RANDOM = np.random.default_rng(0)
SIDE, ROWS, LAYERS, SLOTS = 2048, (1, 64, 512), 8, (512, 4096)
ROUNDS, SECONDS_A_TURN = 9, 0.02


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(RANDOM.standard_normal(shape, np.float32))


def compare(title: str, runs: dict[str, Callable[[], Any]]) -> None:
    """The first is the baseline."""
    contenders = {name: timing.repeated(run, SECONDS_A_TURN) for name, run in runs.items()}
    rates = timing.race(contenders, ROUNDS)
    base = next(iter(rates.values()))
    ratios = [f"{name} {rate / base:.2f}x" for name, rate in rates.items()]
    print(f"{title}: {1e3 / base:.2f} ms;", ", ".join(ratios), flush=True)


def products(side: int) -> None:
    w, product = normal(side, side), jax.jit(lambda x, w: x @ w)
    weights: dict[str, Any] = {"float32": w}
    for name, activations in {
        "W8A8": "int8",
        "W8A8 rotated": {"format": "int8", "hadamard": 64},
        "llm.int8": {"format": "int8", "threshold": 6},
    }.items():
        rule = {
            "match": "*",
            "scheme": "int8-channel",
            "method": "paddle",
            "activations": activations,
        }
        weights[name] = jquant.quantize_tree({"kernel": w}, {"rules": [rule]})["kernel"]
    for x in (normal(rows, side) for rows in ROWS):
        runs = {
            name: lambda x=x, w=w: product(x, w).block_until_ready() for name, w in weights.items()
        }
        compare(f"{len(x)} x {side} x {side}", runs)


def attention(slots: int, heads: int, kv_heads: int, depth: int) -> None:
    """One token's step through several layers, which includes rounding and storing it."""
    mask = Mask(jnp.ones((1, 1, slots), bool), jnp.full((1, 1), slots - 1))
    settings = Settings(np.dtype(np.float32), "fast", "auto")
    query, new, old = (
        normal(1, 1, heads, depth),
        normal(1, 1, kv_heads, depth),
        normal(1, kv_heads, slots, depth),
    )

    def step(layers: list) -> tuple:
        mixed, updated = 0 * query, []
        for layer in layers:
            fresh = new + mixed[:, :, :kv_heads]
            mixed, layer = attend(query, fresh, -fresh, mask, layer, settings)
            mixed = mixed.reshape(query.shape)
            updated.append(layer)
        return mixed, updated

    def runner(dtype: Any, format: str | None = None) -> Callable[[], Any]:
        blank: Any = jnp.zeros(old.shape, dtype)
        blank = Rounded(Activations(format), blank, old[..., :1]) if format else blank
        held = extend(blank, old, jnp.arange(slots)[None])
        layers = jax.tree.map(jnp.copy, [(held, held)] * LAYERS)
        compiled = jax.jit(step, donate_argnums=0)

        def run() -> jax.Array:
            mixed, layers[:] = compiled(layers)
            return mixed.block_until_ready()

        return run

    runs = {
        "float16": runner(jnp.float16),
        "float32": runner(jnp.float32),
        "bfloat16": runner(jnp.bfloat16),
        "int8": runner(jnp.int8, "int8"),
        "fp8": runner(jnp.uint8, "fp8"),
    }
    compare(f"{slots} slots, {heads} heads on {kv_heads} of {depth}", runs)


def main() -> None:
    print(timing.machine())
    products(SIDE)
    for slots in SLOTS:
        attention(slots, 9, 3, 64)


if __name__ == "__main__":
    main()
