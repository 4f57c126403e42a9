"""Fair timing on a noisy machine."""

import functools
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jquant.cpu import library
from jquant.utils import system

# Does some work, and returns how many units of it: products, tokens or bytes.
Contender = Callable[[], float]

# Weights are rotated through this many bytes, so that they do not sit in a cache.
ROTATION_BYTES = 256 * 2**20


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, float]:
    """Each contender's median units a second. They take turns, after one to warm up."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, contender in contenders.items():
            time.sleep(0.03)  # The last one's threads may still be spinning.
            start = time.perf_counter()
            units = contender()
            rates[name].append(units / (time.perf_counter() - start))
    return {name: statistics.median(values[1:]) for name, values in rates.items()}


def repeated(call: Callable[[], object], seconds: float = 0) -> Contender:
    """Counts calls: one, and more until the time is up. A call must wait for its result."""

    def run() -> float:
        calls, end = 0, time.perf_counter() + seconds
        while not calls or time.perf_counter() < end:
            call()
            calls += 1
        return calls

    return run


def memory_reader(count: int | None = None) -> Contender:
    """Reads memory as fast as so many threads can, by default the kernels': the roofline."""
    threads = ThreadPoolExecutor(count := count or system.thread_count())
    shares = np.array_split(_ones(2 * ROTATION_BYTES), count)

    def read() -> float:
        list(threads.map(np.max, shares))
        return 2 * ROTATION_BYTES

    return read


@functools.cache
def _ones(size: int) -> np.ndarray:
    return np.ones(size, np.uint8)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", info.read_text())) if info.exists() else {}
    name = fields.get("model name") or platform.processor() or platform.machine()
    family = f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    path = "no CPU kernels" if library.unsupported_reason() else library.instruction_set()
    return f"{name}{family}, {system.thread_count()} threads, {path}"
