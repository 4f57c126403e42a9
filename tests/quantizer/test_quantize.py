import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jquant
from jquant.array import to_plain
from tests.reference import TABLES, decode, normal, read_codes, relative_error

SCHEMES = [
    *jquant.FORMATS,
    "int2-asym",
    "int4-g64-asym",
    "int8-channel-asym",
    "int4-b16x8",
    "fp8-tensor",
]
# One of each kind of table and of scale.
KINDS = ["int4", "int8-asym", "nf4", "fp8", "mxfp4", "nvfp4"]


def round_trip(w, scheme, **options):
    return decode(to_plain(jquant.quantize(w, scheme, **options)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_are_the_nearest_and_the_search_beats_minmax(scheme):
    w = normal(100, 40)
    tensor = to_plain(jquant.quantize(w, scheme))
    error = np.abs(decode(tensor) - w)

    # What each weight would decode to, were its code any other.
    table = TABLES[tensor.scheme.format]
    table = table[np.isfinite(table)] - (0 if tensor.scheme.symmetric else table[0])
    rows, columns = tensor.scheme.tile
    tile = np.ix_(np.arange(40) // (columns or 40), np.arange(100) // (rows or 100))
    grids = {k: v.astype(np.float64) for k, v in tensor.parts.items() if k != "codes"}
    scale = (grids["scale"] * grids.get("outer_scale", 1))[tile].T
    offset = grids["offset"][tile].T if "offset" in grids else 0
    nearest = np.abs(table[:, None, None] * scale + offset - w).min(0)
    np.testing.assert_allclose(error, nearest, atol=1e-6)

    assert np.linalg.norm(error) <= np.linalg.norm(round_trip(w, scheme, method="minmax") - w)


@pytest.mark.parametrize("scheme", ["int2", "int4", "nf4"])
def test_the_search_nears_the_best_scale(scheme):
    """Against a sweep of 2,000 signed scales for each group."""
    w, table = normal(32, 64), TABLES[scheme]
    scales = np.linspace(-2, 2, 2000)[:, None, None] * np.abs(w).max(0) / table.max()
    errors = np.abs(w - scales * table[:, None, None, None]).min(0)
    best = np.sqrt(np.square(errors).sum(1).min(0).sum()) / np.linalg.norm(w)
    assert best < relative_error(round_trip(w, scheme), w) < 1.07 * best


@pytest.mark.parametrize("name", ["int4", "int8", "nf4", "fp4", "fp8"])
def test_minmax_scales_are_the_textbooks(name):
    w, table = normal(32, 40), TABLES[name]
    want = np.maximum(w.max(0) / np.nanmax(table), w.min(0) / np.nanmin(table))
    scale = to_plain(jquant.quantize(w, name, method="minmax")).parts["scale"]
    np.testing.assert_array_equal(scale[:, 0], want.astype(ml_dtypes.bfloat16))


def test_minmax_scales_of_mx_and_nv_formats_follow_their_specs():
    w = normal(32, 40)
    mx = to_plain(jquant.quantize(w, "mxfp4", method="minmax")).parts["scale"]
    assert mx.dtype == ml_dtypes.float8_e8m0fnu
    np.testing.assert_array_equal(mx[:, 0], 2 ** (np.floor(np.log2(np.abs(w).max(0))) - 2))
    nv = to_plain(jquant.quantize(w, "nvfp4", method="minmax")).parts
    np.testing.assert_allclose(nv["outer_scale"], np.abs(w).max() / (448 * 6), rtol=1e-6)
    want = np.abs(w).reshape(2, 16, 40).max(1).T / 6 / nv["outer_scale"]
    np.testing.assert_array_equal(nv["scale"], want.astype(ml_dtypes.float8_e4m3fn))


@pytest.mark.parametrize(
    ("scheme", "values", "even", "away"),
    [
        ("int4", [7, 0.5, 1.5, 2.5, -0.5, -2.5], [7, 0, 2, 2, 0, -2], [7, 1, 2, 3, -1, -3]),
        ("int4-asym", [15, 0, 0.5, 1.5, 2.5], [15, 0, 0, 2, 2], [15, 0, 1, 2, 3]),
        ("fp4", [6, 0.25, 0.75, 2.5, -3.5, -5], [6, 0, 1, 2, -4, -4], [6, 0.5, 1, 3, -4, -6]),
    ],
)
def test_ties(scheme, values, even, away):
    w = np.array(values, np.float32)[:, None]
    for rounding, want in ("ties-to-even", even), ("ties-away", away):
        assert round_trip(w, scheme, method="minmax", rounding=rounding)[:, 0].tolist() == want


def test_ties_stay_ties_at_every_scale():
    scales = np.arange(128, 256, dtype=np.float32)
    w = np.array([[7], [0.5], [1.5], [2.5], [5.5]], np.float32) * scales
    assert (round_trip(w, "int4", method="minmax") / scales == [[7], [0], [2], [2], [6]]).all()


@pytest.mark.parametrize("scheme", ["int4", "int4-asym", "nf4", "fp4"])
def test_stochastic_rounding_is_unbiased_and_keyed(scheme):
    w = np.repeat(np.linspace(-0.9, 1, 32, dtype=np.float32)[:, None], 4096, axis=1)

    def sample(seed):
        return round_trip(w, scheme, rounding="stochastic", key=jax.random.key(seed))

    # The widest step is 1/3, so a mean's deviation is at most (1/6) / 64.
    np.testing.assert_allclose(sample(0).mean(1), w[:, 0], atol=4 / 6 / 64)
    assert (sample(0) == sample(0)).all()
    assert (sample(0) != sample(1)).any()


def test_jit_vmap_and_stacks_give_the_same_codes():
    w = normal(3, 64, 20)

    def quantize(w):
        return jquant.quantize(w, "nvfp4")

    members = np.stack([decode(to_plain(quantize(member))) for member in w])
    for q in quantize(w), jax.jit(quantize)(w), jax.vmap(quantize)(w):
        assert q.shape == (3, 64, 20)
        np.testing.assert_array_equal(decode(to_plain(q)), members)


def test_the_grouped_axis_may_be_either_and_strides_do_not_matter():
    w = normal(128, 20)[::2]
    want = round_trip(np.ascontiguousarray(w), "int4")
    np.testing.assert_array_equal(round_trip(w, "int4"), want)
    np.testing.assert_array_equal(round_trip(w.T, "int4", axis=-1), want.T)


@pytest.mark.parametrize(
    ("shape", "group"),
    [((288, 288), 256), ((576, 576), 128), ((1, 9), 32), ((70, 1), 32), ((600, 203), 32)],
)
def test_any_width_is_quantized(shape, group):
    w = normal(*shape)
    assert relative_error(round_trip(w, f"int8-g{group}"), w) < 0.01


@pytest.mark.parametrize("method", ["minmax", "search"])
def test_padding_stays_out_of_the_range(method):
    w = np.random.default_rng(0).uniform(5, 6, (33, 7)).astype(np.float32)
    for scheme in "int4-g64-asym", "int4-g32-asym", "int4-b16x4-asym":
        assert np.abs(round_trip(w, scheme, method=method) - w).max() < 1 / 15


@pytest.mark.parametrize("scheme", KINDS)
def test_zero_constant_and_tiny_groups(scheme):
    table = normal(16, 64)
    table[0], table[1] = 0, 3
    values = round_trip(table, scheme, axis=-1)
    assert not values[0].any()
    np.testing.assert_allclose(values[1], 3, rtol=2**-4 if scheme == "nvfp4" else 2**-8)
    usual = relative_error(round_trip(normal(16, 64), scheme, axis=-1), normal(16, 64))
    for size in 1e-6, 1e-30, 1e30:
        w = normal(16, 64) * np.float32(size)
        assert relative_error(round_trip(w, scheme, axis=-1), w) < 1.2 * usual
    assert np.abs(round_trip(normal(16, 64) * np.float32(1e-40), scheme, axis=-1)).max() < 1e-38


@pytest.mark.parametrize(("dtype", "peak"), [(jnp.float16, 65504), (jnp.bfloat16, 1e30)])
@pytest.mark.parametrize("scheme", ["int4", "int4-asym", "mxfp4"])
def test_huge_groups_stay_finite(scheme, dtype, peak):
    w = (np.random.default_rng(0).uniform(-1, 1, (64, 16)) * peak).astype(dtype)
    values = jquant.dequantize(jquant.quantize(w, scheme))
    assert values.dtype == dtype
    assert relative_error(values, w) < 0.15


@pytest.mark.parametrize("scheme", KINDS)
def test_nan_and_infinity(scheme):
    group = jquant.Scheme.parse(scheme).tile[0]
    for bad in np.nan, -np.inf:
        w = normal(16, 64)
        w[3, 35] = bad
        with pytest.raises(ValueError, match=rf"holds {bad} at \[3, 35\]"):
            jquant.quantize(w, scheme, axis=-1)
    values = jquant.dequantize(jax.jit(lambda w: jquant.quantize(w, scheme, axis=-1))(w))
    assert np.argwhere(~np.isfinite(values)).tolist() == [[3, k] for k in range(32, 32 + group)]


def test_each_part_of_a_fused_projection_keeps_its_own_error():
    w = normal(64, 48) * np.repeat([100, 1, 0.01], 16).astype(np.float32)
    values = round_trip(w, "int4")
    assert all(relative_error(values[:, n : n + 16], w[:, n : n + 16]) < 0.1 for n in (0, 16, 32))


def test_codes_are_a_bit_stream_along_the_inputs():
    w = np.array([[-4, 3, 0, 1, -1, 2, -2, -3, 3]], np.float32).T
    stream = to_plain(jquant.quantize(w, "int3", method="minmax")).parts["codes"]
    assert stream.shape == (1, 4)
    assert read_codes(stream, 3, 9).tolist() == [[0, 7, 4, 5, 3, 6, 2, 1, 7]]


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        (normal(8), {}, r"not shape \(8,\)"),
        (normal(0, 4), {}, r"not shape \(0, 4\)"),
        (np.ones((4, 4), np.int8), {}, "not int8"),
        (normal(2, 4, 4), {"axis": 0}, "axis=0"),
        (normal(4, 4), {"method": "min-max"}, "Did you mean 'minmax'"),
        (normal(4, 4), {"rounding": "stochastic"}, "needs a key"),
    ],
)
def test_bad_arguments(w, options, message):
    with pytest.raises(ValueError, match=message):
        jquant.quantize(w, "int4", **options)


@pytest.mark.parametrize("method", ["search", "minmax"])
def test_the_largest_float_keeps_a_finite_scale(method):
    w = np.array([[np.finfo(np.float32).min], [0]], np.float32)
    np.testing.assert_allclose(round_trip(w, "nf4", method=method), w, rtol=2**-7)
