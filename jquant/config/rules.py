"""One rule: which layers it takes, and what it gives them."""

import dataclasses
import functools
import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from jquant.formats.activations import CacheRounding
from jquant.formats.scheme import Scheme
from jquant.utils import limits, patterns

KINDS = ("linear", "embedding")


@functools.lru_cache(2**15)
def canonical(name: str) -> str:
    """Linen's `layers_0` as `layers.0`, so that one config serves every framework."""
    return re.sub(r"_(\d+)(?=\.|$)", r".\1", name)


@dataclasses.dataclass(frozen=True)
class Rule:
    """Layers whose dotted name fits `match` get `scheme`; None leaves them float.

    Attributes:
        syntax: `"glob"` and `"regex"` fit the whole name, and `"substring"` any part of it.
        kinds: The kinds of layer that the rule can take.
    """

    match: str
    scheme: Scheme | None
    syntax: str = "glob"
    kinds: tuple[str, ...] = KINDS

    def __post_init__(self) -> None:
        limits.check(len(self.match), limits.PATTERN_LENGTH, "characters in a pattern")

    @property
    def sole_name(self) -> str | None:
        """The one name that it takes, if it has no wildcard."""
        literal = self.syntax == "glob" and not set(self.match) & set("*?[")
        return canonical(self.match) if literal else None

    @property
    def is_catch_all(self) -> bool:
        return not self.match.strip("*.")

    def scheme_of(self, kind: str) -> Scheme | None:
        """An embedding's inputs are ids, so it has no activations."""
        if self.scheme is None or self.scheme.activations is None or kind == "linear":
            return self.scheme
        return dataclasses.replace(self.scheme, activations=None)

    def matches(self, name: str) -> bool:
        pattern = self.match if self.syntax == "regex" else canonical(self.match)
        fits = _SYNTAXES[self.syntax]
        return fits(name, self.match) or fits(canonical(name), pattern)


# What a config says, in any dialect.
Reading = tuple[tuple[Rule, ...], CacheRounding | None]


def _fits_glob(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or (
        pattern.startswith("*.") and fnmatchcase(name, pattern[2:])
    )


_SYNTAXES: dict[str, Callable[[str, str], bool]] = {
    "glob": _fits_glob,
    "regex": lambda name, pattern: patterns.fits(pattern, name, "fullmatch"),
    "substring": lambda name, pattern: pattern in name,
}
