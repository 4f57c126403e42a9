"""Finds and sets up the compiled core. NumPy only, as torch calls it too."""

import ctypes
import functools
import importlib.metadata
import itertools
import os
from pathlib import Path

from jquant.utils.errors import check_choice
from jquant.utils.system import thread_count

ABI = 3  # JQ_ABI in core/jquant.h.
_FILE = "jquant/cpu/libjquant.so"
_ISAS = ("avx512", "avx512bw", "avxvnni", "avx2", "neon", "portable")
_REBUILD = "install a C++17 compiler, then install jquant again"


def unsupported_reason() -> str | None:
    """Why the core cannot be used, or None if it can."""
    core = _open()
    return core if isinstance(core, str) else None


def core() -> ctypes.CDLL:
    library = _open()
    if isinstance(library, str):
        raise ValueError(library)
    return library


def instruction_sets() -> list[str]:
    """The paths that this CPU can run, best first."""
    return _instruction_sets(core())


def instruction_set() -> str:
    """The path that runs: the best one, unless JQUANT_CPU names another."""
    return _chosen_instruction_set(core())


@functools.cache
def _open() -> ctypes.CDLL | str:
    path = _find()
    if path is None:
        return f"jquant was installed without its CPU kernels; {_REBUILD}"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"jquant's CPU kernels do not load ({error}); {_REBUILD}"
    if library.jq_abi() != ABI:
        return f"{path} was built from another version of jquant; {_REBUILD}"
    for function in library.jq_isa, library.jq_use_isa, library.jq_matmul:
        function.restype = ctypes.c_char_p
    library.jq_use_isa(_chosen_instruction_set(library).encode())
    library.jq_use_threads(thread_count())
    return library


def _find() -> Path | None:
    """Looks beside the source, and then where an editable install puts what it builds."""
    installs = importlib.metadata.distributions(name="jquant")
    paths = itertools.chain(
        [Path(__file__).parents[2] / _FILE],
        (Path(str(install.locate_file(_FILE))) for install in installs),
    )
    return next((path for path in paths if path.exists()), None)


def _instruction_sets(library: ctypes.CDLL) -> list[str]:
    names = itertools.takewhile(bool, map(library.jq_isa, itertools.count()))
    return [name.decode() for name in names]


def _chosen_instruction_set(library: ctypes.CDLL) -> str:
    available = _instruction_sets(library)
    name = os.environ.get("JQUANT_CPU", "").strip().lower() or available[0]
    check_choice("JQUANT_CPU", name, _ISAS)
    if name not in available:
        raise ValueError(f"JQUANT_CPU is {name!r}, but this CPU runs only {', '.join(available)}.")
    return name
