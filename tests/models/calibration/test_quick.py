import json

import jax
import numpy as np
import pytest
import torch

import jquant
import torch_bridge  # noqa: F401
from jquant.models.calibration import quick
from jquant.models.conversion import convert
from jquant.models.weights import chunked
from tests.architectures.listed import fields_of
from tests.reference import relative_error
from tests.tiny_models import IDS, logits, save_tiny

INT8 = {"rules": [{"match": "*", "scheme": "int8", "method": "minmax"}]}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A Llama in which a few features are far larger than the rest, as in a trained one."""
    folder = tmp_path_factory.mktemp("uneven")
    model = save_tiny(folder, num_hidden_layers=1, intermediate_size=64, num_key_value_heads=4)
    for name, w in model.named_parameters():
        if "norm" in name:
            w *= torch.where(torch.arange(64) % 16 == 3, 3, 0.2)
    model.save_pretrained(folder)
    return folder, model


def test_it_halves_the_error_and_keeps_siblings_in_one_product(uneven):
    folder, model = uneven
    # Only the layers that a norm feeds have uneven inputs.
    fed = [{"match": f"*.{name}_proj", "scheme": "int4"} for name in ("q", "k", "v", "gate", "up")]
    plain, ours = (
        jquant.load_model(folder, {"rules": fed}, calibrate=each) for each in (None, "quick")
    )
    errors = [relative_error(lm.logits(IDS), logits(model)) for lm in (ours, plain)]
    assert errors[0] ** 2 < errors[1] ** 2 / 2
    program = jax.jit(ours.apply).lower(ours.params, IDS).as_text()
    assert program.count("call @prepared_matmul") == 2


# Between them: biases, a table of positions, a tied head, each kind of norm and none, and experts.
@pytest.mark.parametrize("name", ["gpt2", "gemma3_text", "olmo2", "gpt_oss"])
def test_it_is_the_same_model_by_every_route(name, tmp_path, run, monkeypatch):
    monkeypatch.setattr(quick, "_COMMON_TOKENS", 64)
    monkeypatch.setattr(quick, "_LENGTH", 24)
    monkeypatch.setattr(chunked, "CHUNK_WEIGHTS", 64 * 64)
    source, out = tmp_path / "float", tmp_path / "out"
    want = logits(reference := save_tiny(source, **fields_of(name) | dict(num_hidden_layers=1)))
    assert run("quantize", source, out, "--quant", json.dumps(INT8), "--calibrate", "quick")[0] == 0
    got = (lm := jquant.load_model(out, precision="exact")).logits(IDS)
    assert np.median(np.abs(got - want)) < 0.02 * np.abs(want).mean()
    direct = jquant.load_model(source, INT8, calibrate="quick")
    assert jax.tree.all(jax.tree.map(np.array_equal, direct.params, lm.params))
    theirs = type(reference).from_pretrained(out, attn_implementation="eager")
    np.testing.assert_allclose(logits(theirs), got, atol=2e-4)


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_it_finishes_a_model_whose_in_by_out_matrices_are_packed(name, tmp_path, monkeypatch):
    monkeypatch.setattr(quick, "_COMMON_TOKENS", 64)
    monkeypatch.setattr(quick, "_LENGTH", 24)
    want = logits(save_tiny(tmp_path, **fields_of(name) | dict(num_hidden_layers=1)))
    mlps, attention = ({"rules": [{"match": m, "scheme": "int8"}]} for m in ("*.mlp.*", "*attn.*"))
    jquant.load_model(tmp_path, mlps).save(tmp_path / "half")
    got = jquant.load_model(tmp_path / "half", attention, calibrate="quick").logits(IDS)
    assert np.median(np.abs(got - want)) < 0.02 * np.abs(want).mean()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rules": [{"match": "*", "scheme": "int8", "activations": "int8"}]}, "of its own"),
        (INT8 | {"kv_cache": {"format": "int8", "scale": "abs_max"}}, "only random tokens"),
        ({"kv_cache": "int8"}, "no float weight"),
    ],
)
def test_what_it_cannot_serve_is_refused(uneven, config, message, run, tmp_path):
    with pytest.raises(ValueError, match=message):
        jquant.load_model(uneven[0], config, calibrate="quick")
    options = "--quant", json.dumps(config), "--calibrate", "quick"
    code, _, err = run("quantize", uneven[0], tmp_path / "out", *options)
    assert (code, message in err, list(tmp_path.iterdir())) == (1, True, [])


def test_it_does_not_choose_a_size(uneven, run, tmp_path):
    code, _, err = run(
        "quantize", uneven[0], tmp_path, "--bits-per-weight", 4, "--calibrate", "quick"
    )
    assert (code, "needs text" in err) == (2, True)


def test_its_progress_adds_up_to_the_whole(uneven, tmp_path):
    shares = []
    convert(uneven[0], tmp_path / "out", INT8, lambda _, n, of: shares.append(n / of), quick=True)
    assert sum(shares) == pytest.approx(1)
