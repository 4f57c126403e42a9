"""Compiles kernels for sm_80, runs their PTX in NumPy, and compares every code with float64.

python -m tests.gpu.simulate [WEIGHT ...]
"""

import itertools
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jquant.gpu import kernel
from pallas_kernels import matmul
from pallas_kernels.tiles import Tiles
from tests.gpu import cases, compiler, ptx

CARD, _ = compiler.TARGETS["sm_80"]
TILES = Tiles(64, 128, 128), Tiles(32, 64, 128, 2), Tiles(64, 64, 256)
product = kernel.product


def simulated_product(x, q, tiles, card):
    program = compiler.compile_for("sm_80", lambda x, q: product(x, q, tiles, card), x, q)

    def launcher(_, *, out_type, grid, **options):
        def launch(x, parts):
            output = np.full(out_type.shape, np.nan, out_type.dtype)
            # A kernel's parameters are its output, then its inputs in order of first use.
            grids = [parts[name] for name in sorted(parts) if name != "codes"]
            ptx.run(program.kernels[0].ptx, *grid, output, *grids, parts["codes"], x)
            return jnp.asarray(output)

        return launch

    with mock.patch.object(matmul.plgpu, "kernel", launcher), jax.disable_jit():
        return product(x, q, tiles, card)


def main(names):
    errors = []
    for name, dtype, tiles in zip(names, itertools.cycle(cases.DTYPES), itertools.cycle(TILES)):
        with mock.patch.object(kernel, "product", simulated_product):
            errors.append(cases.worst_weight(name, dtype, tiles, CARD))
        print(f"{name} {np.dtype(dtype)}: {errors[-1]:.2f} of the rounding allowed", flush=True)
    return not all(error <= 1 for error in errors)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or cases.WEIGHTS))
