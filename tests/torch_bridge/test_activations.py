"""Activations and the 8-bit cache in torch, against float64 and against JAX."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import jquant
import torch_bridge
from tests.inputs_reference import CASES, INPUTS, OUTPUTS, SAMPLES, W, X, config_of, expected
from tests.tiny_models import IDS, greedy, logits, save_tiny
from torch_bridge.decode import decode
from torch_bridge.form import without_inputs

CALIBRATED = "avg", "channels", "all"


def quantized(case, **options):
    model = nn.Sequential(nn.Linear(INPUTS, OUTPUTS, bias=False))
    model[0].weight.data = torch.tensor(W.T)
    if case in CALIBRATED:
        options.setdefault("calibrate", torch.tensor(SAMPLES).unbind())
    return torch_bridge.quantize_model(model, config_of(CASES[case]), **options)


def reference(case, model):
    if case not in CALIBRATED:
        return expected(case)
    packed = model[0].packed
    stored = decode(packed.parts()[:2], without_inputs(packed.form), torch.float32, None)
    return expected(case, stored=stored.T.numpy())


def assert_close(got, want):
    np.testing.assert_allclose(got.detach(), want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("case", CASES)
def test_products_weights_and_derivatives(case):
    source, x = quantized(case, implementation="torch"), torch.tensor(X, requires_grad=True)
    want, weight = reference(case, source)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(INPUTS, OUTPUTS, bias=False))
    torch_bridge.quantize_model(model, config_of(CASES[case]))
    model.load_state_dict(source.state_dict(), assign=True)
    assert_close(model(x), want)
    assert_close(source(x), want)
    assert_close(model[0].weight.dequantize().T, weight)
    assert_close(torch.autograd.grad(model(x).sum(), x)[0], np.broadcast_to(weight.sum(1), X.shape))
    assert model(x[:0]).shape == (0, 5, OUTPUTS)
    np.testing.assert_allclose(X @ torch_bridge.to_jax(model[0].weight).T, want, atol=1e-3)


def test_export_and_casts():
    model, x = quantized("all"), torch.tensor(X)
    want, _ = reference("all", model)
    assert_close(torch.export.export(model, (x,)).run_decompositions().module()(x), want)
    assert_close(copy.deepcopy(model).half().float()(x), want)


def test_refusals():
    with pytest.raises(ValueError, match=r"0: .*calibrate="):
        quantized("avg", calibrate=None)
    with pytest.raises(ValueError, match="no effect"):
        torch_bridge.quantize_model(quantized("token"), "int8-channel", calibrate=[torch.tensor(X)])
    with pytest.raises(ValueError, match="a list of batches"):
        quantized("avg", calibrate=torch.tensor(X))
    with pytest.raises(ValueError, match="batches are empty"):
        quantized("avg", calibrate=[torch.tensor(X[:0])])
    with pytest.raises(ValueError, match="not for the activations asked for"):
        quantized("token").load_state_dict(quantized("hadamard").state_dict())
    with pytest.warns(UserWarning, match="KV cache has no effect"):
        torch_bridge.quantize_model(nn.Linear(32, 16), config_of("int8") | {"kv_cache": "int8"})


def assert_same_codes(got, want, unrounded):
    """Float rounding may move a few codes, which is far less than what all the codes do."""
    assert np.abs(got - want).mean() < 0.3 * np.abs(unrounded - want).mean()


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_paddles_recipe_in_both_frameworks(model_type, tmp_path):
    config = {"quant_type": "a8w8c8", "shift": True, "smooth": True, "ignore_modules": ["lm_head"]}
    model = save_tiny(tmp_path / "float", model_type, num_hidden_layers=1)
    floats = logits(model)
    want = logits(torch_bridge.quantize_model(model, config, calibrate=torch.tensor(IDS).split(1)))
    assert 0 < np.abs(want - floats).mean() < 0.1 * floats.std()
    model.save_pretrained(tmp_path / "torch")
    assert_same_codes(jquant.load_model(tmp_path / "torch").logits(IDS), want, floats)

    lm = jquant.load_model(tmp_path / "float", config, calibrate=IDS)
    assert_same_codes(lm.logits(IDS), want, floats)
    report = jquant.summary(lm)
    assert "KV cache: int8 by abs_max" in report
    # Smoothing is in the norms, and so is the shift where they have a bias.
    assert ("smoothed" in report, "shifted" in report) == (False, model_type == "llama")
    lm.save(tmp_path / "jax")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "jax")
    assert_same_codes(logits(opened), lm.logits(IDS), floats)


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_the_cache_holds_bytes(format, tmp_path):
    floats = logits(save_tiny(tmp_path, "mistral", sliding_window=8))
    model = torch_bridge.load_model(tmp_path, {"kv_cache": format})
    assert_same_codes(
        logits(model), jquant.load_model(tmp_path, {"kv_cache": format}).logits(IDS), floats
    )
    output = model.generate(torch.tensor(IDS[:1]), max_new_tokens=4, return_dict_in_generate=True)
    keys = (output.get("cache") or output.past_key_values).layers[0].keys
    assert (keys.dtype, keys.shape[-1]) == (torch.uint8, 16 + 4)
    model.config.use_cache = False
    assert output.sequences[0, -4:].tolist() == greedy(model, IDS[0], 4)


@pytest.mark.parametrize(
    "config", [config_of({"hadamard": 16}), config_of(None) | {"kv_cache": "int8"}]
)
def test_conversions_keep_it_all_or_refuse(config, run, tmp_path):
    model = save_tiny(tmp_path / "float", num_hidden_layers=1)
    want = logits(torch_bridge.quantize_model(model, config))
    model.save_pretrained(packed := tmp_path / "packed")
    assert run("convert", packed, tmp_path / "flax", "--to", "flax")[0] == 0
    assert run("convert", tmp_path / "flax", tmp_path / "back")[0] == 0
    back = torch_bridge.load_model(tmp_path / "back", precision="exact")
    np.testing.assert_array_equal(logits(back), want)
    for target in "compressed-tensors", "gguf":
        code, _, err = run("convert", packed, tmp_path / target, "--to", target)
        assert (code, "holds weights only" in err, (tmp_path / target).exists()) == (1, True, False)
