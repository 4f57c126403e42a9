"""Notices a checkpoint that is replaced while it is read, which would give a mix of two."""

import contextvars
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISDIR
from typing import NamedTuple

from jquant.checkpoint.companions import COMPANIONS, CONFIG
from jquant.checkpoint.gguf.container import SPLIT
from jquant.checkpoint.safetensors_files import SINGLE

_WEIGHTS = "*.safetensors*", "*.gguf", "pytorch_model*"


class Snapshot(NamedTuple):
    """What tells each of a checkpoint's files from any later one of its name."""

    path: Path
    stamps: dict[Path, tuple[int, ...] | None]

    def check(self) -> None:
        for file, stamp in self.stamps.items():
            if _stamp(file) != stamp:
                raise ValueError(
                    f"{self.path} changed while it was being read ({file.name} did). Try again, "
                    "once its writer is done."
                ) from None


_reading: contextvars.ContextVar[tuple[Snapshot, ...]]
_reading = contextvars.ContextVar("reading", default=())


def snapshot(source: str | os.PathLike[str]) -> Snapshot:
    """A name on the Hub has no files here; those that it is fetched to never change."""
    path = Path(source).expanduser()
    folder = path if path.is_dir() else path.parent
    files = [path, *_weights(path)]
    files += [folder / name for name in (CONFIG, *COMPANIONS) if path.exists()]
    return Snapshot(path, {file: _stamp(file) for file in files})


@contextmanager
def unchanged(source: str | os.PathLike[str]) -> Iterator[None]:
    """Raises at the block's end if the checkpoint has changed, in place of any other error."""
    token = _reading.set((*_reading.get(), before := snapshot(source)))
    try:
        yield
    except Exception:
        before.check()
        raise
    finally:
        _reading.reset(token)
    before.check()


def check() -> None:
    """Raises now, as the `unchanged` blocks around the caller would at their ends."""
    for before in _reading.get():
        before.check()


def _weights(path: Path) -> list[Path]:
    """Other files may change, such as a log, or a later step's checkpoint beside this one."""
    if (path / SINGLE).exists():
        return [path / SINGLE]
    if path.is_dir():
        return sorted(file for pattern in _WEIGHTS for file in path.glob(pattern))
    parts = path.parent.glob("*.gguf") if SPLIT.search(path.name) else ()
    return sorted(file for file in parts if SPLIT.sub("", file.name) == SPLIT.sub("", path.name))


def _stamp(file: Path) -> tuple[int, ...] | None:
    """A copy can keep a file's size and `mtime`, but not its `ctime`."""
    try:
        s = file.stat()
    except OSError:
        return None
    return (
        (s.st_ino,) if S_ISDIR(s.st_mode) else (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)
    )
