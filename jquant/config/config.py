"""`QuantConfig`, and all that may stand for one."""

import copy
import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jquant.config import deepspeed, dialects, native
from jquant.config.paddle import PaddleConfig, observer
from jquant.config.rules import KINDS, Rule, canonical
from jquant.formats.activations import CacheRounding
from jquant.formats.scheme import Scheme
from jquant.utils import limits
from jquant.utils.errors import check_choice, naming
from jquant.utils.textfiles import check_depth, parse_json, read_json

HEAD_SCHEME = Scheme.parse("int6")


@dataclasses.dataclass(frozen=True)
class QuantConfig:
    """Which layers get which scheme: ordered rules, of which the first that matches wins.

    `from_dict` and `from_file` build one. Whatever takes a config also takes a lone scheme, a dict,
    JSON text, a path or a `PaddleConfig` in its place.

    Examples:
        >>> rules = [{"match": "head", "scheme": None}, {"match": "*", "scheme": "int4"}]
        >>> config = jquant.QuantConfig.from_dict({"rules": rules})
        >>> print(config.scheme_for("layers.0.mlp"), config.scheme_for("head"))
        int4-g32-sym None
    """

    _rules: tuple[Rule, ...]
    # Whether this was a lone scheme, which leaves a language model's head to our judgement.
    _bare: bool = False
    # What another library's config said. Native rules could not say the same.
    _source: dict[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)
    _kv_cache: CacheRounding | None = None
    _placement: deepspeed.Placement = deepspeed.Placement()  # noqa: RUF009

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "QuantConfig":
        """Reads jquant's rules, or a config for DeepSpeedFP, DeepSpeed or PaddleNLP.

        Args:
            config: `{"rules": [...]}`, or those libraries' keys; at the top, or under
                `"quantization_config"`. A rule has `match`, a glob over a layer's dotted name, and
                `scheme`, which is None to stay float. It may add `method`, `rounding`,
                `double_quant` and `activations`. docs/configs.md has every field.

        Returns:
            The config.
        """
        check_depth(config)
        fields = dialects.section(config)
        source = None if dialects.is_native(fields) else copy.deepcopy(fields)
        rules, cache = dialects.read(fields)
        limits.check(len(rules), limits.RULES, "rules")
        placement = deepspeed.read_placement(fields)
        return cls(rules, _source=source, _kv_cache=cache, _placement=placement)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "QuantConfig":
        """Reads what `from_dict` does, from JSON.

        Args:
            path: A file, or a model's folder. In a folder, it is the first of quant_config.json,
                quantize_config.json and config.json.

        Returns:
            The config.
        """
        file = dialects.locate(Path(path))
        config = read_json(file)
        with naming(file):
            dialects.refuse_gptq_weights(file, config)
            return cls.from_dict(config)

    def to_dict(self) -> dict[str, Any]:
        """The config in its own dialect, as `from_dict` reads it."""
        return copy.deepcopy(self._source) or native.write(self._rules, self._kv_cache)

    def scheme_for(self, name: str, kind: str = "linear") -> Scheme | None:
        """Looks up a layer's scheme.

        Args:
            name: The layer's dotted name, such as `"model.layers.0.mlp.up_proj"`.
            kind: `"linear"` or `"embedding"`.

        Returns:
            The scheme of the first rule that matches, or None if the layer stays float.
        """
        rule = rule_for(self, name, kind)
        return None if rule is None else rule.scheme_of(kind)

    @functools.cached_property
    def _numbers(self) -> dict[str | None, list[int]]:
        """Of the rules, by their sole name. With it, a rule for each layer takes linear time."""
        numbers: dict[str | None, list[int]] = {}
        for number, rule in enumerate(self._rules):
            numbers.setdefault(rule.sole_name, []).append(number)
        return numbers


ConfigLike = QuantConfig | PaddleConfig | Scheme | Mapping[str, Any] | str | os.PathLike[str]


def as_config(config: ConfigLike) -> QuantConfig:
    """Takes a config, a scheme, a dict, a path, or JSON text."""
    if isinstance(config, QuantConfig):
        return config
    if isinstance(config, PaddleConfig):
        return QuantConfig.from_dict(config.to_dict() | {"act_quant_method": observer(config)})
    if isinstance(config, Mapping):
        return QuantConfig.from_dict(config)
    if isinstance(config, str) and config.lstrip().startswith("{"):
        return QuantConfig.from_dict(parse_json(config))
    if isinstance(config, os.PathLike) or (isinstance(config, str) and _is_path(config)):
        return QuantConfig.from_file(config)
    return QuantConfig((Rule("*", Scheme.parse(config)),), _bare=True)


def rule_for(config: QuantConfig, name: str, kind: str) -> Rule | None:
    check_choice("kind of layer", kind, KINDS)
    numbers = sorted(config._numbers.get(canonical(name), []) + config._numbers.get(None, []))
    rules = [config._rules[number] for number in numbers]
    rules = [rule for rule in rules if kind in rule.kinds and rule.matches(name)]
    if len(keys := [rule.match for rule in rules if rule.syntax == "substring"]) > 1:
        raise ValueError(
            f"{name} matches both {keys[0]!r} and {keys[1]!r} of 'post_init_quant', but a layer "
            "may match only one key. Make the keys more specific."
        )
    return rules[0] if rules else None


def first_rule(config: QuantConfig, name: str) -> Rule | None:
    """As `rule_for` a linear layer, for a weight that other libraries' configs do not know of."""
    return next((r for r in config._rules if "linear" in r.kinds and r.matches(name)), None)


def is_named(config: QuantConfig, name: str) -> bool:
    """Whether its rule is a native one other than `*`, as an optional layer's must be."""
    rule = first_rule(config, name)
    return rule is not None and rule.syntax == "glob" and not rule.is_catch_all


def sparing_head(config: QuantConfig, *heads: str) -> QuantConfig:
    """A lone scheme under 6 bits leaves an output head at int6: its errors reach every logit."""
    scheme = config._rules[0].scheme if config._bare else None
    if scheme is None or scheme.bits >= HEAD_SCHEME.bits:
        return config
    return QuantConfig((*(Rule(head, HEAD_SCHEME) for head in heads), *config._rules))


def _is_path(text: str) -> bool:
    """A scheme wins over a file or folder of the same name, such as an earlier output."""
    try:
        Scheme.parse(text)
    except ValueError:
        return bool(text) and (os.sep in text or "." in text or Path(text).exists())
    return False
