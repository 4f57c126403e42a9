"""What this process may use: cores, and a folder for its caches; and what it has used."""

import os
import re
import sys
from pathlib import Path

import joblib


def thread_count() -> int:
    """JQUANT_NUM_THREADS, or else the cores that this process's affinity and container allow."""
    if not (setting := os.environ.get("JQUANT_NUM_THREADS", "").strip()):
        return joblib.cpu_count()
    if not (setting.isdecimal() and 1 <= int(setting) <= 1024):
        raise ValueError(f"JQUANT_NUM_THREADS is {setting!r}; set it to a count from 1 to 1024.")
    return int(setting)


def peak_memory() -> int | None:
    """The most bytes that this program has held; None where the system does not say.

    On Linux `ru_maxrss` will not do: it starts at the size of the process that launched this one.
    """
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    status = Path("/proc/self/status")
    found = re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


def cache_folder() -> Path:
    """On a disk, which the folder for temporary files often is not."""
    import platformdirs  # Optional for `gpu_check`, which runs from a checkout with no install.

    return platformdirs.user_cache_path("jquant", appauthor=False, ensure_exists=True)
