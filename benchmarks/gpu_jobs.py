"""Runs GPU checks in several processes, so that they compile side by side and fail alone."""

import argparse
import contextlib
import faulthandler
import fcntl
import math
import multiprocessing
import os
import queue
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

PATIENCE = 240  # The seconds for which a job may hold the card.
_LOCKS = "JQUANT_BENCHMARK_LOCKS"


class Failure(NamedTuple):
    message: str


class Job(NamedTuple):
    """`run` goes to another process, so it must be a function of a module, or a partial one."""

    part: str
    name: str
    run: Callable[[], Any]


def add_options(parser: argparse.ArgumentParser) -> None:
    workers = min(max((os.cpu_count() or 1) - 1, 1), 4)
    parser.add_argument("--deadline", type=float, default=math.inf, metavar="SECONDS")
    parser.add_argument(
        "--workers", type=int, default=workers, help="each may take 3 GB of the card"
    )


def results(jobs: Sequence[Job], workers: int, seconds: float) -> Iterator[tuple[Job, Any]]:
    """Starts the jobs in order, and yields each with its result or `Failure`, until time is up."""
    deadline, waiting = time.monotonic() + seconds, list(reversed(jobs))
    done: queue.SimpleQueue[tuple[Job, Any]] = queue.SimpleQueue()
    with tempfile.TemporaryDirectory() as os.environ[_LOCKS]:
        for _ in range(min(workers, len(jobs))):
            threading.Thread(target=_serve, args=(waiting, done), daemon=True).start()
        try:
            for _ in jobs:
                yield done.get(timeout=min(max(deadline - time.monotonic(), 0), 1e6))
        except queue.Empty:
            return
        finally:
            waiting.clear()
            del os.environ[_LOCKS]
            for process in multiprocessing.active_children():
                process.kill()


def _serve(waiting: list[Job], done: "queue.SimpleQueue[tuple[Job, Any]]") -> None:
    """A failure may have spoilt the process's CUDA context, so the next job gets a new process."""
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            try:
                while True:
                    job = waiting.pop()
                    done.put((job, worker.submit(_described, job.run).result()))
            except IndexError:
                return
            except Exception as error:
                done.put((job, Failure(str(error))))


def _described(run: Callable[[], Any]) -> Any:
    """Some of JAX's errors cannot be pickled."""
    try:
        return run()
    except Exception as error:
        traceback.print_exc()
        raise RuntimeError(f"{type(error).__name__}: {' '.join(str(error).split()):.300}") from None


@contextlib.contextmanager
def card(alone: bool) -> Iterator[None]:
    """Is held while using the card: alone for timing, and otherwise together with other jobs."""
    folder = Path(os.environ.get(_LOCKS, tempfile.gettempdir()))
    with (folder / "queue.lock").open("w") as turn, (folder / "card.lock").open("w") as use:
        fcntl.flock(turn, fcntl.LOCK_EX)  # Keeps newcomers from overtaking a job that waits.
        fcntl.flock(use, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(turn, fcntl.LOCK_UN)
        # A kernel that hangs cannot be interrupted, but the lock goes with its process.
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
