import numpy as np
import pytest

import jquant
from jquant.array import to_plain
from tests.reference import decode, normal, relative_error


@pytest.mark.parametrize(
    ("scheme", "method", "grids"), [("int4", None, 1), ("int4-asym", "minmax", 2)]
)
def test_scales_take_a_byte_and_each_channel_keeps_its_error(scheme, method, grids):
    w = normal(512, 16) * np.logspace(-4, 4, 16, dtype=np.float32)
    rule = {"match": "*", "scheme": scheme, "method": method, "double_quant": True}
    q = jquant.quantize_tree({"fc": {"kernel": w}}, {"rules": [rule]})["fc"]["kernel"]
    assert q.nbytes == w.size // 2 + grids * (w.size // 32 + 4 * 16)
    got, x = decode(to_plain(q)), normal(2, 512, seed=1)
    assert max(map(relative_error, got.T, w.T)) < 0.1
    assert relative_error(x @ q, x @ got) < 1e-6
