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
        ("int4-g0", "positive integers"),
        ("int4-g32-g64", "Cannot read the scheme 'int4-g32-g64'"),
        ("nf4-asym", "only integer formats"),
        ("", "Cannot read"),
        (4, "Cannot read the scheme 4"),
    ],
)
def test_bad_scheme_strings(text, message):
    with pytest.raises(ValueError, match=message):
        Scheme.parse(text)
