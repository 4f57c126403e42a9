"""The frequencies of rotary position embeddings, with transformers' scalings for long contexts."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np

from jquant.utils.options import Options


@dataclasses.dataclass(frozen=True)
class Rope:
    """How fast each pair of a head's features turns.

    Attributes:
        frequencies: Radians a position. If they are too few for a head, its last features stay.
        gain: Multiplies the rotated features.
        threshold: Sequences longer than this use `long_frequencies`, or else stretch the base by
            `dynamic_factor`. None if the length has no effect.
        reach: The length that the scaling is meant for, if that can pass the config's own context.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0
    threshold: int | None = None
    long_frequencies: tuple[float, ...] | None = None
    dynamic_factor: float = 1.0
    reach: int = 0

    def turns_alike(self, length: int, other: int) -> bool:
        """Whether sequences of these lengths rotate a position by the same angles."""
        if self.threshold is None or max(length, other) <= self.threshold:
            return True
        return self.long_frequencies is not None and min(length, other) > self.threshold


def read_rope(
    config: Options,
    depth: int,
    context: int,
    aliases: Mapping[str, str] | None = None,
    is_partial: bool = False,
) -> Rope:
    """`aliases` rename scalings. If `is_partial`, the model may leave a head's last features."""
    fields = config.get("rope_scaling") or config.get("rope_parameters", {})
    config.get("rope_parameters")
    if not isinstance(fields, dict):
        raise ValueError(f"the RoPE parameters must be an object, not {fields!r:.80}.")
    options, names = Options(fields), {name: name for name in _SCALINGS} | dict(aliases or {})
    kind = names[options.choice("rope_type", names, options.get("type", "default"))]
    if is_partial:
        depth = _turned_features(config, options, depth)
    for source in () if is_partial else (config, options):
        # In the other architectures, only transformers' scalings read it.
        if kind != "default" or source.fields.get("partial_rotary_factor") == 1:
            source.fixed("partial_rotary_factor", 1)
    base = options.number("rope_theta", config.number("rope_theta", 10000))
    if base <= 1:
        raise ValueError(f"rope_theta must be above 1, not {base}.")
    trained = options.size("original_max_position_embeddings", context)
    trained = config.size("original_max_position_embeddings", trained)
    frequencies = base ** -(np.arange(0, depth, 2) / depth)
    rope = _SCALINGS[kind](frequencies, options, trained, context)
    options.warn_of_unread(harmless=["finetuned"])
    return rope


def _turned_features(config: Options, options: Options, depth: int) -> int:
    share = options.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    if (turned := int(depth * share)) % 2 or not 4 <= turned <= depth:
        raise ValueError(
            f"partial_rotary_factor={share} gives RoPE {turned} of a head's {depth} features, but "
            "it needs an even number from 4 up."
        )
    return turned


def _default(frequencies: np.ndarray, options: Options, trained: int, context: int) -> Rope:
    return Rope(tuple(frequencies))


def _linear(frequencies: np.ndarray, options: Options, trained: int, context: int) -> Rope:
    return Rope(tuple(frequencies / options.number("factor")))


def _dynamic(frequencies: np.ndarray, options: Options, trained: int, context: int) -> Rope:
    factor = options.number("factor")
    return Rope(tuple(frequencies), 1, context, dynamic_factor=factor, reach=int(context * factor))


def _llama3(frequencies: np.ndarray, options: Options, trained: int, context: int) -> Rope:
    """Slows the pairs that turned only a few times over the trained length."""
    turns = frequencies * trained / (2 * math.pi)
    bounds = options.number("low_freq_factor"), options.number("high_freq_factor")
    return Rope(tuple(frequencies * np.interp(turns, bounds, (1 / options.number("factor"), 1))))


def _yarn(frequencies: np.ndarray, options: Options, trained: int, context: int) -> Rope:
    """As llama3, but the blend is linear in the pair's index."""
    factor = options.number("factor", context / trained)
    turns = np.array([options.number("beta_fast", 32), options.number("beta_slow", 1)])
    first, last = np.log(trained / (2 * math.pi * turns)) / -math.log(frequencies[1])
    if options.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    slowed = np.clip((np.arange(len(frequencies)) - first) / (last - first or 1e-3), 0, 1)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weights = [options.get(name) and options.number(name) for name in ("mscale", "mscale_all_dim")]
    default = gain(weights[0]) / gain(weights[1]) if all(weights) else gain(1)
    scaled = frequencies * (1 - slowed + slowed / factor)
    return Rope(
        tuple(scaled), options.number("attention_factor", default), reach=int(trained * factor)
    )


def _longrope(frequencies: np.ndarray, options: Options, trained: int, context: int) -> Rope:
    def divided(name: str) -> tuple[float, ...]:
        return tuple(frequencies / np.array(options.numbers(name, len(frequencies))))

    factor = max(options.number("factor", context / trained), 1)
    gain = options.number("attention_factor", math.sqrt(1 + math.log(factor, max(trained, 2))))
    return Rope(divided("short_factor"), gain, trained, divided("long_factor"))


_SCALINGS: dict[str, Callable[[np.ndarray, Options, int, int], Rope]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
