import gc

import hypothesis
import pytest

from jquant.cli import compile_cache, main
from jquant.cpu import library
from jquant.utils.errors import notice_once

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--xla", choices=["quick", "optimized"], help="Runs one pass of `make test`.")


def pytest_collection_modifyitems(config, items):
    """Real models are quicker with XLA's defaults, as are the tests that are marked so."""
    if which := config.getoption("--xla"):
        marks = [{mark.name for mark in item.iter_markers()} for item in items]
        passes = ["optimized" if names & {"hub", "optimized"} else "quick" for names in marks]
        items[:] = [item for item, own in zip(items, passes, strict=True) if own == which]


def pytest_collection_finish():
    """What is imported lasts, so a collection need not scan it."""
    gc.freeze()


@pytest.fixture
def as_a_user(monkeypatch):
    """For a process whose memory is judged: it starts without the Makefile's ways to be quick."""
    for name in "LD_PRELOAD", "PYTHONPATH":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def _fresh_notices():
    notice_once.cache_clear()


@pytest.fixture
def each_instruction_set():
    """Switches the core to each path that this CPU has, in turn. Compiled programs are reused."""
    if reason := library.unsupported_reason():
        pytest.skip(reason)

    def switch():
        for name in library.instruction_sets():
            assert library.core().jq_use_isa(name.encode()) is None
            yield name

    yield switch
    library.core().jq_use_isa(library.instruction_set().encode())


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command line, and gives its exit code, its stdout and its stderr."""
    monkeypatch.setattr(compile_cache, "enable", lambda: None)

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, args)))
        return stop.value.code, *capsys.readouterr()

    return run
