"""Which of a model's matrices can be packed, under what name, and in what shape."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jquant.array import trees
from jquant.array.views import View
from jquant.formats.spec import padding_for
from jquant.quantizer.tree import Site
from jquant.tracing.interpreter import CONVOLUTION
from jquant.transform.survey import Uses

# The parameters that go by their layer's name.
_MAIN_NAMES = ("kernel", "embedding", "weight", "w")
# Those that Flax's `quantize_model` packs whatever is done with them.
_WEIGHT_NAMES = re.compile(r"w[a-z\d]?|w_\w+|embedding|\w*(kernel|weight|proj|einsum)\w*")
# Rows of these are gathered too, by expert or by position, but they are small and need their bits.
_CONSTANT_NAMES = re.compile(r"(\w*_)?(b|bias|biases|scale|cos|sin|freqs)\d*(_\w*)?")


def sites_of(parameters: Sequence[Any], uses: Sequence[Uses], by_name: bool) -> dict[int, Site]:
    """By position, for each `convert.Parameter` that a rule could pack."""
    tied = defaultdict(list)
    for parameter, use in zip(parameters, uses, strict=True):
        tied[id(parameter.weight)].append(use)
    sites = {}
    for at, (path, weight, view) in enumerate(parameters):
        use, leaf = Uses.merged(tied[id(weight)]), _leaf(path)
        if by_name and not view:
            use = dataclasses.replace(use, convolutions=[], readers=_readers(use))
        kind = "embedding" if uses[at].lookups or leaf == "embedding" else "linear"
        if chosen := view or use.view or _guess(leaf, kind, use):
            optional = view is None and not _is_wanted(leaf, use, by_name)
            name = trees.dotted(path[:-1] if leaf in _MAIN_NAMES else path)
            # Flax has always had "" for a lone layer's weight, which seeds its rounding.
            sites[at] = Site(
                name or ("" if by_name else leaf), kind, weight, id(weight), chosen, optional
            )
    return sites


def is_weight_name(path: trees.Keys) -> bool:
    return bool(_WEIGHT_NAMES.fullmatch(_leaf(path)))


def is_dense(use: Uses) -> bool:
    return use.is_used and CONVOLUTION not in _readers(use)


def why_float(path: trees.Keys, use: Uses, site: Site | None) -> list[str]:
    """Why a matrix was not packed. Nothing if the config said so, or it is a stack of vectors."""
    if site is None:
        return [] if use.is_used else ["not used by the example call"]
    if not site.optional:
        return []
    if CONVOLUTION in _readers(use):
        cause = "a convolution's kernel"
    elif use.is_updated:
        cause = "state that the model updates"
    elif use.lookups:
        cause = "only looked up, and named like a constant"
    else:
        cause = f"used only by {' and '.join(dict.fromkeys(use.readers))}"
    return [f"{cause}, so only a rule that names it packs it"]


def _leaf(path: trees.Keys) -> str:
    return str(path[-1]) if path else ""


def _readers(use: Uses) -> list[str]:
    return use.readers + [CONVOLUTION] * bool(use.convolutions)


def _is_wanted(leaf: str, use: Uses, by_name: bool) -> bool:
    """Whether a rule for all layers takes it."""
    if use.view:
        is_constant = not (use.products or use.convolutions) and _CONSTANT_NAMES.fullmatch(leaf)
        return not (use.is_updated or is_constant)
    return by_name and CONVOLUTION not in use.readers and bool(_WEIGHT_NAMES.fullmatch(leaf))


def _guess(leaf: str, kind: str, use: Uses) -> View | None:
    """For a weight in no product: each layer as it is, or the squarest matrix if that is padded."""
    stack = tuple(use.shape[axis] for axis in use.stack)
    shape = tuple(size for axis, size in enumerate(use.shape) if axis not in use.stack)
    if len(shape) < 2 or leaf in ("bias", "scale") or not use.is_used:
        return None
    if padding_for(*shape[-2:]) != (0, 0):
        cuts = [(math.prod(shape[:at]), math.prod(shape[at:])) for at in range(1, len(shape))]
        shape = min(cuts, key=sum)
    return View(use.shape, stack + shape, -1 if kind == "embedding" else -2, use.stack)
