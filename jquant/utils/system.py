"""What this process may use: cores, and a folder for its caches."""

import os
from pathlib import Path

import joblib


def thread_count() -> int:
    """JQUANT_NUM_THREADS, or else the cores that this process's affinity and container allow."""
    if not (setting := os.environ.get("JQUANT_NUM_THREADS", "").strip()):
        return joblib.cpu_count()
    if not (setting.isdecimal() and 1 <= int(setting) <= 1024):
        raise ValueError(f"JQUANT_NUM_THREADS is {setting!r}; set it to a count from 1 to 1024.")
    return int(setting)


def cache_folder() -> Path:
    """On a disk, which the folder for temporary files often is not."""
    import platformdirs  # Optional for `gpu_check`, which runs from a checkout with no install.

    return platformdirs.user_cache_path("jquant", appauthor=False, ensure_exists=True)
