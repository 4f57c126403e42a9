"""Each failure ends with one line and its exit code, and no name or text acts on the terminal."""

import contextlib
import json
import os
import resource
import shutil
import signal

import pytest

import jquant
from jquant.bench import plots
from jquant.models.generation.batching import Batch
from jquant.models.generation.tokenizer import Decoding
from jquant.models.weights import chunked
from jquant.utils.progress import showing_progress
from tests.reference import normal
from tests.test_golden import GOLDEN
from tests.tiny_models import save_tiny

MODEL = GOLDEN / "model"
QUICK = json.dumps({"rules": [{"match": "*.q_proj", "scheme": "int8", "method": "minmax"}]})
ODD = "[red]:smile:\x1b[2J\x9b\u202e\r\nforged"
SPELT = r"[red]:smile:\x1b[2J\x9b\u202e\r\nforged"


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("float"), num_hidden_layers=1)
    return folder


def last_line(result, status=1):
    code, out, err = result
    assert (code, out) == (status, "")
    assert err.count("jquant: ") == 1
    return err.splitlines()[-1]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_prompt_longer_than_the_context(run):
    line = last_line(run("generate", MODEL, "-p", "a" * 300))
    assert "300 tokens and 1 new ones would exceed the model's context of 256" in line


def test_a_token_id_out_of_range(run, tmp_path):
    shutil.copytree(MODEL, tmp_path, dirs_exist_ok=True)
    fields = json.loads((MODEL / "tokenizer.json").read_text())
    fields["model"]["vocab"]["a"] = 500
    (tmp_path / "tokenizer.json").write_text(json.dumps(fields))
    assert "id 500 is outside" in last_line(run("generate", tmp_path, "-p", "a"))


@contextlib.contextmanager
def files_of_at_most(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_a_full_disk_leaves_the_old_checkpoint(command, floats, run, tmp_path):
    out = tmp_path / "out"
    assert run(command, floats, out, "--quant", QUICK)[0] == 0
    old = contents(out)
    with files_of_at_most(5000):
        result = run(command, floats, out, "--quant", QUICK)
    assert "File too large. Free some space" in last_line(result)
    assert contents(out) == old


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        (lambda *_: signal.raise_signal(signal.SIGINT), 130, "jquant: interrupted"),
        (lambda *_: bytes(2**62), 1, "jquant: error: out of memory"),
    ],
)
def test_ctrl_c_and_a_full_memory(fault, status, words, floats, run, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked.ChunkedReader, "each", fault)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    result = run("quantize", floats, tmp_path / "out", "--quant", QUICK)
    signal.signal(signal.SIGINT, usual)
    assert last_line(result, status).startswith(words)
    assert not (tmp_path / "out").exists()


def test_a_missing_file_is_named_in_words(run, tmp_path):
    line = last_line(run("generate", MODEL, "-p", "a", "--quant", tmp_path / "x.json"))
    assert line == f"jquant: error: {tmp_path / 'x.json'}: No such file or directory."


@pytest.mark.parametrize("command", ["quantize", "convert"])
@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("model", "./model/../model"),
        ("model", "link"),
        ("link", "model"),
        ("model/config.json", "model"),
        ("links", "model"),
        ("links/config.json", "links"),
        ("model", "notes"),
        ("model", "notes/todo.txt"),
        ("model", "."),
    ],
)
def test_the_source_and_other_folders_are_left_alone(
    command, source, out, run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(MODEL, tmp_path / "model")
    (tmp_path / "link").symlink_to(model)
    shutil.copytree(model, tmp_path / "links", copy_function=os.symlink)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("mine")
    before = contents(tmp_path)
    assert "left alone" in last_line(run(command, source, out))
    assert contents(tmp_path) == before


def test_names_stay_text_in_tables_errors_and_bars(run, tmp_path, capsys):
    jquant.save(tmp_path / "odd", {ODD: normal(2, 2)})
    assert SPELT in run("inspect", tmp_path / "odd")[1]
    assert SPELT in last_line(run("inspect", tmp_path / ODD))
    with pytest.raises(ValueError, match="inf") as error:
        jquant.quantize_tree({ODD: {"kernel": normal(32, 2) * float("inf")}}, "int8")
    assert str(error.value).startswith(SPELT)
    with contextlib.suppress(InterruptedError), showing_progress("") as advance:
        advance("[red]:smile:\x1b", 1, 2)
        raise InterruptedError
    assert r"[red]:smile:\x1b" in capsys.readouterr().err


def test_a_models_text_keeps_its_lines_and_loses_its_escape_codes(run, monkeypatch):
    monkeypatch.setattr(Decoding, "add", lambda *_: "a\n\t\x1b]0;b\x07")
    monkeypatch.setattr(Batch, "__iter__", lambda _: iter([{0: [0]}]))
    assert run("generate", MODEL, "-p", "a")[1] == "a\n\t\\x1b]0;b\\x07\n"


def test_names_stay_text_in_plots(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    results = [dict(name="_$\\oops$\x1b", bits=4, kl=0.1, layers={"$\\oops$\x07": 0.1})]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plots.draw(results, tmp_path / "plot.svg")
    for name in r"_$\oops$\x1b", r"$\oops$\x07":
        assert f">{name}</text>" in (tmp_path / "plot.svg").read_text()
