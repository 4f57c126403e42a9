"""Compiles what the dispatcher can pick for one target, each as a whole `QuantDense`.

python -m tests.gpu.variants sm_90 [--sample 5] [--rows 64]
"""

import argparse
import itertools
import random
import sys

import jax
import numpy as np

import jquant
from tests.gpu import cases, compiler, ownership

INPUTS, OUTPUTS = 4096, 14336


def compile_layer(target, name, dtype, rows):
    q = cases.shaped(name, INPUTS, OUTPUTS, dtype)
    layer = jquant.QuantDense(OUTPUTS, scheme=q.scheme, dtype=dtype, implementation="pallas")
    params = {"kernel": q, "bias": jax.ShapeDtypeStruct((OUTPUTS,), dtype)}
    x = jax.ShapeDtypeStruct((rows, INPUTS), dtype)
    return compiler.compile_for(target, layer.apply, {"params": params}, x), q


def faults(target, program, q, rows):
    [kernel] = program.kernels
    inner = "HGMMA" if target == "sm_90" and rows > 16 else "HMMA"
    early = ownership.violations(kernel.listing) if inner == "HGMMA" else []
    # A copy of x in the decoder's order may be as large as the codes are.
    spare = q.codes.size * 4 // 2 + 2 * rows * INPUTS
    checks = {
        f"compiled for {kernel.target}": kernel.target.removesuffix("a") == target,
        "the wrong inner loop": inner in kernel.listing,
        f"{kernel.spilled} bytes spilled": not kernel.spilled,
        "wgmma is serialized": not kernel.serialized,
        f"a wgmma owns a register of {early[:1]}": not early,
        "an integer is converted to a float": not {"I2F", "I2FP"} & set(kernel.loop),
        "a weight-sized temporary": program.temporary_bytes <= spare,
    }
    return [fault for fault, passed in checks.items() if not passed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=compiler.TARGETS)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 512])
    parser.add_argument("--sample", type=int, help="how many to compile, by a fixed seed")
    options = parser.parse_args()
    variants = list(itertools.product(cases.WEIGHTS, cases.DTYPES, options.rows))
    if options.sample:
        chooser = random.Random(f"{options.target} {jax.__version_info__[1] % 2}")
        variants = chooser.sample(variants, options.sample)
    failed = False
    for name, dtype, rows in variants:
        program, q = compile_layer(options.target, name, dtype, rows)
        found = faults(options.target, program, q, rows)
        failed |= bool(found)
        label = f"{options.target} {name} {np.dtype(dtype)} {rows} rows"
        registers = program.kernels[0].registers
        print(f"{label}: {registers} registers, {'; '.join(found) or 'ok'}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
