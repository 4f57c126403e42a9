"""A config applied to all of a model's layers, where its mistakes come to light."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from jquant.config.config import QuantConfig, rule_for
from jquant.config.rules import Rule, canonical
from jquant.formats.scheme import Scheme
from jquant.utils.errors import suggest

_MOST_WARNINGS = 10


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
    if not config._rules:
        raise ValueError(
            "The config quantizes no weight. Add 'rules', or DeepSpeed's 'weight_quantization'."
        )
    rules = {layer.name: _rule_of(config, layer) for layer in layers}
    _report_all_idle(config, set(rules.values()), layers)
    for layer in layers:
        if layer.tied_to is not None:
            _check_tie(layer.tied_to, layer.name, rules)
    owners = {layer.name: layer for layer in layers if layer.tied_to is None}
    _check_activations(rules, list(owners.values()))
    schemes = {
        name: rule.scheme_of(layer.kind) if (rule := rules[name]) else None
        for name, layer in owners.items()
    }
    return {layer.name: schemes[layer.tied_to or layer.name] for layer in layers}


def _check_activations(rules: dict[str, Rule | None], owners: Sequence[Layer]) -> None:
    used = {rules[layer.name] for layer in owners if layer.kind == "linear"}
    for layer in owners:
        rule = rules[layer.name]
        if rule and rule not in used and rule.scheme and rule.scheme.activations:
            raise ValueError(
                f"The rule {rule.match!r} has 'activations', but takes only embeddings, such as "
                f"{layer.name}. They, and heads tied to them, keep float inputs. Remove it."
            )


def _scheme(rule: Rule | None) -> Scheme | None:
    return None if rule is None else rule.scheme


def _numbered(layer: Layer) -> list[list[str]]:
    """The names that a stack's members would have, for each place where the number could go."""
    words = layer.name.split(".")
    return [
        [".".join([*words[:cut], str(i), *words[cut:]]) for i in range(layer.stack)]
        for cut in (range(1, max(len(words), 2)) if layer.stack > 1 else ())
    ]


def _rule_of(config: QuantConfig, layer: Layer) -> Rule | None:
    """The first rule that takes the layer; or all of a stack, as `layers.*.mlp` does."""
    found = [rule_for(config, layer.name, layer.kind)]
    for names in _numbered(layer):
        members = [rule_for(config, name, layer.kind) for name in names]
        if len(set(map(_scheme, members))) > 1:
            culprit = next(member for member in config._rules if member in members)
            raise ValueError(
                f"The rule {culprit.match!r} would split {layer.name}, a stack of {layer.stack} "
                "scanned layers that must share one scheme. Match the whole stack, or unroll it."
            )
        found += members
    return found[0] if len(found) == 1 else next((r for r in config._rules if r in found), None)


def _report_all_idle(config: QuantConfig, used: set[Rule | None], layers: Sequence[Layer]) -> None:
    """A native rule that matches nothing is an error, so each of those is looked at."""
    idle = [rule for rule in config._rules if rule not in used]
    foreign = [rule for rule in idle if rule.syntax != "glob"]
    for rule in [rule for rule in idle if rule.syntax == "glob"] + foreign[:_MOST_WARNINGS]:
        _report_idle(rule, layers)
    if rest := foreign[_MOST_WARNINGS:]:
        _warn(f"{len(rest)} more rules, from {rest[0].match!r} on, have no effect.")


def _report_idle(rule: Rule, layers: Sequence[Layer]) -> None:
    layers = [layer for layer in layers if layer.kind in rule.kinds]
    names = [canonical(layer.name) for layer in layers]
    spellings = (
        name for layer in layers for row in [[layer.name], *_numbered(layer)] for name in row
    )
    if any(map(rule.matches, spellings)):
        if not rule.is_catch_all:
            # In a Paddle config, the last match wins.
            others, way = ("other", "down") if rule.syntax == "regex" else ("earlier", "up")
            cause = f"{others} rules take its layers. Move it {way}."
            _warn(f"The rule {rule.match!r} has no effect: {cause}")
        return
    kinds = "linear layer or embedding" if "embedding" in rule.kinds else "linear layer"
    message = f"The rule {rule.match!r} matches no {kinds}.{suggest(rule.match, names)}"
    if rule.syntax != "substring":
        message += " A pattern must fit a layer's whole dotted name."
    if rule.syntax == "glob":
        raise ValueError(message)
    # Other libraries allow this, so their configs list the layers of many models.
    _warn(message)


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


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
