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
from jquant.quantizer.tree import CONVOLUTION_KERNEL, Site
from jquant.tracing.interpreter import CONVOLUTION
from jquant.transform.survey import Uses

# The parameters that go by their layer's name.
_MAIN_NAMES = ("kernel", "embedding", "weight", "w")
# Those that Flax's `quantize_model` packs whatever is done with them.
_WEIGHT_NAMES = re.compile(r"w[a-z\d]?|w_\w+|embedding|\w*(kernel|weight|proj|einsum)\w*")
# Rows of these are gathered too, by expert or by position, but they are small and need their bits.
_CONSTANT_NAMES = re.compile(r"(\w*_)?(b|bias|biases|scale|cos|sin|freqs)\d*(_\w*)?")
# A loop or a constant may pick a row of these, as it does of a stack of layers' gains.
_TABLE_NAMES = re.compile(r"(?i)emb|table|wte")
_ADAPTER_NAMES = re.compile(r"(?i)(^|[._/])lora($|[._/])")
# Padding to whole panels would make a narrower matrix, such as a router, no smaller.
_LEAST_SIDE = 16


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
        is_table = uses[at].lookups or leaf == "embedding" or _is_stepped_table(path, use)
        kind = "embedding" if is_table else "linear"
        if chosen := view or use.view or _guess(path, kind, use):
            spared = None if view or _is_wanted(path, use, by_name) else _cause(path, use)
            name = trees.dotted(path)
            name = name.rpartition(".")[0] if leaf in _MAIN_NAMES else name
            # Flax has always had "" for a lone layer's weight, which seeds its rounding.
            sites[at] = Site(
                name or ("" if by_name else leaf), kind, weight, id(weight), chosen, spared
            )
    return sites


def is_weight_name(path: trees.Keys) -> bool:
    return bool(_WEIGHT_NAMES.fullmatch(_leaf(path)))


def is_dense(use: Uses) -> bool:
    return use.is_used and CONVOLUTION not in _readers(use)


def why_float(use: Uses, site: Site | None) -> list[str]:
    """Why a matrix was not packed. Nothing if the config said so, or it is a stack of vectors."""
    if site is None:
        return [] if use.is_used else ["not used by the example call"]
    return [f"{site.spared}, so only a rule that names it packs it"] if site.spared else []


def is_unnamed_table(path: trees.Keys, use: Uses) -> bool:
    """Whether it is only looked up, and its name does not say that it was learned."""
    is_named = is_weight_name(path) or _is_table_name(path)
    return bool(use.lookups) and not (use.products or use.convolutions or is_named)


def _cause(path: trees.Keys, use: Uses) -> str:
    """Of a rule for all layers leaving it."""
    if CONVOLUTION in _readers(use):
        return CONVOLUTION_KERNEL
    if use.is_updated:
        return "state that the model updates"
    if use.view:
        return str(_why_spared(path, use))
    return f"used only by {' and '.join(dict.fromkeys(use.readers))}"


def _leaf(path: trees.Keys) -> str:
    """A flat dict's keys may be dotted paths themselves."""
    return trees.dotted(path).rpartition(".")[2]


def _is_table_name(path: trees.Keys) -> bool:
    return bool(_TABLE_NAMES.search(trees.dotted(path[-2:])))


def _readers(use: Uses) -> list[str]:
    return use.readers + [CONVOLUTION] * bool(use.convolutions)


def _is_wanted(path: trees.Keys, use: Uses, by_name: bool) -> bool:
    """Whether a rule for all layers takes it."""
    if use.view:
        return not (use.is_updated or _why_spared(path, use))
    is_named = by_name and CONVOLUTION not in use.readers and is_weight_name(path)
    return is_named or _is_stepped_table(path, use)


def _why_spared(path: trees.Keys, use: Uses) -> str | None:
    """Why a matrix that could be fused is better left in float."""
    if not (use.products or use.convolutions) and _CONSTANT_NAMES.fullmatch(_leaf(path)):
        return "only looked up, and named like a constant"
    if is_weight_name(path):
        return None
    if _ADAPTER_NAMES.search(trees.dotted(path)):
        return "an adapter, which may be trained"
    return (
        "too narrow to gain" if use.view and min(use.view.packed_shape[-2:]) < _LEAST_SIDE else None
    )


def _is_stepped_table(path: trees.Keys, use: Uses) -> bool:
    is_stepped = use.stack == (0,) and len(use.shape) == 2 and not use.view
    return is_stepped and _is_table_name(path) and _leaf(path) not in ("bias", "scale")


def _guess(path: trees.Keys, kind: str, use: Uses) -> View | None:
    """For a weight in no product: each layer as it is, or the squarest matrix if that is padded."""
    if _is_stepped_table(path, use):
        return View.plain(use.shape, -1)
    stack = tuple(use.shape[axis] for axis in use.stack)
    shape = tuple(size for axis, size in enumerate(use.shape) if axis not in use.stack)
    if len(shape) < 2 or _leaf(path) in ("bias", "scale") or not use.is_used:
        return None
    if padding_for(*shape[-2:]) != (0, 0):
        cuts = [(math.prod(shape[:at]), math.prod(shape[at:])) for at in range(1, len(shape))]
        shape = min(cuts, key=sum)
    return View(use.shape, stack + shape, -1 if kind == "embedding" else -2, use.stack)
