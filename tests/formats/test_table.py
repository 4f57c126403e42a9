import numpy as np
import pytest

from jquant import FORMATS, Scheme
from tests.reference import TABLES


@pytest.mark.parametrize("name", FORMATS)
def test_tables_match_their_definitions(name):
    want = np.where(np.isfinite(TABLES[name]), TABLES[name], np.nan)
    assert len(want) == 2 ** FORMATS[name].bits
    np.testing.assert_allclose(FORMATS[name].table, want, rtol=1e-6, atol=2e-7 * (name == "nf4"))


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("int4", "int4-g32-sym"),
        (" NF4 ", "nf4-g32-sym"),
        ("nvfp4", "nvfp4-g16-sym"),
        ("int3-g128-asym", "int3-g128-asym"),
        ("int8-asym", "int8-g32-asym"),
        ("fp8_e5m2-channel", "fp8_e5m2-channel-sym"),
        ("int8-tensor-asym", "int8-tensor-asym"),
        ("fp8-b128x64", "fp8-b128x64-sym"),
    ],
)
def test_scheme_strings(text, canonical):
    assert str(Scheme.parse(text)) == canonical
    assert Scheme.parse(canonical) == Scheme.parse(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("int7", "Unknown format 'int7'"),
        ("nf44", "Did you mean 'nf4'"),
        ("4bit", "Try 'int4'"),
        ("Q8_0", "Try 'int8'"),
        ("int4-g0", "positive integers"),
        ("int4-g32-g64", "Cannot read 'int4-g32-g64' as a scheme"),
        ("nf4-asym", "only integer formats"),
        ("", "Cannot read"),
        (4, "Cannot read 4 as a scheme"),
    ],
)
def test_bad_scheme_strings(text, message):
    with pytest.raises(ValueError, match=message):
        Scheme.parse(text)


@pytest.mark.parametrize("bits", [2, 3])
def test_lloyds_tables_are_the_means_of_their_weights_and_beat_integers(bits):
    groups = np.random.default_rng(0).normal(size=(4096, 1, 32))
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)

    def rounded(table):
        """Each group's error, scale and codes, at the best of many scales of either sign."""
        ends = np.outer(table[[0, -1]], np.linspace(0.7, 1.7, 24)).reshape(-1, 1)
        codes = np.searchsorted((table[1:] + table[:-1]) / 2, groups / (scales := peaks / ends))
        errors = np.square(groups - scales * table[codes]).sum(-1)
        best = np.arange(len(groups)), errors.argmin(1)
        return errors[best].mean(), scales[best], codes[best]

    error, scales, codes = rounded(table := np.float64(FORMATS[f"lloyd{bits}"].table))
    means = [
        (groups[:, 0] * scales)[codes == n].sum() / (scales**2 * (codes == n)).sum()
        for n in range(2**bits)
    ]
    np.testing.assert_allclose(means, table, atol=1.5)
    assert error < 0.9 * rounded(TABLES[f"int{bits}"])[0]
