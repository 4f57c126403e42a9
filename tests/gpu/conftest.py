import itertools
import os

import jax
import pytest

from jquant.array.ops.gpu import support
from tests.gpu import interpreter


def pytest_configure(config):
    config.addinivalue_line("markers", "kernels: needs a jax that can trace the GPU kernels")
    config.addinivalue_line("markers", "compiler: needs CUDA's compiler as well")
    config.addinivalue_line("markers", "on_jax(which): slow, so left to the oldest or the newest")


def pytest_collection_modifyitems(items):
    """The two releases of jax take turns at a kernel test's cases, as each takes seconds."""
    slow = [item for item in items if item.path.stem in ("test_compiled", "test_interpreted")]
    cases = [i for i in slow if hasattr(i, "callspec") and not i.get_closest_marker("on_jax")]
    for item, which in zip(cases, itertools.cycle(["oldest", "newest"])):
        item.add_marker(pytest.mark.on_jax(which))


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"kernels", "compiler"} and support.unavailable():
        pytest.skip(f"jax {jax.__version__} has no GPU kernels; run `make test-gpu`")
    which = not os.getenv("JQUANT_EVERY_CASE") and item.get_closest_marker("on_jax")
    if which and (which.args == ("oldest",)) != (jax.__version_info__ < (0, 12)):
        pytest.skip(f"`make test-gpu` runs this on the {which.args[0]} jax")
    if "compiler" in marks:
        from tests.gpu.compiler import TOOLS

        if not (TOOLS / "nvdisasm").exists():
            pytest.skip("CUDA's compiler is not installed; run `make test-gpu`")


@pytest.fixture
def as_a_card():
    with interpreter.as_a_card() as traced:
        yield traced


@pytest.fixture(autouse=True)
def _no_races(capsys):
    """Before jax 0.12, the interpreter only prints a race."""
    yield
    assert "RACE DETECTED" not in capsys.readouterr().out
