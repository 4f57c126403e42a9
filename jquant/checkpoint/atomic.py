"""Replaces a file or a folder whole, or not at all."""

import ctypes
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_CURRENT_FOLDER, _EXCHANGE = -100, 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Gives a path to fill, which takes the place of `target` if the block ends well."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    inside = target == Path.cwd()
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.saving-", dir=target.parent))
    try:
        yield (draft := scratch / "new")
        for path in [*draft.iterdir(), draft] if draft.is_dir() else [draft]:
            _sync(path)
        if not target.is_dir():
            os.replace(draft, target)
        elif not _exchange(draft, target):
            _swap_in_two_steps(draft, target, scratch / "old")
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


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two paths in one step, where the system and the file system can."""
    libc = ctypes.CDLL(None) if sys.platform in ("linux", "darwin") else None
    first, second = os.fsencode(a), os.fsencode(b)
    if libc is not None and hasattr(libc, "renameat2"):
        return libc.renameat2(_CURRENT_FOLDER, first, _CURRENT_FOLDER, second, _EXCHANGE) == 0
    if libc is not None and hasattr(libc, "renamex_np"):
        return libc.renamex_np(first, second, _EXCHANGE) == 0
    return False


def _swap_in_two_steps(draft: Path, target: Path, aside: Path) -> None:
    """A kill between the steps leaves both checkpoints whole, in the scratch folder."""
    try:
        os.rename(target, aside)
        os.rename(draft, target)
    finally:
        if not target.exists():
            os.rename(aside, target)


def _sync(path: Path) -> None:
    if os.name == "posix" and not path.is_symlink():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
