"""`help(name)` is enough to call each name of api.txt, and `--help` to run each command."""

import doctest
import functools
import importlib
import inspect
import re
from pathlib import Path

import click
import jax
import jax.numpy as jnp
import pytest
import torch

import jquant
import torch_bridge
from jquant.cli import commands
from jquant.models.generation.chat import Chat
from jquant.models.language_model import LanguageModel
from jquant.models.network.cache import Cache
from tests.tiny_models import letter_tokenizer, save_tiny

ROOT = Path(__file__).parents[1]
# What an example may use without importing it, and the folder of a model that it may open.
IMPORTS = dict(jax=jax, jnp=jnp, jquant=jquant, torch=torch, torch_bridge=torch_bridge)
RESULTS = {"lm": LanguageModel, "chat": Chat, "cache": Cache}
TINY_MODEL = "tiny-llama"
NEED_EXAMPLES = """
    jquant.quantize jquant.dequantize jquant.matmul jquant.take jquant.Scheme jquant.QuantConfig
    jquant.quantize_tree jquant.QuantDense jquant.linen.quantize_model jquant.nnx.quantize_model
    jquant.save jquant.load jquant.summary jquant.concatenate jquant.split jquant.shard
    jquant.load_model lm.generate jquant.serving.export jquant.training.moq
    jquant.training.init_adapters jquant.training.with_adapters jquant.training.merge_adapters
    torch_bridge.quantize_model torch_bridge.to_torch torch_bridge.to_jax torch_bridge.to_flax
    torch_bridge.from_flax torch_bridge.load_model
"""


def public_arguments():
    """Each name of api.txt, with the arguments that it promises."""
    found = {}
    for line in (ROOT / "tests" / "api.txt").read_text().splitlines():
        name, _, signature = line.partition("(")
        # A mapping cannot have a docstring of its own.
        if not line.startswith("$") and name != "jquant.FORMATS":
            found[name] = re.findall(r"(?:^|, )(\*{0,2}[a-z]\w*)", signature)
    return found


ARGUMENTS = public_arguments()


def resolve(name):
    parent, _, last = name.rpartition(".")
    if not parent:
        return RESULTS.get(name) or importlib.import_module(name)
    found = getattr(owner := resolve(parent), last, None)
    return found if found or inspect.isclass(owner) else importlib.import_module(name)


def own_docstring(thing):
    """Not a base class's, and not the signature that a dataclass or a named tuple makes up."""
    doc = inspect.cleandoc(thing.__doc__ or "")
    return "" if inspect.isclass(thing) and doc.startswith(f"{thing.__name__}(") else doc


def section(doc, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", doc, re.MULTILINE)
    return found[1] if found else ""


def entries(doc):
    """The names that start an entry of Args or Attributes. Several may share one."""
    text = section(doc, "Args") + "\n" + section(doc, "Attributes")
    heads = re.findall(r"^    ([\w*]+(?:, [\w*]+)*): \S", text, re.MULTILINE)
    return {name for head in heads for name in head.split(", ")}


def gaps(thing, arguments):
    """What the docstring lacks. With no arguments, one line may say what the result is."""
    if not (doc := own_docstring(thing)):
        return ["a docstring"]
    missing = [name for name in arguments if name not in entries(doc)]
    if inspect.isroutine(thing) and (arguments or "\n" in doc):
        returns = inspect.signature(thing).return_annotation not in (None, "None")
        missing += ["Returns"] * (returns and not section(doc, "Returns"))
    return missing


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_public_name_documents_its_arguments_and_result(name):
    parent, _, last = name.rpartition(".")
    if last in getattr(resolve(parent), "_fields", ()) or resolve(name) is None:  # An instance's.
        assert gaps(resolve(parent), [last]) == []
    else:
        assert gaps(resolve(name), ARGUMENTS[name]) == []


def examples():
    """The docstrings that have any, each under the first of its names."""
    names = {own_docstring(resolve(name)): name for name in reversed(ARGUMENTS)}
    return {name: doc for doc, name in reversed(names.items()) if ">>>" in doc}


EXAMPLES = examples()


def failures(doc, name="example"):
    test = doctest.DocTestParser().get_doctest(doc, dict(IMPORTS), name, None, 0)
    report = [f"Skipped: {e.source}" for e in test.examples if e.options.get(doctest.SKIP)]
    doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    return "".join(report)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a model whose block is all 64 x 64, as the other examples are, to compile less."""
    folder = tmp_path_factory.mktemp("examples")
    sizes = dict(num_hidden_layers=1, intermediate_size=64, num_key_value_heads=4)
    save_tiny(folder / TINY_MODEL, **sizes)
    letter_tokenizer().save(str(folder / TINY_MODEL / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_what_it_shows(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    if report := failures(EXAMPLES[name], name):
        pytest.fail(report, pytrace=False)


def test_the_main_names_have_examples():
    assert [name for name in NEED_EXAMPLES.split() if name not in EXAMPLES] == []


def test_no_example_is_out_of_reach():
    """One in a private docstring would never run."""
    files = [*ROOT.glob("jquant/**/*.py"), *ROOT.glob("torch_bridge/**/*.py")]
    count = functools.partial(re.findall, r"(?m)^ *>>> ")
    written = [line for file in files for line in count(file.read_text(encoding="utf-8"))]
    assert len(written) == len(count("\n".join(EXAMPLES.values())))


def unexplained(command):
    """Options that have no help, and arguments that the command's own help does not name."""
    words = re.findall(r"\w+", command.help or "")
    return [
        each.name
        for each in command.params
        if not (each.help if isinstance(each, click.Option) else each.human_readable_name in words)
    ]


@pytest.mark.parametrize("command", [commands, *commands.commands.values()], ids=lambda c: c.name)
def test_a_command_explains_its_flags_and_arguments(command):
    assert command.help
    assert unexplained(command) == []


def test_gaps_in_a_docstring_are_found():
    def bare(x) -> int: ...

    def partial(x, y, **options) -> int:
        """Only mentions y.

        Args:
            x: Is added to
                y: which this line does not explain.
        """

    assert gaps(bare, ["x"]) == ["a docstring"]
    assert gaps(type("Heir", (jquant.Scheme,), {}), []) == ["a docstring"]
    assert gaps(partial, ["x", "y", "**options"]) == ["y", "**options", "Returns"]


@pytest.mark.parametrize("doc", [">>> 1 + 1\n3", ">>> missing", ">>> 1  # doctest: +SKIP\n1"])
def test_an_example_that_is_wrong_or_skipped_is_found(doc):
    assert failures(doc)


def test_a_flag_or_an_argument_without_help_is_found():
    params = [click.Argument(["out"]), click.Option(["--bare"]), click.Option(["--ok"], help="Ok.")]
    assert unexplained(click.Command("run", params=params, help="Its OUTPUT.")) == ["out", "bare"]
