"""Compiles kernels for sm_80, runs their PTX in NumPy, and compares every code with float64.

python -m tests.gpu.simulate [WEIGHT ...]
"""

import itertools
import os
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jquant.array.ops.gpu import kernel
from pallas_kernels.tiles import Strips, Tiles
from tests.gpu import cases, compiler, ptx

CARD = compiler.TARGETS["sm_80"]
# One warpgroup each, which is all that the simulator has.
SIZES = (
    Strips(16, 32, 4, 2),
    Tiles(64, 128),
    Strips(8, 16, 4),
    Tiles(32, 64, 1, 2, ahead=2),
    Strips(8, 64, 4, 3),
)
products = kernel.products


def simulated_products(x, weights, sizes, card, members=None):
    def product(x, weights, members):
        return products(x, weights, sizes, card, members)

    with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_MLIR_PASSES="1"):
        [compiled] = compiler.compile_for("sm_80", product, x, weights, members).kernels
    # The host reads its buffers in order, and passes them to the kernel in another.
    passed = re.findall(r"%(\d+) :", re.search(r"launch_func.* args\((.*)", compiled.passes)[1])
    order = np.argsort(np.argsort([int(number) for number in passed]))

    def launcher(_, *, out_type, grid, **options):
        def launch(operands):
            buffers = [*jax.tree.leaves(operands), np.full(out_type.shape, np.nan, out_type.dtype)]
            after = ptx.run(compiled.ptx, *grid, [buffers[number] for number in order])
            return jnp.asarray(after[order.argmax()])

        return launch

    with mock.patch.object(plgpu, "kernel", launcher), jax.disable_jit():
        return product(x, weights, members)


def main(names):
    errors = []
    for name, dtype, sizes in zip(names, itertools.cycle(cases.DTYPES), itertools.cycle(SIZES)):
        with mock.patch.object(kernel, "products", simulated_products):
            errors.append(cases.worst_weight(name, dtype, sizes, CARD, rows=32, steps=4))
        print(
            f"{name} {np.dtype(dtype)} {sizes}: {errors[-1]:.2f} of the rounding allowed",
            flush=True,
        )
    return not all(error <= 1 for error in errors)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or cases.WEIGHTS))
