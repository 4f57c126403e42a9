"""Tells a process that it was forked after JAX started, as JAX then waits for ever.

A fork copies JAX's runtime but none of its threads, and nothing starts them again.
"""

import os
import sys
import threading
from pathlib import Path


def check_not_forked() -> None:
    """Raises where JAX would hang. It goes before the first thing that an entry point computes."""
    if _inherited:
        raise ValueError(
            "This process was forked after JAX had started, and JAX would hang in it. Start it by "
            "multiprocessing.get_context('spawn'), or a DataLoader's multiprocessing_context="
            "'spawn'; or fork before JAX's first use. Packed torch layers do run after a fork."
        )


def _jax_has_started() -> bool:
    """JAX's one public sign of it, short of starting it, is that this setting has become fixed."""
    if (config := getattr(sys.modules.get("jax"), "config", None)) is None:
        return False
    count = config.jax_num_cpu_devices
    try:
        config.update("jax_num_cpu_devices", count - 1)
    except RuntimeError:
        return True
    config.update("jax_num_cpu_devices", count)
    return False


def _has_only_python_threads() -> bool:
    """Only Linux says, and only there is forking the default."""
    return len(list(Path("/proc/self/task").glob("*"))) == threading.active_count()


def _before_fork() -> None:
    # Asked in the parent, since JAX takes a lock to answer, which a child might find held.
    global _started
    _started = _jax_has_started()


def _in_child() -> None:
    global _inherited
    _inherited = _started


# A child may be the first to import this module, and then no hook has seen the fork.
_inherited = _started = _has_only_python_threads() and _jax_has_started()
os.register_at_fork(before=_before_fork, after_in_child=_in_child)
