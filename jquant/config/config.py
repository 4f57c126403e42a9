"""`QuantConfig`, and all that may stand for one."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jquant.config import native
from jquant.config.rules import KINDS, Rule
from jquant.errors import check_choice, naming
from jquant.scheme import Scheme
from jquant.textfiles import parse_json, read_json

_HEAD_SCHEME = Scheme.parse("int6")


@dataclasses.dataclass(frozen=True)
class QuantConfig:
    """Which layers get which scheme: ordered rules, of which the first that matches wins."""

    _rules: tuple[Rule, ...]
    # Whether this was a lone scheme, which leaves a language model's head to our judgement.
    _bare: bool = False

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "QuantConfig":
        """Reads `{"rules": [{"match": "*.mlp.*", "scheme": "int4"}, ...]}`."""
        return cls(native.read(config))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "QuantConfig":
        """Reads the same from a JSON file."""
        config = read_json(path)
        with naming(path):
            return cls.from_dict(config)

    def to_dict(self) -> dict[str, Any]:
        """The rules, as `from_dict` reads them."""
        return native.write(self._rules)

    def scheme_for(self, name: str, kind: str = "linear") -> Scheme | None:
        """The scheme of the `"linear"` or `"embedding"` layer with this dotted name, or None."""
        rule = rule_for(self, name, kind)
        return None if rule is None else rule.scheme


ConfigLike = QuantConfig | Scheme | Mapping[str, Any] | str | os.PathLike[str]


def as_config(config: ConfigLike) -> QuantConfig:
    """Takes a config, a scheme, a dict, a path, or JSON text."""
    if isinstance(config, QuantConfig):
        return config
    if isinstance(config, Mapping):
        return QuantConfig.from_dict(config)
    if isinstance(config, str) and config.lstrip().startswith("{"):
        return QuantConfig.from_dict(parse_json(config))
    if isinstance(config, os.PathLike) or (isinstance(config, str) and _is_path(config)):
        return QuantConfig.from_file(config)
    return QuantConfig((Rule("*", Scheme.parse(config)),), _bare=True)


def rule_for(config: QuantConfig, name: str, kind: str) -> Rule | None:
    check_choice("kind of layer", kind, KINDS)
    return next((rule for rule in config._rules if rule.matches(name)), None)


def sparing_head(config: QuantConfig, head: str) -> QuantConfig:
    """A lone scheme under 6 bits leaves the layer `head` at int6: its errors reach every logit."""
    scheme = config._rules[0].scheme if config._bare else None
    if scheme is None or scheme.bits >= _HEAD_SCHEME.bits:
        return config
    return QuantConfig((Rule(head, _HEAD_SCHEME), *config._rules))


def _is_path(text: str) -> bool:
    """A scheme wins over a file or folder of the same name, such as an earlier output."""
    try:
        Scheme.parse(text)
    except ValueError:
        return bool(text) and (os.sep in text or "." in text or Path(text).exists())
    return False
