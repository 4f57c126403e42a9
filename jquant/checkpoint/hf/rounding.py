"""Puts into effect the rounding that an imported checkpoint asks for.

A method's reader has noted it by layer: the `rounding` in words, and the file's static scales.
"""

import dataclasses
import re
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from jquant.formats.activations import Activations, CacheRounding
from jquant.formats.plain import PlainTensor
from jquant.utils.errors import naming

Notes = Mapping[str, Mapping[str, Any]]
# With the peak of static activations: one, or one for each expert.
Rounding = tuple[Activations, list[float]]

_WORDS = re.compile(
    r"(?P<format>int8|fp8) per (?:(?P<unit>token|tensor|attn_head)|group of (?P<group>\d{1,9})), "
    r"(?P<when>dynamic|static)"
    r"(?P<bnb>, outliers from (?P<threshold>[\d.]+) in float|, no outliers)?"
)
# The names of the scales of a layer's keys, and of its values.
_CACHE_SCALES = (
    ("k_scale", "kv_scale", "k_proj.output_scale"),
    ("v_scale", "kv_scale", "v_proj.output_scale"),
)


def layer_roundings(notes: Notes, tensors: Container[str]) -> dict[str, Rounding]:
    """By the name of a weight. A stack of experts may have no `.weight` in its name."""
    roundings = {}
    for layer, fields in notes.items():
        if "rounding" in fields and layer != "kv_cache":
            with naming(layer):
                how = _read_words(fields["rounding"])
                name = layer if layer in tensors else f"{layer}.weight"
                roundings[name] = how, _peaks(fields, how) if how.is_static else []
    if lost := [name for name in roundings if name not in tensors]:
        warnings.warn(
            f"The checkpoint asks to round the inputs of {lost[0]!r:.120}, but has no such tensor "
            f"({len(lost)} in all). Give activations=True for the checkpoint that it came from.",
            stacklevel=2,
        )
    return roundings


def with_rounding(tensor: PlainTensor, how: Activations, peaks: list[float]) -> PlainTensor:
    stack = tensor.shape[:-2]
    if len(peaks) > 1 and (len(peaks),) != stack:
        raise ValueError(f"static activations need one input_scale, not {len(peaks)}.")
    extra = {"input_peak": np.resize(np.array(peaks, np.float32), (*stack, 1, 1))} if peaks else {}
    return dataclasses.replace(tensor, parts={**tensor.parts, **extra}, activations=how)


def joined_notes(members: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Those of a stack, from those of its experts."""
    scales = (part for part, value in members[0].items() if isinstance(value, list))
    return {**members[0], **{p: [x for each in members for x in each.get(p, ())] for p in scales}}


def cache_rounding(notes: Notes) -> CacheRounding | None:
    """An `fp8` checkpoint asks for an fp8 cache by having scales for it."""
    scales = {f"{layer}.{part}": v for layer, fields in notes.items() for part, v in fields.items()}
    keys, values = (_by_block(scales, names) for names in _CACHE_SCALES)
    if "kv_cache" not in notes and not keys:
        return None
    with naming("kv_cache"):
        words = scales.get("kv_cache.rounding", "fp8 per tensor, static")
        asked = _read_words(words)
        if asked.group or asked.scale == "tensor":
            raise _unsupported(words)
        cache = CacheRounding(Activations(asked.format, asked.scale))
        if not asked.is_static:
            return cache
        if not keys or keys.keys() != values.keys():
            raise ValueError("its k_scale or v_scale is missing, so the checkpoint is incomplete.")
        steps = cache.with_peaks([[keys[block], values[block]] for block in sorted(keys)])
        return cache.with_peaks(np.array(steps.peaks) * cache.how.top)


def _by_block(scales: Mapping[str, Any], names: tuple[str, ...]) -> dict[int, Any]:
    found = {key: re.search(r"\.(\d{1,9})\.", key) for key in scales if key.endswith(names)}
    return {int(number[1]): scales[key] for key, number in found.items() if number}


def _read_words(words: object) -> Activations:
    if (match := _WORDS.fullmatch(str(words))) is None:
        raise _unsupported(words)
    # compressed-tensors uses every int8 code, and bitsandbytes leaves out -128.
    how = Activations(match["format"], full_range=match["format"] == "int8" and not match["bnb"])
    if match["when"] == "static":
        return dataclasses.replace(how, scale="abs_max")
    # bitsandbytes counts the threshold itself as an outlier.
    threshold = np.nextafter(np.float32(match["threshold"] or 0), np.float32(0)).item()
    scale, group = "tensor" if match["unit"] == "tensor" else "token", int(match["group"] or 0)
    return dataclasses.replace(how, scale=scale, group=group, threshold=threshold)


def _peaks(fields: Mapping[str, Any], how: Activations) -> list[float]:
    match fields.get("input_scale", fields.get("activation_scale")):
        case [_, *_] as steps if all(type(s) in (int, float) and abs(s) < 1e35 for s in steps):
            return [step * how.top for step in steps]
        case other:
            raise ValueError(f"static activations need one input_scale, not {other!r:.80}.")


def _unsupported(words: object) -> ValueError:
    return ValueError(
        f"the file asks for {words!r:.120}, but jquant rounds only inputs, and to symmetric int8 "
        "or fp8. Leave out activations=True, to run them in float."
    )
