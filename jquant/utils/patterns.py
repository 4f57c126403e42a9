"""Regular expressions from other libraries' configs, which may come with any downloaded model."""

import functools
import math
import re
from typing import Any, Literal

import regex

from jquant.utils import limits
from jquant.utils.errors import naming


def check(pattern: object) -> None:
    if not isinstance(pattern, str):
        raise ValueError(f"{pattern!r:.80} is not a regular expression, such as '.*q_proj'.")
    _compiled(pattern)


def fits(pattern: str, name: str, how: Literal["fullmatch", "match", "search"]) -> bool:
    try:
        return getattr(_compiled(pattern), how)(name, timeout=limits.MATCH_SECONDS) is not None
    except TimeoutError:
        raise ValueError(
            f"The pattern {pattern!r:.80} takes over {limits.MATCH_SECONDS} s to match "
            f"{name!r:.200}. Simplify it: repeats within repeats are the usual cause."
        ) from None


@functools.lru_cache(limits.RULES)
def _compiled(pattern: str) -> Any:
    """`re` gives the syntax, as in those libraries; only `regex` can give up on a match."""
    with naming(f"The pattern {pattern!r:.80}"):
        limits.check(len(pattern), limits.PATTERN_LENGTH, "characters")
        if _unrolled(pattern) > limits.PATTERN_UNROLLED:
            raise ValueError("its counts and repeated groups multiply too far. Simplify it.")
    try:
        re.compile(pattern)
        return regex.compile(pattern, cache_pattern=False)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"{pattern!r:.80} is not a regular expression: {error}. Write patterns such as "
            "'.*q_proj'."
        ) from None


def _unrolled(pattern: str) -> int:
    """A bound on its length once compiled. A repeat is copied as often as it must match."""
    dense = "".join(pattern.split())
    counts = [int(count[:9]) + 1 for count in re.findall(r"\{0*(\d+)", dense)]
    return len(pattern) * math.prod(counts) * 2 ** dense.count(")+")
