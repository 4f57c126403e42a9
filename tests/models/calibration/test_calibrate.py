import itertools
import json

import jax
import numpy as np
import pytest
import torch

import jquant
from jquant.array.views import View
from jquant.bench.layers import errors_by_layer
from jquant.calibration.sensitivity import sensitivity_of
from jquant.models.calibration import mixed_precision, texts
from jquant.models.generation.tokenizer import Tokenizer
from jquant.params.report import rows
from jquant.tracing.members import Weight
from tests.tiny_models import letter_tokenizer, logits, save_tiny

RNG = np.random.default_rng(0)
WINDOWS = RNG.integers(0, 96, (16, 64))
HELD_OUT = RNG.integers(0, 96, (2, 64))
TEXT = "".join(RNG.choice(list("etaoin shrdlu.\n"), 4500))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Every matrix is square, so that little is compiled."""
    folder = tmp_path_factory.mktemp("tiny")
    sizes = dict(intermediate_size=64, num_key_value_heads=4, max_position_embeddings=64)
    model = save_tiny(folder, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    (folder / "tokenizer.json").write_text(letter_tokenizer().to_str())
    (folder / "text.txt").write_text(TEXT)
    return folder, model


def divergence(ours, theirs):
    ours, theirs = (
        torch.tensor(np.array(each)).double().log_softmax(-1) for each in (ours, theirs)
    )
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.mark.parametrize("corpus", [WINDOWS, "self"], ids=["ids", "self"])
def test_calibration_lowers_the_divergence(tiny, corpus):
    folder, model = tiny
    fitted, plain = (jquant.load_model(folder, "int3", calibrate=each) for each in (corpus, None))
    assert jquant.summary(fitted) == jquant.summary(plain)
    found = [divergence(lm.logits(HELD_OUT), logits(model, HELD_OUT)) for lm in (fitted, plain)]
    assert found[0] < 0.8 * found[1]


def test_eval_agrees_with_transformers(tiny, run, tmp_path):
    folder, model = tiny
    options = "--windows", 2, "--length", 64, "--precision", "exact", "--json"
    command = "eval", folder, "--text", folder / "text.txt", "--quant", "int3", *options
    code, out, _ = run(*command, "--plot", tmp_path / "plot.png")
    floats, packed = json.loads(out)["results"]

    ids = np.reshape(letter_tokenizer().encode(TEXT).ids[:128], (2, 64))
    theirs, lm = logits(model, ids), jquant.load_model(folder, "int3", precision="exact")
    ours = np.concatenate([lm.logits(row[None]) for row in ids])
    loss = model(torch.tensor(ids), labels=torch.tensor(ids)).loss
    assert (code, floats["kl"], floats["bits"]) == (0, 0, 32)
    assert floats["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-4)
    assert packed["kl"] == pytest.approx(divergence(ours, theirs), rel=1e-3)
    assert packed["top1"] == pytest.approx(np.mean(ours.argmax(-1) == theirs.argmax(-1)))
    blocks, table, norms = 7 * 64 * 64, 96 * 64, 3 * 64
    assert packed["bits"] == (3.5 * blocks + 6.5 * table + 32 * norms) / (blocks + table + norms)
    errors = packed["layers"]
    assert 0.1 < errors["model.layers.0.self_attn.q_proj"] < errors["model.layers.0.mlp.down_proj"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_size_becomes_an_ordinary_config(tiny, run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        mixed_precision, "LADDER", tuple(map(jquant.Scheme.parse, ["int3", "int6"]))
    )
    folder, out = tiny[0], tmp_path / "out"
    command = "quantize", folder, out, "--calibrate", folder / "text.txt", "--json"
    summary = json.loads(run(*command, "--bits-per-weight", 5)[1])
    assert 4.6 < 8 * summary["bytes"] / summary["weights"] <= 5
    ours, plain = jquant.load_model(out), jquant.load_model(folder, out / "quant_config.json")
    assert [row.scheme for row in rows(ours)] == [row.scheme for row in rows(plain)]
    ids = np.reshape(letter_tokenizer().encode(TEXT[::-1]).ids[:128], (2, 64))
    found = [divergence(lm.logits(ids), logits(tiny[1], ids)) for lm in (ours, plain)]
    assert found[0] < 0.7 * found[1]
    code, _, err = run(*command, "--bits-per-weight", 2)
    assert (code, "2 bits a weight cannot be met. Give a number from 3." in err) == (1, True)


def test_predicted_costs_are_near_the_measured_ones():
    def model(weights, x):
        return (x @ weights[0] + 0.1 * x @ weights[1]) / 8

    arrays = list(RNG.normal(size=(2, 64, 64)).astype(np.float32))
    like, view = jax.ShapeDtypeStruct((64, 64), np.float32), View.plain((64, 64))
    weights = [Weight("w", "linear", like, lambda w=w: w, view) for w in arrays]
    batches = list(RNG.normal(size=(32, 1, 64, 64)).astype(np.float32))
    scheme = jquant.Scheme.parse("int3")
    costs = sensitivity_of(model, weights, batches, [scheme]).costs[:, 0]
    for index, cost in enumerate(costs):
        changed = list(arrays)
        changed[index] = jquant.dequantize(jquant.quantize(arrays[index], scheme))
        x = np.concatenate(batches)
        assert cost == pytest.approx(divergence(model(changed, x), model(arrays, x)), rel=0.2)


def test_allocation_is_near_the_best_choice():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        costs = rng.lognormal(0, 2, (6, 1)) * 0.25 ** np.arange(4)
        sizes, limit = np.tile(np.arange(2, 6), (6, 1)), rng.integers(12, 31)
        choices = np.array(list(itertools.product(range(4), repeat=6)))
        fitting = choices[(choices + 2).sum(1) <= limit]
        best = fitting[costs[np.arange(6), fitting].sum(1).argmin()]
        np.testing.assert_array_equal(mixed_precision.allocate(costs, sizes, limit), best)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_read_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "saved.txt").write_text(TEXT, encoding, newline=newline)
    tokenizer = Tokenizer({"tokenizer.json": letter_tokenizer().to_str().encode()})
    assert (
        texts.tokens_of(tmp_path / "saved.txt", tokenizer).tolist()
        == letter_tokenizer().encode(TEXT).ids
    )


@pytest.mark.parametrize(
    ("config", "corpus", "message"),
    [
        (None, "self", "needs a config"),
        ("int3", "Some text, and no file.", "text itself goes in a list"),
        ("int3", [" \n"], "only 0 tokens"),
        ("int3", ["a\0b" * 99], "holds a NUL"),
        ("int3", WINDOWS[0], r"token ids \[windows, length\]"),
        ("int3", np.zeros((1, 65), int), "up to 64"),
        ("int3", WINDOWS + 1, "id 96 is outside"),
    ],
)
def test_bad_corpora_are_refused(tiny, config, corpus, message):
    with pytest.raises((ValueError, OSError), match=message):
        jquant.load_model(tiny[0], config, calibrate=corpus)


def test_a_short_text_is_used_with_a_warning():
    with pytest.warns(UserWarning, match="only 100 tokens"):
        assert texts.spread(texts.windows_of(np.arange(100), 512), 32).shape == (1, 100)


def test_another_model_is_not_compared_by_layer(tiny, tmp_path):
    save_tiny(tmp_path, num_hidden_layers=1)
    with pytest.raises(ValueError, match="layers differ"):
        errors_by_layer(jquant.load_model(tiny[0]), jquant.load_model(tmp_path), WINDOWS[0])


def test_eval_refuses_to_calibrate_on_its_own_text(tiny, run):
    text = tiny[0] / "text.txt"
    code, _, err = run("eval", tiny[0], "--text", text, "--quant", "int3", "--calibrate", text)
    assert (code, "would flatter" in err) == (2, True)
