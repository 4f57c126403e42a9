"""The direction of imports, and which modules need no JAX, as docs/architecture.md gives them."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
WITHOUT_JAX = ["formats", "scheme", "spec", "layout", "activations", "config", "checkpoint", "cli"]
WITHOUT_JAX += ["interop", "cpu.describe", "cpu.library", "models.hub"]
# These give a QuantArray, or export a model.
WITH_JAX = {"interop.deepspeed", "interop.paddle", "interop.gguf.writer", "interop.hf.writer"}


def modules_in(package):
    files = sorted((ROOT / package).rglob("*.py"))
    names = (".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files)
    return dict(zip((name.removesuffix(".__init__") for name in names), files, strict=True))


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(module, parts):
    return any(f"{module}.".startswith(f"{part}.") for part in parts)


def loaded_by(code):
    program = f"{code}\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


@pytest.mark.parametrize(
    ("package", "barred"),
    [
        ("pallas_kernels", ["jquant", "torch_bridge", "torch", "flax"]),
        ("jquant", ["torch_bridge", "torch", "transformers"]),
        ("torch_bridge", ["pallas_kernels"]),
    ],
)
def test_imports_run_one_way(package, barred):
    barred = [*barred, "tests", "benchmarks", "jax._src"]
    found = [(name, i) for name, file in modules_in(package).items() for i in imports_of(file)]
    assert found
    assert [(name, imported) for name, imported in found if within(imported, barred)] == []


def test_files_configs_and_the_command_line_need_no_jax():
    parts = [f"jquant.{part}" for part in WITHOUT_JAX]
    names = {name for name in modules_in("jquant") if within(name, parts)}
    names -= {f"jquant.{name}" for name in WITH_JAX}
    loaded = loaded_by(f"import {', '.join(names)}; jquant.FORMATS, jquant.QuantConfig")
    assert "jquant.checkpoint.hf.gptq" in loaded
    assert not loaded & {"jax", "flax", "torch"}


def test_the_whole_public_api_needs_no_torch():
    loaded = loaded_by("import jquant; [getattr(jquant, name) for name in jquant.__all__]")
    assert "jax" in loaded
    assert "torch" not in loaded
