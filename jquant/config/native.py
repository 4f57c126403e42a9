"""jquant's own dialect: `{"rules": [{"match": ..., "scheme": ...}, ...]}`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jquant.config.rules import Reading, Rule
from jquant.formats.activations import CacheRounding, read_activations, read_cache
from jquant.formats.scheme import Scheme, stored
from jquant.utils import limits
from jquant.utils.errors import naming
from jquant.utils.values import boolean, fields_of, integer, word

_OPTIONS = ("method", "rounding", "double_quant", "activations")
KEYS = ("rules", "kv_cache")
_SCALES_PER_FACTOR = 256


def read(config: Mapping[str, Any]) -> Reading:
    fields = fields_of(config, optional=KEYS)
    rules, cache = fields.get("rules"), read_cache(fields.get("kv_cache"))
    if cache is not None and rules in (None, []):
        return (), cache
    if not isinstance(rules, list | tuple) or not rules:
        raise ValueError(
            f"'rules' is {rules!r:.80}, but must list one or more rules, such as "
            '[{"match": "*", "scheme": "int4"}].'
        )
    limits.check(len(rules), limits.RULES, "rules")
    return tuple(_read_rule(number, rule) for number, rule in enumerate(rules, 1)), cache


def write(rules: Sequence[Rule], cache: CacheRounding | None = None) -> dict[str, Any]:
    config = {"rules": [_write_rule(rule) for rule in rules]}
    return config if cache is None else config | {"kv_cache": cache.to_dict()}


def _read_rule(number: int, rule: object) -> Rule:
    with naming(f"rule {number}"):
        fields = fields_of(rule, required=["match", "scheme"], optional=_OPTIONS)
        match, scheme = fields["match"], fields["scheme"]
        if not isinstance(match, str) or not match.strip():
            raise ValueError(f"'match' is {match!r:.80}, but must be a pattern such as '*.mlp.*'.")
        options = {key: word(fields[key]) for key in _OPTIONS if fields.get(key) is not None}
        if "double_quant" in options:
            options["double_quant"] = _scales_per_factor(options["double_quant"])
        if "activations" in options:
            options["activations"] = read_activations(options["activations"])
        if scheme is not None:
            return Rule(match.strip(), dataclasses.replace(Scheme.parse(scheme), **options))
        if options:
            raise ValueError(f"{next(iter(options))!r} has no effect on a null scheme. Remove it.")
        return Rule(match.strip(), None)


def _scales_per_factor(value: object) -> int:
    try:
        return _SCALES_PER_FACTOR * boolean("double_quant", value)
    except ValueError:
        return integer("double_quant", value)


def _write_rule(rule: Rule) -> dict[str, Any]:
    if (scheme := rule.scheme) is None:
        return {"match": rule.match, "scheme": None}
    changed = [key for key in _OPTIONS if getattr(scheme, key) != getattr(stored(scheme), key)]
    options = {key: getattr(scheme, key) for key in changed}
    if scheme.activations is not None:
        options["activations"] = scheme.activations.to_dict()
    return {"match": rule.match, "scheme": str(scheme)} | options
