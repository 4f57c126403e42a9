"""Reads a model's config so that no option goes unnoticed."""

import math
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from jquant.errors import check_choice, suggest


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

    def size(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        self._require(type(value) is int and 0 < value < 2**31, name, "a positive integer")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        self._require(type(value) in (int, float) and 0 < value < math.inf, name, "above zero")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        self._require(isinstance(value, bool), name, "true or false")
        return value

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        check_choice(name, value := self.get(name, default), choices)
        return value

    def fixed(self, name: str, only: Any) -> None:
        if (value := self.get(name, only)) != only:
            raise ValueError(f"{name}={value!r} is not supported; jquant runs only {only!r}.")

    def refuse_unknown(self, harmless: Iterable[str] = ()) -> None:
        """`harmless` holds globs of fields that have no bearing on the logits."""
        for name, value in self.fields.items():
            known = name in self._known or any(fnmatchcase(name, glob) for glob in harmless)
            if not known and value is not None:
                raise ValueError(
                    f"the option {name}={value!r:.80} is unknown, and ignoring it could give wrong "
                    f"results.{suggest(name, self._known)} If it is harmless, remove it."
                )

    def _require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {wanted}, not {self.fields.get(name)!r:.80}.")
