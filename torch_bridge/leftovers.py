"""Reports the weights that stay float, though a rule for many layers would take them."""

import logging
import warnings
from collections import Counter
from collections.abc import Collection, Mapping

from torch import nn

from jquant.config.config import QuantConfig, first_rule
from jquant.utils.errors import printable
from torch_bridge.weights import Weight

# Of a model's weights. As many in float32 would take a third as much room as the rest at int4.
_LARGE_SHARE = 0.05
_CONVOLUTION = "a convolution, so only a rule that names it packs it"
_UNKNOWN = "not the weight of a layer that jquant can pack"

_log = logging.getLogger("torch_bridge")


def other_matrices(model: nn.Module, groups: Collection[list[Weight]]) -> dict[str, int]:
    """The size of each matrix that is not among these weights, by its name for rules."""
    weights = [weight for group in groups for weight in group]
    names, identities = {w.name for w in weights}, {w.identity for w in weights}
    sizes: Counter[str] = Counter()
    for key, parameter in model.named_parameters():
        name = key.partition(".parametrizations.weight.")[0].removesuffix(".weight")
        if name in names or id(parameter) in identities or nn.parameter.is_lazy(parameter):
            continue
        if sum(size > 1 for size in parameter.shape) > 1 and not key.endswith("bias"):
            sizes[name] += parameter.numel()
    return sizes


def report(
    model: nn.Module,
    config: QuantConfig,
    groups: Collection[list[Weight]],
    planned: Mapping[str, object],
) -> None:
    """Logs each, and warns once if together they are a large share of the model."""
    passed = [g[0] for g in groups if g[0].name not in planned and not g[0].is_held]
    found = {w.name: w.parameter.numel() for w in passed} | other_matrices(model, groups)
    convolutions = {weight.name for weight in passed if weight.kind == "convolution"}
    sizes = {}
    for name, size in found.items():
        if (rule := first_rule(config, name)) is None or rule.scheme is None:
            continue
        cause = _CONVOLUTION if name in convolutions else _UNKNOWN
        _log.info("%s: float (%s)", name, cause)
        sizes[name, cause] = size
    if sizes and (share := sum(sizes.values()) / _count(model, groups)) >= _LARGE_SHARE:
        name, cause = max(sizes, key=sizes.__getitem__)
        warnings.warn(
            f"{share:.0%} of the {type(model).__name__}'s weights stay float. The largest is "
            f"{printable(name)}: {cause}. The logger 'torch_bridge' lists all {len(sizes)}, and a "
            'rule of "scheme": null for them silences this.',
            stacklevel=4,
        )


def _count(model: nn.Module, groups: Collection[list[Weight]]) -> int:
    floats = sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    return floats + sum(group[0].parameter.numel() for group in groups if group[0].is_held)
