"""Activations in float64, from PaddleNLP's formulas, and weights that have each kind."""

import dataclasses

import ml_dtypes
import numpy as np

import jquant
from jquant.calibration.observers import fit_inputs
from jquant.quantizer.tree import quantize_layer
from tests.reference import normal

INPUTS, OUTPUTS = 96, 40
W = normal(INPUTS, OUTPUTS, seed=1)
# Features differ in their size and their centre, and two entries pass llm.int8's threshold.
SAMPLES = normal(3, 2, 5, INPUTS, seed=2) * np.float32(np.linspace(0.1, 1, INPUTS)) + np.float32(
    0.5
)
X = SAMPLES[0] * np.float32(1.2)
X[0, 1, 7], X[1, 3, 50] = 9, -20

CASES = {
    "token": "int8",
    "tensor": {"format": "int8", "scale": "tensor"},
    "fp8 groups": {"format": "fp8", "group": 64},
    "llm.int8": {"format": "int8", "threshold": 6, "rounding": "ties-away"},
    "avg": {"format": "int8", "scale": "avg", "full_range": True},
    "channels": {"format": "fp8", "scale": "abs_max_channel_wise"},
    "hadamard": {"hadamard": 32},
    "all": {"format": "int8", "scale": "abs_max", "shift": True, "smooth": True, "hadamard": 16},
}


def config_of(activations, scheme="int8-channel"):
    return {"rules": [{"match": "*", "scheme": scheme, "activations": activations}]}


def scheme_of(activations, scheme="int8-channel"):
    return jquant.QuantConfig.from_dict(config_of(activations, scheme)).scheme_for("fc")


def packed(case, w=W, samples=SAMPLES):
    scheme = scheme_of(CASES[case])
    (inputs,) = fit_inputs(list(samples), [w], [scheme], after_norm=False)
    return quantize_layer("fc", w, scheme, -2, inputs=inputs)


def hadamard(side, size):
    block = [[(-1) ** (i & j).bit_count() for j in range(side)] for i in range(side)]
    return np.kron(np.eye(size // side), block)


def expected(case, x=X, w=W, samples=SAMPLES, stored=None):
    """The product, and the float weight that the packed one stands for.

    `stored` are the values of its codes, if calibration chose those.
    """
    fields = {"format": "int8"} if CASES[case] == "int8" else CASES[case]
    x, w, samples = (np.float64(array) for array in (x, w, samples))
    z, s, side = np.zeros(len(w)), np.ones(len(w)), fields.get("hadamard", 1)
    if fields.get("shift"):
        z, *later = (samples.min((1, 2)) + samples.max((1, 2))) / 2
        for middle in later:
            z = (z + middle) / 2
    if fields.get("smooth"):
        s = np.sqrt(np.abs(samples - z).max((0, 1, 2)) / np.abs(w).max(1))
    turn = hadamard(side, len(w))
    scheme = dataclasses.replace(scheme_of(CASES[case]), activations=None)
    plain = jquant.quantize(np.float32(turn @ (s[:, None] * w) / side), scheme)
    stored = np.float64(jquant.dequantize(plain) if stored is None else stored)
    x, samples = ((array - z) / s @ turn for array in (x, samples))
    return rounded(x, samples, **fields) @ stored + z @ w, turn @ stored / s[:, None]


def rounded(x, samples, format=None, scale="token", group=0, threshold=np.inf, full_range=0, **_):
    if format is None:
        return x
    small = np.where(np.abs(x) > threshold, 0, np.abs(x))
    runs = np.split(small, range(group, x.shape[-1], group) if group else [], axis=-1)
    peak = {
        "token": np.concatenate([0 * run + run.max(-1, keepdims=True) for run in runs], -1),
        "tensor": small.max(),
        "abs_max": np.abs(samples).max(),
        "avg": np.abs(samples).max((2, 3)).mean(1).mean(),
        "abs_max_channel_wise": np.abs(samples).max((0, 1, 2)),
    }[scale]
    if format == "fp8":
        return (448 * x / peak).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn) * peak / 448
    top, outliers = 127 + full_range / 2, (np.abs(x) > threshold).reshape(-1, x.shape[-1]).any(0)
    return np.where(outliers, x, np.rint(top * x / peak).clip(-127 - full_range, 127) * peak / top)
