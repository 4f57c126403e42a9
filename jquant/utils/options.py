"""Reads a model's config so that no option goes unnoticed."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from jquant.utils.errors import check_choice, printable, suggest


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
        check_choice(name, value := self.get(name, default), choices)
        return value

    def fixed(self, name: str, only: Any) -> None:
        if (value := self.get(name, only)) != only:
            raise ValueError(f"{name}={value!r:.80} is not supported; jquant runs only {only!r}.")

    def refuse_unknown(self, harmless: Iterable[str] = ()) -> None:
        """`harmless` holds globs of fields that have no bearing on the logits."""
        for name, value in self.fields.items():
            known = name in self._known or any(fnmatchcase(name, glob) for glob in harmless)
            if not known and value is not None:
                raise ValueError(
                    f"the option {printable(name):.80}={value!r:.80} is unknown, and ignoring it "
                    f"could give wrong results.{suggest(name, self._known)} If it is harmless, "
                    "remove it from a local copy, or load the model with torch_bridge."
                )

    def _require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {wanted}, not {self.fields.get(name)!r:.80}.")


def _is_number(value: Any) -> bool:
    """Well within float32, in which these are used."""
    return type(value) in (int, float) and 1e-30 <= value <= 1e30
