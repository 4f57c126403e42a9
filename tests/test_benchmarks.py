"""Runs each CPU benchmark once, at a tiny size. tests/gpu rehearses the others.

llama.cpp, Qwix, bitsandbytes and torchao are not installed, so stand-ins take their turns.
"""

import contextlib
import importlib
import json
import re
import string
import sys
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch

import jquant
from jquant.bench import generation, products, timing
from tests.tiny_models import save_tiny

FOLDER = Path(__file__).parents[1] / "benchmarks"
SMALL = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
SMALL |= dict(num_key_value_heads=1, vocab_size=128, model_type="llama")
# Each script's arguments, the constants to shrink, and what it must print a number after.
CASES = {
    "accuracy": (
        "{text} {text} jquant:int8:none --model {model} --speed",
        dict(ROUNDS=1),
        '(?s)"kl": .*"jquant:int8:none": ',
    ),
    "activations": ("{text} {text} cache-int8 --model {model} --windows 1", {}, "KL "),
    "activations_speed": ("", dict(SIDE=64, ROWS=[1], LAYERS=1, SLOTS=[16]), "fp8 "),
    "any_model": ("flax_linen --parts speed", dict(QWIX={}), '"QuantDense": '),
    "flax_experts": ("", dict(EXPERTS=8, INPUTS=32, OUTPUTS=16), '"take 2": '),
    "generation": ("--models 135M --schemes int4 --work decode --rounds 1", {}, '"roofline": '),
    "import_cost": (
        "--formats gptq Q8_0 --layers 1",
        dict(SIDE=128),
        r"gptq.* s/GB jquant \d.*\nQ8_0.* s/GB jquant ",
    ),
    "import_decode": ("--rounds 1", {}, '"ratio": '),
    "large_models": ("convert --layers 1 --vocabulary 128", dict(LLAMA_8B=SMALL), '"tokens/s": '),
    "limits": ("", {}, '"megabytes": '),
    "moq_step": ("", dict(STEPS=1), '"MoQ": '),
    "products": ("--schemes int4 --rows 1 --size 64 --rounds 1", {}, '"torch": '),
    "scaling": ("--rounds 1", {}, '"prefill": '),
    "serving": ("programs --calls 1", {}, "calls: "),
    "startup": ("--rounds 1", {}, '"first token": {"seconds": '),
    "torch_function": ("tiny", {}, '"jquant fast": '),
    "torch_generate": ("{model}", dict(TOKENS=2), "int4 +"),
    "torch_linear": ("--size 128", {}, "fast "),
    "torch_memory": ("{model}", {}, "adds "),
}


class StandIn:
    """Takes llama.cpp's turns, on its file."""

    def __init__(self, path):
        self.lm = jquant.load_model(path)

    def decode(self, batch, length, rounds, flash):
        return generation.decode(self.lm, batch, length, rounds)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("benchmarks")
    save_tiny(
        home / "model", num_hidden_layers=1, intermediate_size=64, max_position_embeddings=512
    )
    pieces = {piece: n for n, piece in enumerate([*string.ascii_letters, "he"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [("h", "e")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(home / "model" / "tokenizer.json"))
    (home / "text").write_text("The sky is blue, and the sea is too.\n" * 150)
    return home


@pytest.fixture
def load(home, monkeypatch):
    """Imports a script, with what it shares with others made tiny."""
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    for peer in "llama_cpp", "qwix", "bitsandbytes":
        monkeypatch.setitem(sys.modules, peer, mock.Mock(quantize=lambda w, *_, **__: w))
    sys.modules["qwix"].dot = lambda x, w: x @ w
    race = timing.race
    monkeypatch.setattr(timing, "race", lambda contenders, _: race(contenders, 1))
    for module in timing, products:
        monkeypatch.setattr(module, "ROTATION_BYTES", 2**12)
    models, random_models = map(importlib.import_module, ["models", "benchmarks.random_models"])
    monkeypatch.setattr(models, "FOLDER", home)
    monkeypatch.setattr(models, "HUB_NAMES", dict.fromkeys(models.HUB_NAMES, str(home / "model")))
    monkeypatch.setattr(random_models, "LLAMA_1B", SMALL)
    monkeypatch.setattr(importlib.import_module("peers"), "LlamaCpp", StandIn)
    threads = torch.get_num_threads()
    with torch.enable_grad():  # It restores what a script switches off.
        yield importlib.import_module
    torch.set_num_threads(threads)


def shrink(name, script, home):
    """What a constant cannot say."""
    match name:
        case "any_model":
            script.LARGE = script.TINY._replace(depth=1, vocabulary=4096)
        case "import_decode":
            script.q4_k_m = lambda model: script.models.gguf(model, "int4")
        case "limits":
            script.USUAL = {case: max(1, usual // 1000) for case, usual in script.USUAL.items()}
        case "startup":
            script.PROGRAMS = {"first token": script.PROGRAMS["first token"]}
        case "torch_function":
            script.MODELS = {"tiny": (home / "model", dict(input_ids=torch.ones(1, 2).long()))}
            script.with_torchao = lambda model: model


@pytest.mark.parametrize("name", CASES)
def test_a_benchmark_runs(name, load, home, monkeypatch, capsys):
    arguments, constants, figure = CASES[name]
    vars(script := load(name)).update(constants, SECONDS_A_TURN=0)
    shrink(name, script, home)
    paths = dict(model=home / "model", text=home / "text")
    monkeypatch.setattr("sys.argv", [name, *(word.format(**paths) for word in arguments.split())])
    with contextlib.suppress(SystemExit):  # A tiny model may miss a target of speed.
        script.main()
    assert re.search(figure + r"-?\d", capsys.readouterr().out)


def test_the_plot(load, tmp_path, monkeypatch):
    shared = dict(scheme="int4", machine="A CPU")
    times = dict(rows=1, float32=8, fast=1, exact=2, read=0.9)
    rates = {"model": "1B", "work": "decode", "jquant": 3, "llama.cpp": 2, "roofline": 4}
    (tmp_path / "products.jsonl").write_text(json.dumps(shared | times))
    (tmp_path / "generation.jsonl").write_text(json.dumps(shared | rates))
    monkeypatch.setattr("sys.argv", ["plot", str(tmp_path), str(tmp_path / "speed.png")])
    load("plot").main()
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_no_script_is_left_out():
    scripts = {path.stem for path in FOLDER.glob("*.py") if "__main__" in path.read_text()}
    assert scripts == {*CASES, "plot", "gpu_check", "gpu_tune"}
