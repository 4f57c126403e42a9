"""Two real processes, over loopback. host.py is their program."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jquant
from jquant.checkpoint import safetensors_files
from tests.reference import relative_error
from tests.sharding.helpers import IDS, LLAMA, environment, pack_model, saved, share


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_hosts(folder):
    """Each process's exit status, and all that it printed."""
    command = [sys.executable, "-m", "tests.sharding.host", str(free_port()), folder]
    options = dict(
        env=environment(devices=1), cwd=Path(__file__).parents[2], stderr=subprocess.STDOUT
    )
    logs = [folder / f"log-{number}" for number in range(2)]
    with logs[0].open("w") as first, logs[1].open("w") as second:
        hosts = [
            subprocess.Popen([*command, str(n)], stdout=log, **options)
            for n, log in enumerate([first, second])
        ]
    try:
        return [
            (host.wait(timeout=900), log.read_text()) for host, log in zip(hosts, logs, strict=True)
        ]
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="gloo's use of loopback is known only on Linux")
def test_two_processes_share_a_model_until_one_dies(tmp_path):
    one = jquant.load_model(pack_model(tmp_path / "packed", LLAMA), precision="exact")
    (status, log), (killed, other_log) = run_hosts(tmp_path)
    assert killed == -signal.SIGKILL, other_log

    results = [np.load(tmp_path / f"results-{number}.npz") for number in range(2)]
    for result in results:
        assert relative_error(result["logits"], one.logits(IDS)) < 5e-6
        assert result["held"] < 0.52 * share(one.params)
        assert result["read"] < 0.52 * share(one.params)
    np.testing.assert_array_equal(results[0]["sampled"], results[1]["sampled"])

    assert "is not a jquant checkpoint" in log
    assert "Refused: Process 0 could not write" in other_log

    assert status != 0
    assert "ConnectionError: Process 0 has lost touch" in log
    assert saved(tmp_path / "saved") == saved(tmp_path / "packed")
    assert not list(tmp_path.glob(".saved*"))


@pytest.mark.parametrize("box", [(), np.s_[1:3,], np.s_[:, 2:4], np.s_[1:2, :, 3:], np.s_[:, 0:0]])
def test_a_box_of_a_tensor_is_read_alone(box, tmp_path):
    array = np.arange(120, dtype=np.float16).reshape(4, 5, 6)
    safetensors_files.write_file(tmp_path / "file", {"first": array[0], "second": array}, {})
    np.testing.assert_array_equal(
        safetensors_files.scan(tmp_path / "file")[0]["second"].read(box), array[box]
    )
