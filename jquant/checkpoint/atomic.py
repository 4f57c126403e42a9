"""Replaces a file or a folder whole, or not at all."""

import ctypes
import errno
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jquant.checkpoint import changes

_CURRENT_FOLDER, _EXCHANGE = -100, 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(target: Path, salvage: Callable[[Path, Path], None] | None = None) -> Iterator[Path]:
    """Gives a path to fill, which takes the place of `target` if the block ends well.

    `salvage` gets a folder that was replaced, and the new one, before the former is deleted.
    """
    target = real_path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    inside = target == Path.cwd()
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name:.50}.saving-", dir=target.parent))
    try:
        yield (draft := scratch / "new")
        changes.check()  # What was read from a source that changed meanwhile is a mix.
        for path in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
            _sync(path)
        if not target.is_dir():
            os.replace(draft, target)
        else:
            old = draft if _exchange(draft, target) else _swap_in_two_steps(draft, target)
            if salvage is not None:
                salvage(old, target)
        _sync(target.parent)
        if inside:
            os.chdir(target)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        cause = f"{os.strerror(error.errno)}. Free some space, or choose another disk"
        raise OSError(f"Cannot write {target}: {cause}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def real_path(path: Path) -> Path:
    """Where a path's links lead, whether or not anything is there yet."""
    real = Path(os.path.realpath(path))
    if loop := next((each for each in (real, *real.parents) if each.is_symlink()), None):
        raise OSError(f"{loop} is a link that leads back to itself. Remove it, or go elsewhere.")
    return real


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two paths in one step, where the system and the file system can."""
    libc = ctypes.CDLL(None) if sys.platform in ("linux", "darwin") else None
    first, second = os.fsencode(a), os.fsencode(b)
    if libc is not None and hasattr(libc, "renameat2"):
        return libc.renameat2(_CURRENT_FOLDER, first, _CURRENT_FOLDER, second, _EXCHANGE) == 0
    if libc is not None and hasattr(libc, "renamex_np"):
        return libc.renamex_np(first, second, _EXCHANGE) == 0
    return False


def _swap_in_two_steps(draft: Path, target: Path) -> Path:
    """Gives the old folder. A kill between the steps leaves both whole, in the scratch folder."""
    aside = draft.with_name("old")
    try:
        os.rename(target, aside)
        os.rename(draft, target)
    finally:
        if not target.exists():
            os.rename(aside, target)
    return aside


def _sync(path: Path) -> None:
    """Opening a pipe would hang, and a file with other links is an old one that was kept."""
    status = path.lstat()
    is_new = stat.S_ISDIR(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink == 1)
    if os.name == "posix" and is_new:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
