"""A config applied to all of a model's layers, where its mistakes come to light."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from jquant.config.config import QuantConfig, rule_for
from jquant.config.rules import Rule, canonical
from jquant.errors import suggest
from jquant.scheme import Scheme


class Layer(NamedTuple):
    """A layer that could be quantized.

    Attributes:
        name: Its dotted module path.
        kind: `"linear"` or `"embedding"`.
        tied_to: The layer that owns its weight, if another does. An embedding owns a tied table.
        stack: How many layers or experts are stacked in its weight.
    """

    name: str
    kind: str
    tied_to: str | None = None
    stack: int = 1


def assign(config: QuantConfig, layers: Sequence[Layer]) -> dict[str, Scheme | None]:
    """Each layer's scheme."""
    rules = {layer.name: rule_for(config, layer.name, layer.kind) for layer in layers}
    for layer in layers:
        _check_stack(config, layer)
    for rule in config._rules:
        _check_effect(rule, rules)
    for layer in layers:
        if layer.tied_to is not None:
            _check_tie(layer.tied_to, layer.name, rules)
    return {layer.name: _scheme(rules[layer.tied_to or layer.name]) for layer in layers}


def _scheme(rule: Rule | None) -> Scheme | None:
    return None if rule is None else rule.scheme


def _check_effect(rule: Rule, taken: dict[str, Rule | None]) -> None:
    if not any(map(rule.matches, taken)):
        names = [canonical(name) for name in taken]
        raise ValueError(
            f"The rule {rule.match!r} matches no linear layer or embedding."
            f"{suggest(rule.match, names)} A pattern must fit a layer's whole dotted name."
        )
    if not rule.is_catch_all and rule not in taken.values():
        _warn(f"The rule {rule.match!r} has no effect: earlier rules take its layers. Move it up.")


def _check_tie(owner: str, other: str, rules: dict[str, Rule | None]) -> None:
    followed, ignored = rules[owner], rules[other]
    if ignored is None or ignored.matches(owner) or _scheme(followed) == ignored.scheme:
        return
    if followed is not None and not followed.matches(other):
        raise ValueError(
            f"{owner} and {other} are tied, but the rule {followed.match!r} gives one "
            f"{followed.scheme} and {ignored.match!r} gives the other {ignored.scheme}. "
            "Give both the same scheme."
        )
    _warn(f"{other} is tied to {owner} and follows its rule, not {ignored.match!r}.")


def _check_stack(config: QuantConfig, layer: Layer) -> None:
    """Refuses a rule that numbers one member of a stack, wherever in the name the number goes."""
    words = layer.name.split(".")
    for cut in range(1, len(words) + 1) if layer.stack > 1 else ():
        names = (".".join([*words[:cut], str(i), *words[cut:]]) for i in range(layer.stack))
        members = [rule_for(config, name, layer.kind) for name in names]
        if len(set(map(_scheme, members))) > 1:
            culprit = next(member for member in config._rules if member in members)
            raise ValueError(
                f"The rule {culprit.match!r} would split {layer.name}, a stack of {layer.stack} "
                "scanned layers that must share one scheme. Match the whole stack, or unroll it."
            )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
