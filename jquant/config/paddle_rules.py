"""What a `PaddleConfig` does. Each field is taken by the rule that it affects, or is refused."""

import dataclasses
from typing import Any

from jquant.config.paddle import DEFAULTS, QLORA, STATIC, WEIGHT_ONLY, PaddleConfig, observer
from jquant.config.rules import Reading, Rule
from jquant.formats.activations import ALPHA, Activations, CacheRounding
from jquant.formats.scheme import Scheme, Tile
from jquant.utils import values

_FP8_FORMATS = {"e4m3": "fp8", "e5m2": "fp8_e5m2"}
_WEIGHT_METHODS = ("abs_max_channel_wise", "abs_max", "groupwise", "group_wise")
_GROUPWISE_SIZE = 128
_ROUND_TYPES = ("ties-to-even", "ties-away")


@dataclasses.dataclass
class _Fields:
    """A config's fields, and which of them were read."""

    given: dict[str, Any]
    taken: set[str] = dataclasses.field(default_factory=set)

    def __getitem__(self, name: str) -> Any:
        self.taken.add(name)
        return self.given.get(name, DEFAULTS[name])


def read(config: PaddleConfig) -> Reading:
    fields = _Fields(config.to_diff_dict())
    if observer(config) == "avg":
        fields.given["act_quant_method"] = "avg"
    choices = [(pattern, None) for pattern in fields["ignore_modules"] or ()]
    # The last algorithm that matches a layer wins, and the first rule.
    choices += reversed(_choices(fields))
    cache = _cache(fields)
    for name, value in fields.given.items():
        if name not in fields.taken:
            raise ValueError(
                f"{name}={value!r} would have no effect on what this config quantizes, by "
                f"{_algorithm(fields) or fields['quant_method']!r}. Remove it."
            )
    if not any(scheme for _, scheme in choices):
        raise ValueError("The Paddle config quantizes nothing. Set 'weight_quantize_algo'.")
    return tuple(Rule(pattern, scheme, "regex", ("linear",)) for pattern, scheme in choices), cache


def _algorithm(fields: _Fields) -> Any:
    """A `quant_type` stands for the algorithm, unless the two disagree."""
    algorithm, kind = fields["weight_quantize_algo"], fields.given.get("quant_type")
    agree = algorithm in (None, kind) or (algorithm == "a8w8" and kind in STATIC)
    return fields["quant_type"] if agree else algorithm


def _choices(fields: _Fields) -> list[tuple[str, Any]]:
    if (algorithm := _algorithm(fields)) is None:
        return [] if fields["quant_method"] is None else [(".*", _block_fp8(fields))]
    algorithms = algorithm if isinstance(algorithm, dict) else {algorithm: [".*"]}
    schemes = {name: _scheme(name, fields) for name in algorithms}
    return [(pattern, schemes[name]) for name in algorithms for pattern in algorithms[name]]


def _scheme(algorithm: str, fields: _Fields) -> Scheme:
    rounding: dict[str, Any] = {}
    if algorithm in WEIGHT_ONLY:
        scheme = Scheme(algorithm.removeprefix("weight_only_"), _tile(fields), method="paddle")
    elif algorithm in QLORA:
        scheme = _qlora(algorithm, fields)
    elif algorithm == "llm.int8":
        scheme = Scheme("int8", (None, 1), method="paddle")
        rounding = dict(format="int8", rounding="ties-away", threshold=_threshold(fields))
    elif algorithm in STATIC:
        fp8 = algorithm.endswith("fp8")
        name, tile = ("fp8", _fp8_tile(fields)) if fp8 else ("int8", _tile(fields))
        scheme = Scheme(name, tile, method="paddle")
        rounding = dict(format=name, scale=fields["act_quant_method"], rounding=_ties(fields))
    else:
        scheme, rounding = _trainable(algorithm, fields)
    how = Activations(**rounding, **_transforms(fields))
    return dataclasses.replace(scheme, activations=None if how == Activations() else how)


def _trainable(algorithm: str, fields: _Fields) -> tuple[Scheme, dict[str, Any]]:
    """What such a layer is once it is trained. `config.recipe` reads how to train it."""
    fields.taken |= {"apply_online_actscale_step", "actscale_moving_rate", "scale_epsilon"}
    if algorithm == "fp8linear":
        fields.taken |= {"quant_input_grad", "quant_weight_grad", "fp8_format_type"}
        return Scheme("fp8", (None, None), method="paddle"), dict(format="fp8", scale="abs_max")
    scheme = Scheme("int8" if algorithm == "a8w8linear" else "int4", (None, 1), method="paddle")
    return scheme, dict(format="int8", scale="abs_max", full_range=True)


def _transforms(fields: _Fields) -> dict[str, Any]:
    options = dict(shift=fields["shift"], smooth=ALPHA * fields["smooth"])
    if any(options.values()):
        options["only_after_norms"] = not fields["shift_smooth_all_linears"]
    if fields["apply_hadamard"]:
        options["hadamard"] = values.positive("hadamard_block_size", fields["hadamard_block_size"])
    return options


def _cache(fields: _Fields) -> CacheRounding | None:
    if "c8" not in fields.given.get("quant_type", "") or "quant_type" not in fields.taken:
        return None
    return CacheRounding(Activations("int8", "abs_max", rounding=_ties(fields)))


def _ties(fields: _Fields) -> str:
    return _ROUND_TYPES[values.integer("quant_round_type", fields["quant_round_type"], (0, 1))]


def _threshold(fields: _Fields) -> float:
    if (threshold := fields["llm_int8_threshold"]) <= 0:
        raise ValueError(
            f"llm_int8_threshold={threshold} makes every feature an outlier. Raise it, or use "
            "'weight_only_int8'."
        )
    return threshold


def _fp8_tile(fields: _Fields) -> Tile:
    """One scale a matrix, unless the config says otherwise."""
    return (
        _tile(fields)
        if fields.given.keys() & {"weight_quant_method", "group_size"}
        else (None, None)
    )


def _qlora(algorithm: str, fields: _Fields) -> Scheme:
    block = fields["qlora_weight_blocksize"]
    if block < 64 or block & block - 1:
        raise ValueError(f"'qlora_weight_blocksize' is {block}, but must be 64, 128, 256, ...")
    name = "qlora_weight_double_quant_block_size"
    shared = values.positive(name, fields[name]) if fields["qlora_weight_double_quant"] else 0
    table = "nf4" if algorithm == "nf4" else "bnb_fp4"
    return Scheme(table, (1, block), method="paddle", double_quant=shared)


def _tile(fields: _Fields) -> Tile:
    method = values.choice("weight_quant_method", fields["weight_quant_method"], _WEIGHT_METHODS)
    if method == "abs_max":
        return None, None
    if fields["group_size"] != -1:
        return values.positive("group_size", fields["group_size"]), 1
    return (None if method == "abs_max_channel_wise" else _GROUPWISE_SIZE), 1


def _block_fp8(fields: _Fields) -> Scheme:
    values.choice("quant_method", fields["quant_method"], ["fp8"])
    name = _FP8_FORMATS[values.choice("fmt", fields["fmt"] or "e4m3", _FP8_FORMATS)]
    outputs, inputs = fields["weight_block_size"] or (0, 0)
    scheme = Scheme(name, (inputs, outputs) if inputs or outputs else (None, None), method="paddle")
    if (when := fields["activation_scheme"]) is None:
        return scheme
    if values.choice("activation_scheme", when, ("dynamic", "static")) == "static":
        return dataclasses.replace(scheme, activations=Activations("fp8", "abs_max"))
    return dataclasses.replace(scheme, activations=Activations("fp8", group=inputs))
