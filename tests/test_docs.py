"""Runs the examples, and the code in the README and the docs."""

import inspect
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
import transformers

import jquant
from jquant.cli import commands
from tests.test_docstrings import ARGUMENTS, resolve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# test_chat.py runs the speculative one, on tiny models.
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.name != "speculative.py"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def case(path, code):
    marks = [pytest.mark.hub] if re.search("HuggingFaceTB/|sentence-transformers/", code) else []
    return pytest.param(path, marks=marks, id=path.name)


@pytest.fixture(scope="session")
def short_model(tmp_path_factory):
    """Two blocks of the model that the pages name. Other tests judge the answers of all thirty."""
    folder = tmp_path_factory.mktemp("short")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(MODEL, num_hidden_layers=2).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


@pytest.fixture
def workspace(request, tmp_path, monkeypatch):
    """A folder of the model's name comes before the Hub."""
    monkeypatch.chdir(tmp_path)
    if request.node.get_closest_marker("hub"):
        Path(MODEL).parent.mkdir()
        Path(MODEL).symlink_to(request.getfixturevalue("short_model"))


@pytest.mark.parametrize(
    "page", [case(p, code) for p in PAGES if (code := "".join(blocks(p, "python")))]
)
def test_a_pages_python_runs_from_top_to_bottom(page, workspace):
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("example", [case(path, path.read_text()) for path in EXAMPLES])
def test_an_example_runs(example, workspace, monkeypatch, capsys):
    quick = ["--quick"] if '"--quick"' in example.read_text() else []
    monkeypatch.setattr("sys.argv", [example.name, *quick])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def test_the_commands_shown_are_valid():
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
    shown = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("jquant ")]
    assert shown
    for name, *args in shown:
        commands.commands[name].make_context(name, args)


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = list(map(resolve, re.findall(r"(?m)^::: (\w+\..*)", pages)))
    # A member comes with its class.
    owners = (name.rpartition(".")[0] for name in ARGUMENTS)
    needed = [
        o if inspect.isclass(resolve(o)) else n for o, n in zip(owners, ARGUMENTS, strict=True)
    ]
    assert [name for name in needed if not any(resolve(name) is each for each in listed)] == []


def test_every_format_is_documented():
    page = (ROOT / "docs" / "formats.md").read_text()
    assert [name for name in jquant.FORMATS if f"`{name}`" not in page] == []


def test_the_picture_of_the_layers_is_the_one_that_lint_checks():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    (layers,) = (c["layers"] for c in contracts["contracts"] if c.get("containers") == ["jquant"])
    (picture,) = blocks(ROOT / "docs" / "architecture.md", "text")
    rows = [re.findall(r"\s(\w+)(?:/|\.py)\s", line) for line in picture.splitlines()]
    assert [" | ".join(row) for row in rows if row] == layers
