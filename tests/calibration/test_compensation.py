import dataclasses

import numpy as np
import pytest

import jquant
from jquant.calibration.compensation import quantize_compensated
from jquant.calibration.moments import measure_curvature

RNG = np.random.default_rng(0)
INPUTS, OUTPUTS = 72, 24
MIXING = RNG.normal(size=(INPUTS, INPUTS)) * np.geomspace(1, 0.02, INPUTS)[:, None]
X = (RNG.normal(size=(4096, INPUTS)) @ MIXING * RNG.lognormal(size=INPUTS)).astype(np.float32)
W = RNG.normal(size=(INPUTS, OUTPUTS)).astype(np.float32)


def output_error(decoded):
    return np.square(X @ (W - np.asarray(decoded, np.float64))).mean()


def compensated(scheme, x=X):
    return quantize_compensated(W, measure_curvature([x]), scheme)


def published_gptq(scales):
    """Algorithm 1 of the paper, in float64, with activation order and the given int4 scales."""
    moment = X.T.astype(np.float64) @ X
    order = np.argsort(-np.diag(moment))
    moment = moment[order][:, order] + 0.01 * np.diag(moment).mean() * np.eye(INPUTS)
    root, w = np.linalg.cholesky(np.linalg.inv(moment)).T, W[order].astype(np.float64)
    for i, scale in enumerate(scales[order]):
        rounded = np.clip(np.rint(w[i] / scale), -8, 7) * scale
        w[i:] -= np.outer(root[i, i:], (w[i] - rounded) / root[i, i])
    return w[np.argsort(order)]


def test_it_does_at_least_as_well_as_the_published_algorithm():
    q = compensated(jquant.Scheme.parse("int4"))
    scales = np.asarray(q.scale, np.float64).repeat(32, axis=0)[:INPUTS]
    assert output_error(jquant.dequantize(q)) < output_error(published_gptq(scales))
    assert q.order is None


@pytest.mark.parametrize(
    ("text", "options"),
    [("int3-b16x8-asym", {}), ("nf4", {"double_quant": 256}), ("nvfp4", {})],
)
def test_each_kind_of_scheme_gains_on_rounding(text, options):
    scheme = dataclasses.replace(jquant.Scheme.parse(text), **options)
    q, plain = compensated(scheme), jquant.quantize(W, scheme)
    assert (q.spec, q.nbytes) == (plain.spec, plain.nbytes)
    assert output_error(jquant.dequantize(q)) < output_error(jquant.dequantize(plain)) / 3


@pytest.mark.parametrize("alive", [0, 5])
def test_inputs_that_are_always_zero_keep_their_weights(alive):
    q = compensated(jquant.Scheme.parse("int4"), X * (np.arange(INPUTS) < alive))
    errors = (W - jquant.dequantize(q))[32:]
    assert np.sqrt(np.square(errors).mean()) < 0.1


def test_a_wide_moment_is_summed_in_strips():
    x = RNG.normal(size=(2, 300, 400)).astype(np.float32)
    curvature = measure_curvature(list(x))
    moment = curvature.restored(curvature.restored(curvature.matrix).T)
    off_diagonal = ~np.eye(400, dtype=bool)
    expected = np.einsum("bri,brj->ij", x, x, dtype=np.float64) / 600
    np.testing.assert_allclose(np.asarray(moment)[off_diagonal], expected[off_diagonal], atol=1e-5)
