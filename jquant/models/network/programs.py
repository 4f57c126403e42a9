"""Keeps the compiled programs of language models, but only so many.

`jax.jit` keeps one for every shape that it has met. Each holds tens of megabytes and over a hundred
memory maps, and a process that runs out of maps crashes in the compiler.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

_KEPT = 128


@functools.lru_cache(_KEPT)
def program(
    function: Callable[..., Any], *static: Hashable, sizes: Hashable = (), donate: bool = False
) -> Any:
    """`function` under a `jit` of its own, which frees the program when it is dropped from here.

    Args:
        function: It takes `static` first.
        sizes: Whatever tells apart the shapes of its other arguments.
        donate: Whether its argument `cache` is donated.
    """
    donated = "cache" if donate else None
    return jax.jit(functools.partial(function, *static), donate_argnames=donated)
