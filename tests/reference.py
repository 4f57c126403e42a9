"""What packed weights mean, worked out from the file format in float64, without jquant's code."""

import ml_dtypes
import numpy as np
from scipy.stats import norm

from jquant.array import from_plain
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme


def _all_codes(dtype, bits):
    return np.arange(2**bits, dtype=np.uint8).view(dtype).astype(np.float64)


def _normal_quantiles():
    """NF4 as the QLoRA paper constructs it."""
    edge = 1 - (1 / 32 + 1 / 30) / 2
    upper, lower = (norm.ppf(np.linspace(edge, 0.5, count)[:-1]) for count in (9, 8))
    return np.sort([*upper, 0, *-lower]) / upper[0]


def _e4m7():
    positive = [
        (m / 128) * 2.0**-6 if e == 0 else (1 + m / 128) * 2.0 ** (e - 7)
        for e in range(16)
        for m in range(128)
    ]
    return np.array([*positive, *(-value for value in positive)])


TABLES = {f"int{b}": np.arange(2.0**b) - 2 ** (b - 1) for b in (2, 3, 4, 5, 6, 8)} | {
    "nf4": _normal_quantiles(),
    "fp4": _all_codes(ml_dtypes.float4_e2m1fn, 4),
    "fp6": _all_codes(ml_dtypes.float6_e3m2fn, 6),
    "fp8": _all_codes(ml_dtypes.float8_e4m3fn, 8),
    "fp8_e5m2": _all_codes(ml_dtypes.float8_e5m2, 8),
    "fp12": _e4m7(),
    "mxfp4": _all_codes(ml_dtypes.float4_e2m1fn, 4),
    "nvfp4": _all_codes(ml_dtypes.float4_e2m1fn, 4),
    "lloyd2": np.cumsum([-127.0, 83, 62, 71]),
    "lloyd3": np.cumsum([-127.0, 50, 32, 27, 25, 26, 30, 40]),
}
NATIVE = list(TABLES)
# A sign, then two bits of exponent that count down from 8, and one of mantissa.
_BNB_FP4 = np.array([0, 2**-4, *(2 ** (4 - e) * (1 + m / 2) for e in (1, 2, 3) for m in (0, 1))])
TABLES["bnb_fp4"] = np.concatenate([_BNB_FP4, -_BNB_FP4]) / _BNB_FP4.max()
TABLES["iq4"] = np.cumsum([-127.0, 23, 21, 18, 16, 14, 13, 12, 11, 12, 12, 13, 15, 16, 20, 24])
# DeepSpeed continues the top binade where OCP has infinity and NaN.
for _name, _top in ("fp8", [480]), ("fp8_e5m2", [65536, 81920, 98304, 114688]):
    _positive = np.array([*TABLES[_name][: 128 - len(_top)], *_top])
    TABLES[f"ds_{_name}"] = np.concatenate([_positive, -_positive])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def read_codes(stream, bits, inputs):
    stream = np.unpackbits(stream, axis=-1, bitorder="little")[..., : inputs * bits]
    return stream.reshape(*stream.shape[:-1], inputs, bits) @ 2 ** np.arange(bits)


def write_codes(codes, bits):
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    return np.packbits(stream.astype(np.uint8), axis=-1, bitorder="little")


def decode(tensor):
    """A PlainTensor's weight, in its own orientation."""
    *_, outputs, inputs = tensor.shape

    def grid(name, default):
        if name not in tensor.parts:
            return default
        rows, columns = tensor.outer_tile if "outer" in name else tensor.scheme.tile
        values = tensor.parts[name].astype(np.float64)
        values = values[..., np.arange(outputs) // (columns or outputs), :]
        return values[..., np.arange(inputs) // (rows or inputs)]

    codes = read_codes(tensor.parts["codes"], tensor.scheme.bits, inputs)
    values = TABLES[tensor.scheme.format][codes] if tensor.scheme.symmetric else codes
    w = grid("scale", 1) * grid("outer_scale", 1) * (values - grid("zero", 0))
    w = w + grid("offset", 0) * grid("outer_offset", 1)
    if "order" in tensor.parts:
        w = np.take_along_axis(w, np.argsort(tensor.parts["order"])[..., None, :], -1)
    return w if tensor.transposed else w.swapaxes(-1, -2)


def random_weight(scheme, *shape, outer_tile=(None, None), order=False, seed=0, **grids):
    """A QuantArray [..., in, out] of random codes, and its value. `grids` gives each one's type."""
    rng, scheme = np.random.default_rng(seed), Scheme.parse(scheme)
    *stack, inputs, outputs = shape
    finite = np.flatnonzero(np.isfinite(TABLES[scheme.format]))
    parts = {"codes": write_codes(rng.choice(finite, (*stack, outputs, inputs)), scheme.bits)}
    grids.setdefault("scale", scheme.row.scale_dtype)
    if scheme.row.two_level:
        grids.setdefault("outer_scale", np.float32)
    if not scheme.symmetric and "zero" not in grids:
        grids.setdefault("offset", ml_dtypes.bfloat16)
    for name, dtype in grids.items():
        rows, columns = outer_tile if "outer" in name else scheme.tile
        size = *stack, -(-outputs // (columns or outputs)), -(-inputs // (rows or inputs))
        if np.issubdtype(dtype, np.integer):
            values = rng.integers(-7 if dtype is np.int8 else 0, 8, size)
        else:
            values = rng.uniform(0.5, 2, size) / (1 if "outer" in name else 16)
            values *= 1 if dtype is ml_dtypes.float8_e8m0fnu else rng.choice([-1, 1], size)
        parts[name] = values.astype(dtype)
    if order:
        parts["order"] = np.argsort(rng.random((*stack, inputs))).astype(np.int32)
    shape = *stack, outputs, inputs
    tensor = PlainTensor(scheme, shape, parts, transposed=False, outer_tile=outer_tile)
    return from_plain(tensor), decode(tensor)


# Weights with every optional part, as (scheme, arguments of `random_weight`).
VARIANTS = [
    ("int4-g64-asym", dict(scale=np.float16, zero=np.uint8)),
    ("int3-g16-asym", dict(scale=np.float32, zero=np.uint8, offset=np.float16)),
    ("int4-g32-asym", dict(zero=np.uint8, order=True)),
    ("int6-g16", dict(scale=np.int8, outer_scale=np.float16, outer_tile=(64, 1))),
    (
        "int5-g32-asym",
        dict(
            scale=np.uint8,
            offset=np.uint8,
            outer_scale=np.float16,
            outer_offset=np.float16,
            outer_tile=(48, 5),
        ),
    ),
]
