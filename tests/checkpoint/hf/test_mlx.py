"""mlx/ holds random weights that MLX 0.32.5 quantized, and what it decodes them to."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jquant
from tests.reference import normal, relative_error

FOLDER = Path(__file__).with_name("mlx")


def test_each_mode_and_width_has_mlxs_values():
    tensors, expected = jquant.load(FOLDER), np.load(FOLDER / "expected.npz")
    assert sorted(tensors) == sorted(expected)
    assert str(tensors["usual.weight"].scheme) == "int4-g64-asym"
    for name, q in tensors.items():
        np.testing.assert_allclose(jquant.dequantize(q), expected[name], atol=1e-6, err_msg=name)
        x = normal(2, 128)
        assert relative_error(x @ q.T, x @ expected[name].mT) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 7}, "affine codes of 7 bits"),
        ({"mode": "ternary"}, "mode 'ternary'"),
        ({"group_size": 32}, r"stack.weight' is uint32\[2, 16\], but the config implies \[2, 8\]"),
        ({"int3": {"bits": "3"}}, "bits must be a positive integer"),
    ],
)
def test_a_config_that_does_not_fit(changes, message, tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    fields = json.loads((FOLDER / "config.json").read_text())["quantization"] | changes
    (tmp_path / "config.json").write_text(json.dumps({"quantization": fields}))
    with pytest.raises(ValueError, match=message):
        jquant.load(tmp_path)
