"""Prints the instructions that the sm_90 loop spends on a weight, at one row, as a table.

python -m tests.gpu.counts
"""

import functools

import jax
import jax.numpy as jnp

import jquant
from tests.gpu import compiler

# One format for each decoder; the rest differ from these in their constants only.
DISTINCT = [
    *{
        (row.kind, row.bits, row.mantissa_bits, row.scale_dtype): name
        for name, row in reversed(jquant.FORMATS.items())
    }.values()
]
DISTINCT.sort(key=list(jquant.FORMATS).index)


def shaped(scheme, inputs, outputs, dtype=jnp.bfloat16):
    w = jax.ShapeDtypeStruct((inputs, outputs), dtype)
    return jax.eval_shape(lambda w: jquant.quantize(w, scheme), w)


def per_weight(scheme, dtype):
    """Counts the whole loop, with its loads and waits. An mma takes 8 weights from each thread."""
    x, q = jax.ShapeDtypeStruct((1, 8192), dtype), shaped(scheme, 8192, 14336, dtype)
    product = functools.partial(jquant.matmul, implementation="pallas")
    [kernel] = compiler.compile_for("sm_90", product, x, q).kernels
    return len(kernel.loop) / (8 * kernel.loop.count("HMMA"))


if __name__ == "__main__":
    for name in DISTINCT:
        found = [f"{per_weight(f'{name}-g{group}', jnp.bfloat16):.2f}" for group in (128, 32)]
        print(f"| `{name}` | {' | '.join(found)} |", flush=True)
