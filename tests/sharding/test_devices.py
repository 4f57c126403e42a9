"""JAX fixes the number of devices at start-up, so the `check_*.py` files run in a process."""

import subprocess
import sys
from pathlib import Path

import pytest

from jquant.cpu import library
from tests.sharding.helpers import environment


@pytest.mark.skipif(
    library.unsupported_reason() is not None, reason=str(library.unsupported_reason())
)
def test_on_eight_devices():
    files = sorted(Path(__file__).parent.glob("check_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    subprocess.run(command, env=environment(devices=8), check=True)
