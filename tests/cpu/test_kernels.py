"""Every instruction set of the core against float64."""

import concurrent.futures
import dataclasses
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.array import from_plain
from jquant.array.ops import cpu
from jquant.array.ops.matmul import matmul_each
from jquant.cpu import library
from jquant.formats.plain import PlainTensor
from jquant.utils import system
from tests import reference
from tests.reference import NATIVE, TABLES, VARIANTS, normal, random_weight, relative_error

pytestmark = pytest.mark.skipif(
    library.unsupported_reason() is not None, reason=str(library.unsupported_reason())
)

PRECISIONS = ("exact", "fast")


def rounded_to_int8(x):
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    peak = np.abs(blocks).max(-1, keepdims=True)
    rounded = np.rint(blocks * (127 / peak).astype(np.float64)) * (peak / 127)
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]


def is_product(y, x, q, w, precision):
    """A fast product is the exact one, of either x or x rounded. It rounds nf4's table, too."""
    if relative_error(y, x @ w) < 2e-6:
        return True
    if q.order is not None:
        x, w = x[:, q.order], w[np.asarray(q.order)]
    # Half a step of 1/127, against the table's root mean square of 0.54.
    tolerance = 7e-3 if q.scheme.format == "nf4" else 2e-6
    return precision == "fast" and relative_error(y, rounded_to_int8(x) @ w) < tolerance


def check_products(q, w, row_counts, each_instruction_set):
    xs = [normal(rows, w.shape[0], seed=rows) for rows in row_counts]

    @jax.jit
    def products(xs, q):
        return {
            precision: [jquant.matmul(x, q, implementation="cpu", precision=precision) for x in xs]
            for precision in PRECISIONS
        }

    for isa in each_instruction_set():
        for precision, ys in products(xs, q).items():
            for x, y in zip(xs, ys, strict=True):
                assert is_product(y, x, q, w, precision), (isa, precision, len(x))


@pytest.mark.parametrize("tile", ["g16", "g32", "g48", "channel", "b32x24", "tensor"])
@pytest.mark.parametrize("name", NATIVE)
def test_every_format_and_tile(name, tile, each_instruction_set):
    check_products(*random_weight(f"{name}-{tile}", 200, 75), (1, 7), each_instruction_set)


@pytest.mark.parametrize(
    ("scheme", "parts"),
    [*VARIANTS, *((f"int{b}-g{g}-asym", {}) for b, g in [(2, 16), (4, 64), (6, 32), (8, 128)])],
)
def test_offsets_zero_points_and_two_level_scales(scheme, parts, each_instruction_set):
    check_products(*random_weight(scheme, 200, 75, **parts), (1, 7), each_instruction_set)


@pytest.mark.parametrize("shape", [(1, 300), (33, 16), (96, 4200), (1000, 130)])
def test_edges_of_tiles_and_bands(shape, each_instruction_set):
    rows = 1, 2, 17, 64, 65, 193, 513
    check_products(*random_weight("int4-g32-asym", *shape), rows, each_instruction_set)


@pytest.mark.parametrize("name", NATIVE)
def test_every_code_decodes_to_its_value(name, each_instruction_set):
    table, scheme = TABLES[name], jquant.Scheme.parse(f"{name}-tensor")
    finite = np.flatnonzero(np.isfinite(table))
    codes = finite[(np.arange(len(finite))[:, None] + np.arange(32)) % len(finite)]
    ones = np.ones((1, 1), np.float32)
    parts = {"codes": reference.write_codes(codes, scheme.bits), "scale": ones, "outer_scale": ones}
    q = from_plain(PlainTensor(scheme, codes.shape, parts)).T
    for isa in each_instruction_set():
        together = jquant.matmul(np.eye(32, dtype=np.float32), q, implementation="cpu")
        alone = [jquant.matmul(x, q, implementation="cpu") for x in np.eye(32, dtype=np.float32)]
        for got in together, np.stack(alone):
            np.testing.assert_allclose(got, table[codes].T, rtol=1e-6, err_msg=isa)


@pytest.mark.parametrize("scheme", ["int4", "int5", "int6", "int8", "int8-asym", "fp4"])
def test_fast_sums_do_not_saturate(scheme, each_instruction_set):
    """Activations that int8 holds exactly, against the extreme codes."""
    w = np.ones((256, 32), np.float32)
    w[:, ::2], w[::32] = -1, -w[::32]
    q = jquant.quantize(w, scheme)
    x = np.stack([np.full(256, 127.0), np.full(256, -127.0)]).astype(np.float32)
    want = x.astype(np.float64) @ np.asarray(jquant.dequantize(q), np.float64)
    for isa in each_instruction_set():
        got = jquant.matmul(x, q, implementation="cpu", precision="fast")
        np.testing.assert_allclose(got, want, rtol=1e-5, err_msg=isa)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nan_stays_in_its_row_or_column(precision, each_instruction_set):
    q, _ = random_weight("int4", 64, 20)
    q = dataclasses.replace(q, scale=q.scale.at[1, 3].set(jnp.nan))
    x = normal(4, 64)
    x[1, 40], x[2] = np.nan, 0
    expected = np.zeros((4, 20), bool)
    expected[1], expected[:, 3] = True, True
    for isa in each_instruction_set():
        y = np.asarray(jquant.matmul(x, q, implementation="cpu", precision=precision))
        np.testing.assert_array_equal(np.isnan(y), expected, err_msg=isa)
        assert not y[2, ~expected[2]].any()


@pytest.mark.parametrize("rows", [1, 5, 130])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_several_weights_in_one_call(rows, precision):
    schemes = {"int4": 200, "int8": 24, "int4-g16": 70, "fp8": 90, "nf4": 64, "fp4": 33}
    weights, values = zip(*(random_weight(s, 320, n) for s, n in schemes.items()), strict=True)
    x = normal(rows, 320)
    ys = matmul_each(x, weights, implementation="cpu", precision=precision)
    for y, q, w in zip(ys, weights, values, strict=True):
        assert is_product(y, x, q, w, precision)


@pytest.fixture
def use_threads():
    yield library.core().jq_use_threads
    library.core().jq_use_threads(system.thread_count())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_results_do_not_depend_on_threads(precision, use_threads):
    q, _ = random_weight("int4", 512, 1000)
    xs = [normal(rows, 512) for rows in (1, 3, 100)] * 8

    def product(x):
        return np.asarray(jquant.matmul(x, q, precision=precision))

    use_threads(1)
    alone = list(map(product, xs))
    use_threads(5)
    with concurrent.futures.ThreadPoolExecutor(4) as callers:
        together = list(callers.map(product, xs))
    for got, want in zip(together, alone, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(("rows", "threads"), [(1, 2), (1, 16), (3, 64), (289, 9)])
def test_steps_that_repeat_are_shared_out_anew_with_the_same_result(rows, threads, use_threads):
    """Workers fetch ahead between the calls, and then take more of the outputs."""
    weights = [random_weight(name, 192, n)[0] for name, n in [("int8", 576), ("fp8", 200)]]
    product = jax.jit(lambda x, w: matmul_each(x, w, implementation="cpu", precision="fast"))
    x, layers = normal(rows, 192), [weights, weights[::-1]]
    use_threads(1)
    alone = [np.hstack(product(x, layer)) for layer in layers]
    use_threads(threads)
    shared = [np.hstack(product(x, layer)) for layer in layers * 4]
    np.testing.assert_array_equal(shared, alone * 4)


@pytest.mark.parametrize("name", ["fp6", "fp8", "fp12"])
def test_a_huge_input_stays_finite_at_one_row(name, each_instruction_set):
    (q, w), x = random_weight(name, 64, 32), np.zeros((1, 64), np.float32)
    x[0, 5] = 4e35
    for isa in each_instruction_set():
        np.testing.assert_allclose(jquant.matmul(x, q)[0], 4e35 * w[5], rtol=1e-6, err_msg=isa)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("sizes", [[1, 1, 0, 1], [1, 200, 3, 65]])
def test_groups_are_shared_out_among_any_number_of_threads(sizes, precision, use_threads):
    (q, w), x = random_weight("int4", 4, 256, 330), normal(sum(sizes), 256)
    index = np.arange(4).repeat(sizes)
    shuffled = np.random.default_rng(0).permutation(len(x))
    ys = []
    for threads, order in (1, np.arange(len(x))), (2, shuffled), (7, np.arange(len(x))):
        use_threads(threads)
        y = jquant.matmul(x[order], q, index=index[order], precision=precision)
        ys.append(np.asarray(y)[np.argsort(order)])
    for member in np.flatnonzero(sizes):
        assert is_product(ys[0][index == member], x[index == member], q, w[member], precision)
    np.testing.assert_array_equal(ys[1:], [ys[0]] * 2)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_padding_is_skipped_wherever_it_lies(precision):
    (q, w), x = random_weight("int4", 96, 40), normal(70, 96)
    product = jax.jit(lambda x: matmul_each(x, [q, q], implementation="cpu", precision=precision))
    for kept in [], [0], [69], range(9), range(3, 70, 5), range(1, 70):
        real = np.isin(np.arange(70), kept)
        for y in map(np.asarray, product(np.where(real[:, None], x, -0.0))):
            assert not y[~real].any()
            assert not kept or is_product(y[real], x[real], q, w, precision)


def test_an_idle_process_uses_no_cpu():
    q, _ = random_weight("int4", 512, 1000)
    jquant.matmul(normal(1, 512), q).block_until_ready()
    time.sleep(0.2)
    start = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - start < 0.05


def test_the_core_refuses_buffers_of_the_wrong_size():
    q, _ = random_weight("int4", 64, 32)
    short = dataclasses.replace(q, scale=q.scale[:1])
    with pytest.raises(Exception, match="a grid does not have the size"):
        jax.block_until_ready(cpu.matmul(jnp.ones((1, 64)), [short], False))


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_environment_forces_a_lower_path():
    """The portable path has no byte products, so there "fast" is exact."""
    code = """
import jquant, numpy as np
x = np.random.default_rng(0).normal(size=(64, 64)).astype("float32")
q = jquant.quantize(x, "int4", method="minmax")
print(np.array_equal(jquant.matmul(x, q, precision="fast"), jquant.matmul(x, q)))
"""
    assert run_python(code, JQUANT_CPU="Portable").stdout == "True\n"
    best = library.instruction_sets()[0]
    assert run_python(code, JQUANT_CPU=best).stdout == f"{best == 'portable'}\n"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("JQUANT_CPU", "avx-2", "Did you mean 'avx2'"), ("JQUANT_NUM_THREADS", "0", "from 1 to")],
)
def test_bad_settings_are_refused(name, value, message):
    result = run_python("from jquant.cpu import library; library.core()", **{name: value})
    assert f"{name}" in result.stderr
    assert message in result.stderr
