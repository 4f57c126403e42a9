"""Keeps compiled programs between runs, in JAX's persistent cache."""

import contextlib
import glob
import os
import re
import warnings
from pathlib import Path

_FAILURE = "Error (reading|writing) persistent compilation cache entry for '(.*?)': (.*)"


def enable() -> None:
    """Unless the user has set the cache up, or its folder cannot be made."""
    import jax

    from jquant.utils.system import cache_folder

    warnings.filterwarnings("always", _FAILURE)  # Each must reach `repair`.
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    try:
        folder = cache_folder()
    except (OSError, RuntimeError):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def repair(warning: str) -> str | None:
    """If the warning is JAX's about an entry, removes that entry, and gives what to say instead.

    JAX writes an entry in place, and never replaces one. So one that a full disk or a kill cut
    short would fail in every later run. The warning names only the function, whose entries all go.
    """
    if not (failure := re.match(_FAILURE, warning, re.DOTALL)):
        return None
    import jax

    action, function, cause = failure.groups()
    folder = Path(jax.config.values["jax_compilation_cache_dir"])
    for entry in folder.glob(f"{glob.escape(function)}-*"):
        with contextlib.suppress(OSError):
            entry.unlink()
    if action == "reading":
        return f"A damaged entry in {folder} is compiled again."
    return f"Compiled programs cannot be kept in {folder}, so each run compiles them ({cause})."
