import os
import subprocess
import sys

import pytest

from jquant.utils import system

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="affinity and XDG are Linux's")


def test_threads_follow_the_affinity_unless_they_are_set(monkeypatch):
    monkeypatch.delenv("JQUANT_NUM_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert system.thread_count() == 1
        monkeypatch.setenv("JQUANT_NUM_THREADS", " 3\n")
        assert system.thread_count() == 3
    finally:
        os.sched_setaffinity(0, allowed)


def test_the_cache_folder_is_made_where_it_has_always_been(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert system.cache_folder() == tmp_path / ".cache" / "jquant"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert system.cache_folder() == tmp_path / "other" / "jquant"
    assert (tmp_path / "other" / "jquant").is_dir()


def test_peak_memory_is_the_programs_own_and_not_its_parents(as_a_user):
    ballast = b"a" * (300 << 20)
    code = "from jquant.utils import system; len(b'a' * (100 << 20)); print(system.peak_memory())"
    peak = int(subprocess.check_output([sys.executable, "-c", code]))
    assert 100 << 20 < peak < len(ballast)
