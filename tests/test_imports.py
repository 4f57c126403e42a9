"""What import-linter cannot see: where an import stands, what it loads, and the old paths."""

import ast
import importlib
import operator
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import jquant
import torch_bridge

ROOT = Path(__file__).parents[1]
PACKAGES = "jquant", "pallas_kernels", "torch_bridge"
WITHOUT_JAX = ["architectures", "checkpoint", "cli", "config", "cpu", "formats", "utils"]
# Who may import what of ours inside a function. Each puts off JAX, or the GPU kernels.
DEFERRED = {
    "jquant.cli": ["jquant"],
    "jquant.array.ops.gpu": ["jquant.array.ops.gpu", "pallas_kernels"],
    "torch_bridge": [f"torch_bridge.jax_{name}" for name in ("arrays", "calibration", "models")],
}


def modules_in(package):
    files = sorted((ROOT / package).rglob("*.py"))
    names = (".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files)
    return dict(zip((name.removesuffix(".__init__") for name in names), files, strict=True))


def sources():
    files = {name: file for package in PACKAGES for name, file in modules_in(package).items()}
    return {name: ast.parse(file.read_text()) for name, file in files.items()}


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(module, parts):
    return any(f"{module}.".startswith(f"{part}.") for part in parts)


def loaded_by(code):
    program = f"{code}\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_no_private_part_of_jax_is_imported():
    found = {imported for tree in sources().values() for imported in imports_of(tree)}
    assert "jax.numpy" in found
    assert not [imported for imported in found if within(imported, ["jax._src"])]


def test_no_import_hides_in_a_function():
    deferred = [
        (name, imported)
        for name, tree in sources().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        for imported in imports_of(node)
        if within(imported, PACKAGES)
    ]
    assert deferred
    for name, imported in deferred:
        allowed = [
            part for home, parts in DEFERRED.items() if within(name, [home]) for part in parts
        ]
        assert within(imported, allowed), f"{name} imports {imported} inside a function"


@pytest.mark.parametrize("package", [jquant, torch_bridge])
def test_every_old_path_leads_to_a_module(package):
    modules = modules_in(package.__name__)
    for old, new in package._MOVED.items():
        assert f"{package.__name__}.{new}" in modules
        assert f"{package.__name__}.{old}" not in modules
        module = importlib.import_module(f"{package.__name__}.{old}")
        assert new in module.__doc__
        assert operator.attrgetter(old)(package) is module


def test_a_warning_filter_may_name_the_old_path_and_loads_no_jax():
    code = "from jquant.errors import *; import jquant"
    assert "jax" not in loaded_by(f"{code}; assert FallbackWarning is jquant.FallbackWarning")


def test_files_configs_and_the_command_line_need_no_jax():
    parts = [f"jquant.{part}" for part in WITHOUT_JAX]
    names = {name for name in modules_in("jquant") if within(name, parts)}
    loaded = loaded_by(f"import {', '.join(names)}; jquant.FORMATS, jquant.QuantConfig")
    assert "jquant.checkpoint.hf.gptq" in loaded
    assert not loaded & {"jax", "flax", "torch"}


def test_the_whole_public_api_needs_no_torch():
    loaded = loaded_by("import jquant; [getattr(jquant, name) for name in jquant.__all__]")
    assert "jax" in loaded
    assert "torch" not in loaded


def test_what_the_benchmarks_import_exists():
    """Even in the parts that need a card or a peer, which CI does not run."""
    trees = [ast.parse(file.read_text()) for file in modules_in("benchmarks").values()]
    names = {name for tree in trees for name in imports_of(tree) if within(name, ["jquant"])}
    assert names
    for name in names:
        if not within(name, ["jquant.array.ops.gpu.kernel"]):  # It needs a newer JAX.
            pkgutil.resolve_name(name)
