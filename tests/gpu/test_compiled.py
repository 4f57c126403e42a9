"""Machine code for cards that are not there. This process compiles for sm_90 only."""

import functools
import math
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.array.ops.gpu import kernel, support
from pallas_kernels.tiles import Tiles
from tests.gpu import cases, compiler, counts, variants

pytestmark = [pytest.mark.compiler, pytest.mark.filterwarnings("ignore:.*CPU kernels")]

BF16 = jnp.bfloat16
IDS = jax.ShapeDtypeStruct((512,), jnp.int32)
for_hopper = functools.partial(compiler.compile_for, "sm_90")


@pytest.mark.parametrize("target", compiler.TARGETS)
def test_layers_compile(target):
    """A product, attention and a norm."""
    command = [sys.executable, "-m", "tests.gpu.variants", target, "--sample", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count(", ok")) == (0, 3), result.stdout + result.stderr


@pytest.mark.on_jax("newest")
def test_the_ptx_gives_every_code():
    command = [sys.executable, "-m", "tests.gpu.simulate", "int8", "nf4", "nvfp4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("\n")) == (0, 3), result.stdout + result.stderr


def test_wgmma_takes_its_registers_in_the_order_that_mma_does():
    """So what the PTX of sm_80 shows about the placing of registers holds for sm_90."""
    from jax.experimental.pallas.mosaic_gpu import Layout

    def places(layout, shape):
        layout = layout.to_mgpu()
        tiled = np.arange(math.prod(shape)).reshape(shape)
        for tile in layout.tiling.tiles:
            lead = tiled.ndim - len(tile)
            sides = [
                n
                for size, side in zip(tiled.shape[lead:], tile, strict=True)
                for n in (size // side, side)
            ]
            axes = np.arange(lead, lead + len(sides))
            tiled = tiled.reshape(*tiled.shape[:lead], *sides).transpose(
                *range(lead), *axes[::2], *axes[1::2]
            )
        threads = [dim for dim in (*layout.warp_dims, *layout.lane_dims) if isinstance(dim, int)]
        return np.moveaxis(tiled, threads, [0, 1, 2]).reshape(128, -1)

    for layout in Layout.MMA_LHS(BF16), Layout.MMA_ACC(BF16):
        np.testing.assert_array_equal(places(layout, (128, 64)), places(Layout.WGMMA, (128, 64)))


@pytest.mark.on_jax("oldest")
@pytest.mark.parametrize("format", counts.DISTINCT)
def test_instructions_per_weight(format):
    bits = jquant.FORMATS[format].bits
    budget = 4.5 if format == "int4" else max(5.7, 1.38 * bits)
    assert 1 < counts.per_weight(f"{format}-g128", BF16) <= budget


def test_the_checks_notice_a_spill_and_a_float_copy():
    q = counts.shaped("int8-asym", 4096, 14336)
    x = jax.ShapeDtypeStruct((128, 4096), BF16)
    greedy = functools.partial(kernel.product, sizes=Tiles(256, 128, 1), card=support.card())
    program = for_hopper(lambda x, q: (greedy(x, q), x @ jquant.dequantize(q)), x, q)
    found = "; ".join(variants.faults("sm_90", program, q, 128))
    assert "spilled" in found
    assert "weight-sized temporary" in found


@pytest.mark.parametrize("pending", [None, 2])
def test_the_scan_notices_a_wait_that_is_missing_or_too_weak(monkeypatch, pending):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    wait = plgpu.wgmma_wait
    monkeypatch.setattr(plgpu, "wgmma_wait", lambda _: pending and wait(pending))
    jax.clear_caches()
    program, q = variants.compile_layer("sm_90", "int4", BF16, 64)
    jax.clear_caches()
    assert "a wgmma owns a register" in "; ".join(variants.faults("sm_90", program, q, 64))


@pytest.mark.parametrize("rows", [(), (2,), (20,)], ids=["one index", "few rows", "many rows"])
def test_no_expert_is_copied(rows):
    q = jax.tree.map(
        lambda part: jax.ShapeDtypeStruct((8, *part.shape), part.dtype),
        cases.shaped("int4", 4096, 4096, BF16),
    )
    x, index = jax.ShapeDtypeStruct((*rows, 4096), BF16), jax.ShapeDtypeStruct(rows, jnp.int32)
    program = for_hopper(lambda x, q, index: jquant.matmul(x, q, index=index), x, q, index)
    assert len(program.kernels) == 1
    assert program.temporary_bytes < q.nbytes / 8 / 2


def test_a_grouped_product_is_one_launch():
    program, q = variants.compile_experts("sm_90", "int4", 256)
    assert not variants.faults("sm_90", program, q, 256)
    assert " while(" not in program.hlo


def test_offsets_are_64_bits_wide():
    """Each expert holds 2^30 words, so the second starts 2^32 bytes in."""
    x = jax.ShapeDtypeStruct((5, 1, 2**16), BF16)
    q = jax.tree.map(
        lambda part: jax.ShapeDtypeStruct((5, *part.shape), part.dtype),
        cases.shaped("int4", 2**16, 2**17, BF16),
    )
    [compiled] = for_hopper(jquant.matmul, x, q).kernels
    assert re.search(rf"(mul|mad)\.lo\.s64.*{2**32}|shl\.b64.*, 32;", compiled.ptx)


def temporary_bytes(function, *arguments):
    return for_hopper(function, *arguments).temporary_bytes


@pytest.mark.parametrize("name", ["int3", "int6", "nf4", "fp4", "fp8", "fp12", "nvfp4"])
def test_xla_decodes_in_one_pass(name):
    """Only scales and indices pass through temporaries; never codes or floats."""
    q = cases.shaped(name, 4096, 14336, BF16)
    embed = jquant.QuantEmbed(14336, 4096, scheme=q.scheme, dtype=BF16)
    assert temporary_bytes(jquant.dequantize, q) == 0
    assert temporary_bytes(jquant.dequantize, q.T) <= 4 * q.scale.size
    rows = temporary_bytes(embed.apply, {"params": {"embedding": q.T}}, IDS)
    assert rows <= IDS.size * (2 * q.scale.shape[0] + 16)
