import numpy as np
import pytest

from jquant.calibration.observers import fit_inputs
from tests.inputs_reference import SAMPLES, W, scheme_of

SMOOTH = scheme_of({"smooth": 0.75, "only_after_norms": True})


def test_siblings_share_one_smoothing():
    first, second, third = fit_inputs(
        list(SAMPLES), [W, 2 * W[::-1], W], [SMOOTH, SMOOTH, None], True
    )
    rows = np.abs(np.hstack([W, 2 * W[::-1]])).max(1)
    want = np.abs(SAMPLES).max((0, 1, 2)) ** 0.75 / rows**0.25
    np.testing.assert_allclose(1 / first.parts["input_scale"], want, rtol=1e-5)
    assert (second, third) == (first, None)


def test_only_after_norms():
    assert not fit_inputs(list(SAMPLES), [W], [SMOOTH], after_norm=False)[0].parts


def test_dead_features_leave_the_product_as_it_is():
    samples, w = SAMPLES.copy(), W.copy()
    samples[..., :2], w[1:3] = 0, 0
    (inputs,) = fit_inputs(list(samples), [w], [SMOOTH], after_norm=True)
    product = np.matmul(inputs.map_inputs(SAMPLES[0]), inputs.map_weight(w))
    np.testing.assert_allclose(product, SAMPLES[0] @ w, atol=1e-4)


def test_samples_must_be_finite():
    with pytest.raises(ValueError, match="NaN or infinity"):
        fit_inputs(list(SAMPLES * np.nan), [W], [SMOOTH], after_norm=True)
