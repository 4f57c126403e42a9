"""Wording shared by errors and notices."""

import difflib
import functools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class FallbackWarning(UserWarning):
    """An op gives the right answer, but on a slower path than it could."""


@functools.cache
def notice_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


def suggest(word: object, options: Iterable[str]) -> str:
    """A sentence that offers the option nearest to `word`, if there is any option."""
    nearest = difflib.get_close_matches(str(word), list(options), n=1, cutoff=0)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def check_choice(what: str, value: object, options: Collection[str]) -> None:
    if not (isinstance(value, str) and value in options):
        raise ValueError(
            f"Unknown {what} {value!r}.{suggest(value, options)} "
            f"The choices are: {', '.join(options)}."
        )


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Starts the message of any `ValueError` raised inside with the file or layer at fault."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from None


def printable(text: str) -> str:
    """Text from a file or a model, with the control codes that a terminal would obey spelt out."""
    return _CONTROL_CODES.sub(lambda code: f"\\x{ord(code[0]):02x}", text)
