"""The files in locks/ against pyproject.toml. `make lock` mends a failure here."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
RUNTIME = PROJECT["project"]["dependencies"]
PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.15"]


def groups(*names):
    for entry in (entry for name in names for entry in PROJECT["dependency-groups"][name]):
        yield from groups(entry["include-group"]) if isinstance(entry, dict) else [entry]


WANTED = {
    "main": [*RUNTIME, *groups("installers", "test", "lint", "docs")],
    "build": [*PROJECT["build-system"]["requires"], *groups("build")],
    "gpu-oldest": [*RUNTIME, *groups("gpu-oldest")],
    "gpu-newest": [*RUNTIME, *groups("gpu-newest")],
}


def lines_of(lock):
    lines = (ROOT / "locks" / f"{lock}.txt").read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


def on(python, lines):
    """The name and the versions of each requirement that applies to that Python."""
    environment = {"python_version": python, "python_full_version": f"{python}.0"}
    for each in map(Requirement, lines):
        if each.marker is None or each.marker.evaluate(environment):
            yield canonicalize_name(each.name), each.specifier


def pins(lock, python):
    return {name: str(pin).removeprefix("==") for name, pin in on(python, lines_of(lock))}


@pytest.mark.parametrize("lock", WANTED)
def test_every_requirement_has_a_pin_that_fits(lock):
    for python in PYTHONS[1:] if lock.startswith("gpu") else PYTHONS:
        pinned = pins(lock, python)
        for name, versions in on(python, WANTED[lock]):
            assert pinned[name] in versions, f"{name} on Python {python}"


@pytest.mark.parametrize("lock", WANTED)
def test_a_lock_names_no_index_path_or_local_build(lock):
    pin = r"[\w-]+==[\d.]+(\.post\d+)?( ; .+)?"
    assert [line for line in lines_of(lock) if not re.fullmatch(pin, line)] == []


@pytest.mark.parametrize("lock", ["gpu-oldest", "gpu-newest"])
def test_the_cuda_plugin_is_that_of_jax(lock):
    pinned = pins(lock, "3.12")
    assert pinned["jax-cuda13-plugin"] == pinned["jax"]
