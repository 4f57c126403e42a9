"""The rounding of `--bits-per-weight`, judged in float64 on what it is meant to lower."""

import jax
import numpy as np
import pytest
from jax import lax

import jquant
from jquant.array.views import View
from jquant.calibration.compensation import quantize_compensated
from jquant.calibration.coupling import block_moments, coupling_of
from jquant.calibration.fitting import calibrate
from jquant.calibration.joint import packed_bytes, quantize_jointly
from jquant.calibration.moments import measure_curvature
from jquant.tracing.members import Weight

RNG = np.random.default_rng(0)
SCHEME = jquant.Scheme.parse("lloyd3")


def correlated(rows, features):
    mixing = RNG.normal(size=(features, features)) * np.geomspace(1, 0.02, features)[:, None]
    return np.float32(RNG.normal(size=(rows, features)) @ mixing)


# A partial group, a partial panel, and more outputs than are searched at once.
X, W = correlated(4096, 72), np.float32(RNG.normal(size=(72, 136)))


def jointly(w, coupling=None):
    return quantize_jointly(w, measure_curvature([X], in_groups=True), coupling, SCHEME)


def errors(q, w=W):
    return X @ (w - np.asarray(jquant.dequantize(q), np.float64))


def test_it_gains_on_scales_that_are_fixed_beforehand_in_fewer_bytes():
    ours, fixed = jointly(W), quantize_compensated(W, measure_curvature([X]), SCHEME)
    assert np.square(errors(ours)).mean() < 0.9 * np.square(errors(fixed)).mean()
    assert ours.nbytes == packed_bytes(*W.shape, SCHEME) < fixed.nbytes


def test_outputs_that_are_zero_or_small_stay_so():
    w = W * np.float32([0] * 17 + [1e-5, 0.05] + [1] * 117)
    decoded = np.asarray(jquant.dequantize(jointly(w)))
    assert not decoded[:, :18].any()
    assert np.linalg.norm(decoded[:, 18] - w[:, 18]) < 0.5 * np.linalg.norm(w[:, 18])


def test_8_bit_scales_cost_8_bit_codes_little():
    w, scheme = W * np.float32(np.tile([1, 0.2], 68)), jquant.Scheme.parse("int8")
    ours = quantize_jointly(w, measure_curvature([X], in_groups=True), None, scheme)
    wide = quantize_compensated(w, measure_curvature([X]), scheme)
    small = [np.square(errors(q, w)[:, 1::2]).mean() for q in (ours, wide)]
    assert small[0] < 1.5 * small[1]


def test_coupled_outputs_lower_the_loss_by_no_less_than_is_forecast():
    gradients = np.hstack([correlated(2048, 8) for _ in range(17)])
    coupling = coupling_of(block_moments(gradients))
    alone, coupled = (
        np.square(errors(jointly(W, each)) @ gradients.T).mean() for each in (None, coupling)
    )
    assert coupled / alone < coupling.left < 0.7


@pytest.mark.parametrize("gradients", [RNG.normal(size=(4096, 64)), np.zeros((8, 64)), X[:, :9]])
def test_outputs_are_not_coupled_for_nothing(gradients):
    assert coupling_of(block_moments(gradients)) is None


@pytest.mark.parametrize("couplings", [None, {}], ids=["a scheme", "a size"])
def test_an_expert_with_few_rows_is_no_worse_than_by_plain_rounding(couplings):
    sizes, stack = np.int32([0, 3, 16, 40, 197]), np.float32(RNG.normal(size=(5, 64, 128)))
    x = correlated(4096, 64) * np.float32(RNG.lognormal(size=64))
    like, view = jax.ShapeDtypeStruct(stack.shape, np.float32), View.plain(stack.shape)
    weights = [Weight("w", "linear", like, lambda: stack, view)]
    with pytest.warns(UserWarning, match=r"w \[0\] \[1\]: rounded without"):
        (ours,) = calibrate(
            lambda w, x: lax.ragged_dot(x, w[0], sizes),
            weights,
            [SCHEME],
            [x[:256]],
            couplings=couplings,
        )
    fitted, plain = (
        np.square(x[256:] @ (stack - np.float64(jquant.dequantize(q)))).mean((1, 2))
        for q in (ours, jquant.quantize(stack, SCHEME))
    )
    assert (fitted <= plain).all()
    assert fitted[-1] < plain[-1] / 2
