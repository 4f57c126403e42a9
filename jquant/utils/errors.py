"""Wording shared by errors and notices."""

import difflib
import functools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

# Control codes, line and paragraph ends, changes of direction, and halves of characters.
_NOT_TEXT = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class FallbackWarning(UserWarning):
    """An op gives the right answer, but on a slower path than it could."""


@functools.cache
def notice_once(message: str, category: type[Warning] = FallbackWarning) -> None:
    warnings.warn(message, category, stacklevel=2)


def suggest(word: object, options: Iterable[str]) -> str:
    """A sentence that offers the option nearest to `word`, if there is any option."""
    nearest = difflib.get_close_matches(str(word)[:200], list(options), n=1, cutoff=0)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def briefly(value: object) -> str:
    """Names a wrong argument. An array or a model would fill the screen, and a tracer mislead."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, str | int | float | None):
        return f"{value!r:.200}"
    return f"a {type(value).__name__}"


def check_choice(what: str, value: object, options: Collection[str]) -> None:
    if not (isinstance(value, str) and value in options):
        raise ValueError(
            f"Unknown {what} {value!r:.200}.{suggest(value, options)} "
            f"The choices are: {', '.join(options)}."
        )


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Starts the message of any `ValueError` raised inside with the file or layer at fault."""
    try:
        yield
    except ValueError as error:
        name = printable(str(subject))  # A model that is one layer has none.
        raise ValueError(f"{name}: {error}" if name else str(error)) from None


def printable(text: str, keep: str = "") -> str:
    """Text from a file or a model, with the codes that a terminal would obey spelt out."""
    return _NOT_TEXT.sub(lambda code: code[0] if code[0] in keep else ascii(code[0])[1:-1], text)
