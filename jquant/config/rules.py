"""One rule: which layers it takes, and what it gives them."""

import dataclasses
import re
from fnmatch import fnmatchcase

from jquant.scheme import Scheme

KINDS = ("linear", "embedding")


def canonical(name: str) -> str:
    """Linen's `layers_0` as `layers.0`, so that one config serves every framework."""
    return re.sub(r"_(\d+)(?=\.|$)", r".\1", name)


@dataclasses.dataclass(frozen=True)
class Rule:
    """Layers whose whole dotted name fits the glob `match` get `scheme`; None leaves them float."""

    match: str
    scheme: Scheme | None

    @property
    def is_catch_all(self) -> bool:
        return not self.match.strip("*.")

    def matches(self, name: str) -> bool:
        spellings = (name, self.match), (canonical(name), canonical(self.match))
        return any(_fits(*spelling) for spelling in spellings)


def _fits(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or (
        pattern.startswith("*.") and fnmatchcase(name, pattern[2:])
    )
