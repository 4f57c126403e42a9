"""What several processes must agree on, and what happens when one of them is lost."""

import collections
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def spans_hosts(tree: Any) -> bool:
    arrays = jax.tree.leaves(tree) if jax.process_count() > 1 else ()
    return any(isinstance(array, jax.Array) and not array.is_fully_addressable for array in arrays)


def broadcast(value: Any) -> Any:
    """The first process's value, in every process."""
    with _noticing_loss():
        return multihost_utils.broadcast_one_to_all(value)


def noticing_lost_hosts(source: Iterable[Any]) -> Iterator[Any]:
    results = iter(source)
    while True:
        with _noticing_loss():
            result = next(results, None)
        if result is None:
            return
        yield result


def block_if_multihost(compute: Callable[[], Any]) -> Any:
    """With several processes, waits for the result, so that a failure shows here."""
    with _noticing_loss():
        return jax.block_until_ready(compute()) if jax.process_count() > 1 else compute()


def save(write: Callable[[Iterable[Any]], None], tensors: Iterator[Any], tree: Any) -> None:
    """Every process helps to gather the tensors of `tree`, the first writes them, and all wait."""
    if not spans_hosts(tree):
        return write(tensors)
    error = None
    try:
        with _noticing_loss():
            (write if jax.process_index() == 0 else _drain)(tensors)
    except (OSError, ValueError) as caught:
        if isinstance(caught, ConnectionError):
            raise
        error = caught
    _drain(noticing_lost_hosts(tensors))
    if broadcast(np.bool_(error is not None)) or error:
        raise error or OSError("Process 0 could not write the checkpoint; its error says why.")


def _drain(tensors: Iterator[Any]) -> None:
    collections.deque(tensors, 0)


@contextmanager
def _noticing_loss() -> Iterator[None]:
    """Names the likely cause when a collective fails."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if jax.process_count() == 1 or not any(word in str(error) for word in ("Gloo", "NCCL")):
            raise
        raise ConnectionError(
            f"Process {jax.process_index()} has lost touch with another of the job's "
            f"{jax.process_count()} processes, which has probably died: see its log. No checkpoint "
            "is damaged. Start every process again."
        ) from error
