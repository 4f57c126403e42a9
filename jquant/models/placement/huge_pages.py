"""Keeps a model's weights on huge pages, where the system grants them on request.

Decoding reads every weight once a token, and on small pages a sixth of its time goes to finding
them. A layer is smaller than a huge page, so layers must share allocations.
"""

import contextlib
import mmap
import threading

import jax
import numpy as np

_CHUNK_BYTES = 64 * 2**20
_CACHE_LINE = 64


class HugePages:
    """Hands out memory in order. A chunk is freed with the last array in it."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def place(self, array: jax.Array) -> jax.Array:
        """A copy of the array, if it is on a CPU and small pages can be avoided."""
        if jax.default_backend() != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
            return array
        home = self._take(array.nbytes).view(array.dtype).reshape(array.shape)
        home[...] = array
        return jax.device_put(home, may_alias=True)

    def _take(self, size: int) -> np.ndarray:
        with self._lock:
            if size > len(self._free):
                self._free = _huge_pages(max(size, _CHUNK_BYTES))
            taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
            return taken


def _huge_pages(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel may be built without them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
