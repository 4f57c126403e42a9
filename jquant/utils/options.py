"""Reads a model's config so that no option goes unnoticed."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from jquant.utils.errors import notice_once, printable


class Options:
    """Typed access to a config's fields, which remembers those that were asked for.

    A field that is null takes its default. One with no default is required.
    """

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields
        self._known: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self._known.add(name)
        value = self.fields.get(name)
        return default if value is None else value

    def size(self, name: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        value = self.get(name, default)
        value = int(value) if type(value) is float and value.is_integer() else value
        self._require(type(value) is int and value > 0, name, "a positive integer")
        self._require(value <= most, name, f"at most {most}")
        return value

    def index(self, name: str, default: int) -> int:
        self._require(type(value := self.get(name, default)) is int, name, "an integer")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        self._require(_is_number(value), name, "a number from 1e-30 to 1e30")
        return float(value)

    def optional_size(self, name: str) -> int | None:
        return None if self.get(name) is None else self.size(name)

    def optional_number(self, name: str) -> float | None:
        return None if self.get(name) is None else self.number(name)

    def mapping(self, name: str) -> dict[str, Any]:
        self._require(isinstance(value := self.get(name, {}), dict), name, "an object")
        return value

    def numbers(self, name: str, count: int) -> list[float]:
        values = self.listed(name)
        fit = len(values) == count and all(map(_is_number, values))
        self._require(fit, name, f"a list of {count} numbers above zero")
        return list(map(float, values))

    def listed(self, name: str) -> list[Any]:
        self._require(isinstance(value := self.get(name, []), list | tuple), name, "a list")
        return list(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        self._require(isinstance(value, bool), name, "true or false")
        return value

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        """A file's value is no slip of the user's, so no near one is offered."""
        if not (isinstance(value := self.get(name, default), str) and value in choices):
            raise ValueError(
                f"{name}={value!r:.80} is not supported; jquant runs only {', '.join(choices)}."
            )
        return value

    def fixed(self, name: str, only: Any) -> None:
        if (value := self.get(name, only)) != only:
            raise ValueError(f"{name}={value!r:.80} is not supported; jquant runs only {only!r}.")

    def unread(self, globs: Iterable[str] = ("*",)) -> list[str]:
        """The fields that are set, and that nothing asked for."""
        names = (name for name in self.fields if name not in self._known)
        matching = (name for name in names if any(fnmatchcase(name, glob) for glob in globs))
        return [name for name in matching if self.fields[name] is not None]

    def warn_of_unread(self, harmless: Iterable[str] = ()) -> None:
        """`harmless` holds globs of fields that no runtime would heed. Nor does one that is off."""
        quiet = set(self.unread(harmless))
        names = [name for name in self.unread() if self.fields[name] and name not in quiet]
        if listed := ", ".join(f"{name:.80}={self.fields[name]!r:.80}" for name in names):
            notice_once(
                f"The model's config has {printable(listed):.400}. jquant passes over this, as "
                "transformers does; another runtime, or the model's own code, may heed it.",
                UserWarning,
            )

    def _require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {wanted}, not {self.fields.get(name)!r:.80}.")


def _is_number(value: Any) -> bool:
    """Well within float32, in which these are used."""
    return type(value) in (int, float) and 1e-30 <= value <= 1e30
