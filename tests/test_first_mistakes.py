"""What a new user gets wrong, and is told."""

import sys
import warnings

import jax
import numpy as np
import pytest
import torch
from transformers import BatchEncoding

import jquant
import torch_bridge
from jquant.utils.errors import naming
from tests.foreign_checkpoints import tiny_model

X = np.ones((2, 32), np.float32)


class Masked(torch.nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


def test_quantize_points_a_tree_to_quantize_tree():
    with pytest.raises(ValueError, match=r"not a dict.*quantize_tree"):
        jquant.quantize({"w": X}, "int4")


def test_quick_calibration_of_another_model_points_to_load_model():
    with pytest.raises(ValueError, match=r"not 'quick'.*load_model"):
        jquant.quantize_function(lambda w, x: x @ w, X.T, "int4", X, calibrate="quick")


def test_a_tokenizers_result_is_to_be_unpacked():
    with pytest.raises(ValueError, match=r"\*\*inputs"):
        torch_bridge.to_function(Masked(32, 4), BatchEncoding({"x": X}))
    fn, params = torch_bridge.to_function(Masked(32, 4), X)
    with pytest.raises(ValueError, match=r"\*\*inputs"):
        fn(params, BatchEncoding({"x": X}))


def test_swapped_arguments_are_named_briefly():
    with pytest.raises(ValueError, match=r"not a dict: save\(path, tree\)"):
        jquant.save({"w": X}, "folder")
    with pytest.raises(ValueError, match=r"^Cannot read an array of shape \(2, 32\) as a scheme"):
        jquant.quantize_function(lambda w, x: x @ w, X.T, X, X)
    fn, _ = torch_bridge.to_function(Masked(32, 4), X)
    with pytest.raises(ValueError, match=r"parameters first, not an array of shape \(2, 32\)"):
        jax.jit(fn)(X)


def test_the_summary_tells_of_a_layer_that_packing_enlarges():
    for outputs, grows in (1, True), (64, False):
        packed = jquant.quantize(np.ones((384, outputs), np.float32), "int4")
        assert ("larger than in float" in jquant.summary({"w": packed})) == grows


def test_a_forgotten_mask_is_warned_of():
    fn, params = torch_bridge.to_function(Masked(32, 4), X, mask=X)
    with pytest.warns(UserWarning, match="The example had mask"):
        jax.eval_shape(fn, params, X)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The example had")
        fn(params, X, mask=X)
        fn(params, X, mask=None)
        fn(params, X, X)


def test_the_summary_of_a_torch_module_points_to_its_parameters():
    assert "to_function" in jquant.summary(Masked(32, 4))
    fn, params = torch_bridge.to_function(torch_bridge.quantize_model(Masked(32, 32), "int8"), X)
    assert "int8-g32" in jquant.summary(fn) == jquant.summary(params)


def test_a_folder_that_is_named_like_gguf_is_warned_of(run, tmp_path):
    tiny_model(tmp_path / "float")
    code, _, message = run("convert", tmp_path / "float", tmp_path / "m.gguf", "--quant", "int8")
    assert code == 0
    assert "add --to gguf" in message


def test_a_missing_gguf_names_its_extra(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.delitem(sys.modules, "jquant.interop.gguf.writer", raising=False)
    code, _, message = run("convert", tmp_path, tmp_path / "m.gguf", "--to", "gguf")
    assert code == 1
    assert "the extra 'gguf'" in message


def test_an_error_in_a_layer_with_no_name_starts_with_its_cause():
    with pytest.raises(ValueError, match=r"^Too wide"), naming(""):
        raise ValueError("Too wide")
