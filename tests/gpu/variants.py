"""Compiles what the dispatcher can pick for one target; each product as a whole `QuantDense`.

python -m tests.gpu.variants sm_90 [--sample 5] [--rows 64]
"""

import argparse
import functools
import itertools
import random
import sys

import jax
import numpy as np

import jquant
from jquant.array.ops.grouped import grouped_matmul
from pallas_kernels import attention, norm
from tests.gpu import cases, compiler, ownership

INPUTS, OUTPUTS = 4096, 14336
Shape = jax.ShapeDtypeStruct


def compile_layer(target, name, dtype, rows):
    q = cases.shaped(name, INPUTS, OUTPUTS, dtype)
    layer = jquant.QuantDense(OUTPUTS, scheme=q.scheme, dtype=dtype, implementation="pallas")
    params = {"kernel": q, "bias": Shape((OUTPUTS,), dtype)}
    x = Shape((rows, INPUTS), dtype)
    return compiler.compile_for(target, layer.apply, {"params": params}, x), q


def compile_experts(target, name, rows, experts=8):
    q = cases.shaped(name, INPUTS, OUTPUTS, "bfloat16")
    q = jax.tree.map(lambda part: Shape((experts, *part.shape), part.dtype), q)
    product = functools.partial(grouped_matmul, implementation="pallas")
    x, sizes = Shape((rows, INPUTS), q.dtype), Shape((experts,), np.int32)
    return compiler.compile_for(target, product, x, q, sizes), q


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


def check_product(target, name, dtype, rows):
    program, q = compile_layer(target, name, dtype, rows)
    return program, faults(target, program, q, rows)


def check_experts(target, name, rows):
    """Their tiles are about an eighth as tall as all the rows."""
    program, q = compile_experts(target, name, rows)
    return program, faults(target, program, q, rows // 8)


def check_attention(target, depth, dtype, cache_dtype):
    new, cache = Shape((2, 48, depth), dtype), Shape((2, 8, 301, depth), cache_dtype)
    arguments = new, cache, cache, Shape((2, 301), bool), Shape((2,), np.int32)
    return _check_small(target, attention.attend, *arguments)


def check_norm(target, features, dtype):
    x, scale = Shape((3, features), dtype), Shape((features,), dtype)
    return _check_small(
        target, functools.partial(norm.add_and_normalize, epsilon=1e-5), x, x, scale
    )


def _check_small(target, kernel, *arguments):
    card = compiler.TARGETS[target]
    program = compiler.compile_for(target, functools.partial(kernel, card=card), *arguments)
    return program, ["bytes spilled"] * bool(program.kernels[0].spilled)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=compiler.TARGETS)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 512])
    parser.add_argument("--sample", type=int, help="how many of each kernel, by a fixed seed")
    options = parser.parse_args()
    narrow = [np.dtype(dtype).name for dtype in cases.DTYPES]
    types = [*((dtype, dtype) for dtype in [*narrow, "float32"]), ("float32", "float16")]
    kernels = {
        check_product: list(itertools.product(cases.WEIGHTS, narrow, options.rows)),
        check_experts: []
        if options.sample
        else list(itertools.product(cases.FORMATS, options.rows)),
        check_attention: [(depth, *pair) for depth in (64, 128) for pair in types],
        check_norm: list(itertools.product([128, 896, 1536, 8192], [*narrow, "float32"])),
    }
    chooser, failed = random.Random(f"{options.target} {jax.__version_info__[1] % 2}"), False
    for check, variants in kernels.items():
        for variant in chooser.sample(variants, min(options.sample or 10**6, len(variants))):
            program, found = check(options.target, *variant)
            failed |= bool(found)
            label = f"{options.target} {check.__name__.removeprefix('check_')} {variant}"
            registers = program.kernels[0].registers
            print(f"{label}: {registers} registers, {'; '.join(found) or 'ok'}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
