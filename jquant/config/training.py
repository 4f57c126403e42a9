"""The settings of MoQ, from keywords or from DeepSpeed's two dialects."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jquant.utils import patterns
from jquant.utils.errors import naming
from jquant.utils.textfiles import parse_json, read_json
from jquant.utils.values import boolean, choice, fields_of, integer, number, positive

# A float32 holds no more.
MOST_BITS = 24

DeepSpeedConfig = Mapping[str, Any] | str | os.PathLike[str]


class Track(NamedTuple):
    """Tensors that share a width. `modules` are searched for in their layers' names."""

    start_bits: int
    target_bits: int
    period: int
    modules: tuple[str, ...] = ("",)


class PowerIteration(NamedTuple):
    """When the search for an eigenvalue stops, and what keeps its vector finite."""

    max_iter: int = 100
    tol: float = 0.01
    stability: float = 1e-6


@dataclasses.dataclass(frozen=True)
class Moq:
    """What `jquant.training.moq` describes.

    Attributes:
        tracks: With `blocks`, one for each, and perhaps a last one for the tensors outside them.
        layer_num: DeepSpeed 0.6.5's, which sets its unit of time. None counts optimizer steps.
    """

    tracks: tuple[Track, ...]
    layer_num: int | None = None
    iteration: PowerIteration = dataclasses.field(default_factory=PowerIteration)
    offset: int = 0
    groups: int = 1
    symmetric: bool = True
    rounding: str = "nearest"
    later: bool = False
    change_ratio: float | None = None
    keep_floats: bool = False
    blocks: tuple[str, ...] = ()
    eigenvalue_every: int = 1
    seed: int = 0
    verbose: bool = False

    def __post_init__(self) -> None:
        for track in self.tracks:
            if track.target_bits > track.start_bits:
                raise ValueError(
                    f"target_bits={track.target_bits} is above start_bits={track.start_bits}, but "
                    "the width only falls. Swap them."
                )
            check_width(track.target_bits, self.symmetric, self.stochastic, self.later)

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"

    @property
    def tick(self) -> int:
        """How far an optimizer step moves the clock."""
        return 1 if self.layer_num is None else 6 * max(self.layer_num, 1)


def read_moq(config: DeepSpeedConfig | None, options: Mapping[str, Any]) -> Moq:
    """The settings that a config gives, or else the keywords."""
    if config is None:
        return _from_keywords(options)
    with naming("Beside a config"):
        extra = fields_of(options, optional=["keep_floats", "seed", "verbose"])
    if isinstance(config, str | os.PathLike):
        is_text = isinstance(config, str) and config.lstrip().startswith("{")
        config = parse_json(str(config)) if is_text else read_json(config)
    return dataclasses.replace(_from_config(fields_of(config, optional=None)), **_checked(extra))


def width(name: str, value: object) -> int:
    if not 1 <= (bits := integer(name, value)) <= MOST_BITS:
        raise ValueError(f"{name!r} is {value!r}, but must be from 1 to {MOST_BITS}.")
    return bits


def check_width(bits: int, symmetric: bool, stochastic: bool, later: bool) -> None:
    if later and bits < 3 and (stochastic or not symmetric):
        raise ValueError(
            f"At {bits} bits the later form is ternary or binary, and so must be symmetric with "
            "nearest rounding. Change those, or use 3 bits or more."
        )


def block_names(name: str, value: Any) -> tuple[str, ...]:
    listed = isinstance(value, Sequence) and not isinstance(value, str)
    if not (listed and all(isinstance(block, str) for block in value)):
        raise ValueError(f"{name!r} is {value!r:.80}, but must list names, as ['layers.0', ...].")
    return tuple(value)


def power_iteration(fields: Mapping[str, Any]) -> PowerIteration:
    return PowerIteration(**_checked({k: fields[k] for k in PowerIteration._fields if k in fields}))


def _from_keywords(options: Mapping[str, Any]) -> Moq:
    fields = _checked(fields_of(options, required=["target_bits"], optional=list(_READERS)))
    iteration = power_iteration(fields)
    track = Track(fields.get("start_bits", 16), fields["target_bits"], fields.get("period", 100))
    rest = {k: v for k, v in fields.items() if k not in (*Track._fields, *iteration._fields)}
    return Moq((track,) * (len(rest.get("blocks", ())) + 1), None, iteration, **rest)


def _from_config(config: Mapping[str, Any]) -> Moq:
    found = [key for key in _DIALECTS if key in config]
    if len(found) != 1:
        raise ValueError(
            f"A config for MoQ has exactly one of {' and '.join(map(repr, _DIALECTS))}, but this "
            f"has the keys {list(config)!r:.200}."
        )
    with naming(found[0]):
        moq = _DIALECTS[found[0]](config[found[0]])
    # In float16, DeepSpeed's optimizer updates a float32 copy, which MoQ leaves alone.
    half = _is_enabled(_section(config, "fp16", None))
    return dataclasses.replace(moq, keep_floats=moq.keep_floats or half)


def _quantize_training(section: object) -> Moq:
    own = ["quantize_bits", "quantize_schedule", "quantize_algo", "eigenvalue"]
    fields = fields_of(section, optional=[*_SHARED_KEYS, *own])
    shared = _shared(fields, _section(fields, "quantize_algo", ["q_type", "rounding"]), "q_type")
    bits = _section(fields, "quantize_bits", ["start_bits"], required=["target_bits"])
    schedule = _section(fields, "quantize_schedule", ["quantize_period", "schedule_offset"])
    track = _track(bits, positive("quantize_period", schedule.get("quantize_period", 1000)))
    offset = _count("schedule_offset", schedule.get("schedule_offset", 1000))
    hessian = _eigenvalue(_section(fields, "eigenvalue", _EIGENVALUE_KEYS))
    hessian["verbose"] |= shared["verbose"]
    return Moq((track,) * (len(hessian["blocks"]) or 1), offset=offset, **shared | hessian)


def _eigenvalue(fields: Mapping[str, Any]) -> dict[str, Any]:
    count = _count("layer_num", fields.get("layer_num", 0))
    if (enabled := _is_enabled(fields)) and not count:
        raise ValueError("'eigenvalue' is enabled, but 'layer_num' is 0. Give the count of blocks.")
    name, every = fields.get("layer_name", "bert.encoder.layer"), "gas_boundary_resolution"
    return dict(
        layer_num=count,
        blocks=tuple(f"{name}.{index}" for index in range(count)) if enabled else (),
        eigenvalue_every=positive(every, fields.get(every, 1)),
        iteration=power_iteration(fields),
        verbose=boolean("verbose", fields.get("verbose", False)),
    )


def _compression_training(section: object) -> Moq:
    methods = fields_of(section, required=["weight_quantization"], optional=None)
    for name in methods.keys() - {"weight_quantization"}:
        other = _section(methods, name, None)
        if _is_enabled(other) or _is_enabled(_section(other, "shared_parameters", None)):
            raise ValueError(f"{name!r} is enabled, but MoQ only quantizes weights. Turn it off.")
    parts = _section(methods, "weight_quantization", [], ["shared_parameters", "different_groups"])
    own = ["quantize_weight_in_forward", "schedule_offset", "quantization_type", "rounding"]
    fields = _section(parts, "shared_parameters", [*_SHARED_KEYS, *own])
    shared = _shared(fields, fields, "quantization_type")
    groups = _section(parts, "different_groups", None)
    if not (tracks := tuple(_group(name, group) for name, group in groups.items())):
        raise ValueError("'different_groups' is empty, so nothing is quantized. Add a group.")
    if boolean(own[0], fields.get(own[0], False)):
        # Rounded weights whose updates go to a float copy are a straight-through quantizer.
        tracks = tuple(track._replace(start_bits=track.target_bits) for track in tracks)
        shared |= dict(keep_floats=True, change_ratio=None)
    offset = _count("schedule_offset", fields.get("schedule_offset", 0))
    return Moq(tracks, offset=offset, later=True, **shared)


def _group(name: str, group: object) -> Track:
    with naming(repr(name)):
        fields = fields_of(group, required=["params"], optional=["modules"])
        params = _section(fields, "params", ["quantization_period"], ["start_bits", "target_bits"])
        period = positive("quantization_period", params.get("quantization_period", 1))
        modules = fields.get("modules", "*")
        modules = modules if isinstance(modules, list | tuple) else [modules]
        return _track(params, period)._replace(modules=tuple(map(_pattern, modules)))


def _pattern(text: Any) -> str:
    if text == "*":
        return ""
    with naming("modules"):
        patterns.check(text)
    return text


def _shared(fields: Mapping[str, Any], algorithm: Mapping[str, Any], kind: str) -> dict[str, Any]:
    if not _is_enabled(fields):
        raise ValueError("it is not enabled, and would quantize nothing. Set 'enabled' to true.")
    mixing = _section(fields, "fp16_mixed_quantize", ["enabled", "quantize_change_ratio"])
    ratio = _fraction("quantize_change_ratio", mixing.get("quantize_change_ratio", 0.001))
    symmetry = choice(kind, algorithm.get(kind, "symmetric"), ("symmetric", "asymmetric"))
    return dict(
        groups=positive("quantize_groups", fields.get("quantize_groups", 1)),
        symmetric=symmetry == "symmetric",
        rounding=_rounding("rounding", algorithm.get("rounding", "nearest")),
        change_ratio=ratio if _is_enabled(mixing) else None,
        verbose=boolean("quantize_verbose", fields.get("quantize_verbose", False)),
    )


def _track(bits: Mapping[str, Any], period: int) -> Track:
    start = width("start_bits", bits.get("start_bits", 16))
    return Track(start, width("target_bits", bits["target_bits"]), period)


def _section(
    fields: Mapping[str, Any],
    key: str,
    optional: Sequence[str] | None,
    required: Sequence[str] = (),
) -> dict[str, Any]:
    with naming(key):
        return fields_of(fields.get(key) or {}, required, optional)


def _is_enabled(fields: Mapping[str, Any]) -> bool:
    return boolean("enabled", fields.get("enabled", False))


def _checked(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _READERS[name](name, value) for name, value in fields.items()}


def _count(name: str, value: object) -> int:
    if (result := integer(name, value)) < 0:
        raise ValueError(f"{name!r} is {value!r}, but must be 0 or more.")
    return result


def _fraction(name: str, value: object) -> float:
    if not 0 <= (result := number(name, value)) <= 1:
        raise ValueError(f"{name!r} is {value!r}, but must be from 0 to 1.")
    return result


def _rounding(name: str, value: object) -> str:
    return choice(name, value, ("nearest", "stochastic"))


_READERS: dict[str, Any] = {
    **dict.fromkeys(["start_bits", "target_bits"], width),
    **dict.fromkeys(["period", "groups", "eigenvalue_every", "max_iter"], positive),
    **dict.fromkeys(["offset", "seed"], _count),
    **dict.fromkeys(["symmetric", "later", "keep_floats", "verbose"], boolean),
    **dict.fromkeys(["tol", "stability"], _fraction),
    "change_ratio": lambda name, value: None if value is None else _fraction(name, value),
    "rounding": _rounding,
    "blocks": block_names,
}
_DIALECTS = {"quantize_training": _quantize_training, "compression_training": _compression_training}
# 'quantizer_kernel' chooses between two of DeepSpeed's routines, where jquant has one.
_SHARED_KEYS = [
    *("enabled", "quantize_groups", "fp16_mixed_quantize", "quantize_verbose", "quantizer_kernel")
]
_EIGENVALUE_KEYS = [
    *("enabled", "verbose", "gas_boundary_resolution", "layer_name", "layer_num"),
    *PowerIteration._fields,
]
