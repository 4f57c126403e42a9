"""Where offloaded weights wait: groups of arrays, in host memory or in a file. NumPy only."""

import mmap
import tempfile
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np

Arrays = list[np.ndarray]
_CACHE_LINE = 64


class OffloadStore:
    """Groups are numbered as they are put. With a folder they go into a nameless file there."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._file = folder, None
        if folder is not None:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._groups: list[Callable[[], Arrays]] = []
        self._following: dict[int, int] = {}
        self._ahead: tuple[int, Future[Arrays]] | None = None
        self._thread = ThreadPoolExecutor(1)

    def put(self, arrays: Arrays) -> int:
        try:
            self._groups.append(arrays.copy if self._file is None else _written(self._file, arrays))
        except OSError as error:
            raise OSError(
                f"Cannot offload weights to {self._folder} ({error}). Make room there, or give "
                "`offload` another folder."
            ) from None
        return len(self._groups) - 1

    def read(self, number: int) -> Arrays:
        """Arrays from a file take memory only until they are dropped."""
        return self._groups[number]()

    def discard(self, number: int) -> None:
        self._groups[number] = list

    def set_cycle(self, numbers: Sequence[int]) -> None:
        """The order in which `stream` will be asked for groups, again and again."""
        self._following = dict(zip(numbers, [*numbers[1:], *numbers[:1]], strict=True))

    def stream(self, number: int) -> Arrays:
        """As `read`, while a thread fetches the group that comes next."""
        ahead, self._ahead = self._ahead, None
        arrays = ahead[1].result() if ahead and ahead[0] == number else self.read(number)
        if self._file is not None:
            following = self._following[number]
            self._ahead = following, self._thread.submit(_prefetched, self._groups[following])
        return arrays


def _written(file: IO[bytes], arrays: Arrays) -> Callable[[], Arrays]:
    start, places = _align(file, mmap.ALLOCATIONGRANULARITY), []
    for array in arrays:
        places.append((array.shape, array.dtype, _align(file, _CACHE_LINE) - start))
        file.write(np.ascontiguousarray(array).view(np.uint8).data)
    file.flush()
    size = file.tell() - start

    def read() -> Arrays:
        data = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start)
        return [np.ndarray(shape, dtype, data, offset) for shape, dtype, offset in places]

    return read


def _align(file: IO[bytes], unit: int) -> int:
    file.write(bytes(-file.tell() % unit))
    return file.tell()


def _prefetched(read: Callable[[], Arrays]) -> Arrays:
    for array in (arrays := read()):
        array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max()  # Touches every page.
    return arrays
