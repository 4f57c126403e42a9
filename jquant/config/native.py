"""jquant's own dialect: `{"rules": [{"match": ..., "scheme": ...}, ...]}`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jquant.config.rules import Rule
from jquant.errors import check_choice, naming
from jquant.scheme import Scheme, stored

_OPTIONS = ("method", "rounding")


def read(config: Mapping[str, Any]) -> tuple[Rule, ...]:
    rules = _fields(config, required=["rules"])["rules"]
    if not isinstance(rules, list | tuple) or not rules:
        raise ValueError(
            f"'rules' is {rules!r:.80}, but must list one or more rules, such as "
            '[{"match": "*", "scheme": "int4"}].'
        )
    return tuple(_read_rule(number, rule) for number, rule in enumerate(rules, 1))


def write(rules: Sequence[Rule]) -> dict[str, Any]:
    return {"rules": [_write_rule(rule) for rule in rules]}


def _read_rule(number: int, rule: object) -> Rule:
    with naming(f"rule {number}"):
        fields = _fields(rule, required=["match", "scheme"], optional=_OPTIONS)
        match, scheme = fields["match"], fields["scheme"]
        if not isinstance(match, str) or not match.strip():
            raise ValueError(f"'match' is {match!r:.80}, but must be a pattern such as '*.mlp.*'.")
        options = {key: _word(fields[key]) for key in _OPTIONS if fields.get(key) is not None}
        if scheme is not None:
            return Rule(match.strip(), dataclasses.replace(Scheme.parse(scheme), **options))
        if options:
            raise ValueError(f"{next(iter(options))!r} has no effect on a null scheme. Remove it.")
        return Rule(match.strip(), None)


def _write_rule(rule: Rule) -> dict[str, Any]:
    if (scheme := rule.scheme) is None:
        return {"match": rule.match, "scheme": None}
    changed = [key for key in _OPTIONS if getattr(scheme, key) != getattr(stored(scheme), key)]
    return {"match": rule.match, "scheme": str(scheme)} | {k: getattr(scheme, k) for k in changed}


def _fields(value: object, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected an object with the keys {list(required)}, not {value!r:.80}.")
    fields = {_word(key): field for key, field in value.items()}
    if len(fields) < len(value):
        raise ValueError(f"the keys {list(value)} repeat one another. Keep one of each.")
    for key in fields:
        check_choice("key", key, [*required, *optional])
    for key in required:
        if key not in fields:
            raise ValueError(f"the key {key!r} is missing.")
    return fields


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value
