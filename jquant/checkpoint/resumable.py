"""Keeps the finished shards of a long job beside its destination, so that it can be taken up."""

import os
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from jquant.checkpoint import atomic, safetensors_files
from jquant.checkpoint.verify import verify_shard
from jquant.checkpoint.writer import write_shard
from jquant.formats.plain import Tensor

_JOB = "job.txt"


@contextmanager
def workplace(target: Path, job: str) -> Iterator[Path]:
    """A folder for shards. It holds those of an earlier run only if that had the same `job`.

    It outlives a kill, Ctrl-C or a full disk, but not success or bad input.
    """
    target = atomic.real_path(target.expanduser())
    folder = target.with_name(f".{target.name}.unfinished")
    folder.mkdir(parents=True, exist_ok=True)
    with _alone_in(folder, target):
        _begin(folder, job)
        try:
            yield folder
        except ValueError:
            shutil.rmtree(folder)
            raise
        shutil.rmtree(folder)


def write(path: Path, tensors: Iterable[tuple[str, Tensor]], files: Mapping[str, bytes]) -> None:
    with atomic.replacing(path) as draft:
        write_shard(draft, tensors, files)


def is_written(path: Path) -> bool:
    """Whether an earlier run finished the shard, and every bit of it is still as it was."""
    if not path.exists():
        return False
    try:
        verify_shard(path, safetensors_files.scan(path)[0])
    except (OSError, ValueError):
        warnings.warn(f"{path} is damaged, so it is written again.", stacklevel=2)
        return False
    return True


def _begin(folder: Path, job: str) -> None:
    same = (folder / _JOB).is_file() and (folder / _JOB).read_bytes() == job.encode()
    if any(folder.glob("*.safetensors")):
        warnings.warn(
            f"Resuming from the shards in {folder}."
            if same
            else f"The shards in {folder} are of another source, config or version. Starting over.",
            stacklevel=2,
        )
    for path in folder.iterdir():
        if path.is_dir():  # The draft of a shard that was being written.
            shutil.rmtree(path)
        elif not same:
            path.unlink()
    with atomic.replacing(folder / _JOB) as draft:
        draft.write_bytes(job.encode())


@contextmanager
def _alone_in(folder: Path, target: Path) -> Iterator[None]:
    """The system lifts the lock when its holder dies."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(
                f"Another process is writing {target}. Wait for it, or choose another folder."
            ) from None
        yield
    finally:
        os.close(descriptor)
