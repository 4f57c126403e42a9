"""What a `PaddleConfig` does. Each field is taken by the rule that it affects, or is refused."""

import dataclasses
from typing import Any

from jquant.config import values
from jquant.config.paddle import DEFAULTS, QLORA, WEIGHT_ONLY, PaddleConfig
from jquant.config.rules import Rule
from jquant.scheme import Scheme, Tile

_FP8_FORMATS = {"e4m3": "fp8", "e5m2": "fp8_e5m2"}
_WEIGHT_METHODS = ("abs_max_channel_wise", "abs_max", "groupwise", "group_wise")
_GROUPWISE_SIZE = 128
_SCOPE = (
    f"jquant quantizes weights only, by {', '.join((*WEIGHT_ONLY, *QLORA))} or quant_method 'fp8'"
)


@dataclasses.dataclass
class _Fields:
    """A config's fields, and which of them were read."""

    given: dict[str, Any]
    taken: set[str] = dataclasses.field(default_factory=set)

    def __getitem__(self, name: str) -> Any:
        self.taken.add(name)
        return self.given.get(name, DEFAULTS[name])


def read(config: PaddleConfig) -> tuple[Rule, ...]:
    fields = _Fields(config.to_diff_dict())
    choices = [(pattern, None) for pattern in fields["ignore_modules"] or ()]
    # The last algorithm that matches a layer wins, and the first rule.
    choices += reversed(_choices(fields))
    for name, value in fields.given.items():
        if name not in fields.taken:
            raise ValueError(
                f"{name}={value!r} would have no effect on what this config quantizes. Remove it. "
                f"{_SCOPE}."
            )
    if not any(scheme for _, scheme in choices):
        raise ValueError("The Paddle config quantizes nothing. Set 'weight_quantize_algo'.")
    return tuple(Rule(pattern, scheme, "regex", ("linear",)) for pattern, scheme in choices)


def _choices(fields: _Fields) -> list[tuple[str, Any]]:
    algorithm = fields["weight_quantize_algo"]
    if algorithm is None or algorithm == fields.given.get("quant_type"):
        algorithm = fields["quant_type"]
    if algorithm is None:
        return [] if fields["quant_method"] is None else [(".*", _block_fp8(fields))]
    algorithms = algorithm if isinstance(algorithm, dict) else {algorithm: [".*"]}
    schemes = {name: _scheme(name, fields) for name in algorithms}
    return [(pattern, schemes[name]) for name in algorithms for pattern in algorithms[name]]


def _scheme(algorithm: str, fields: _Fields) -> Scheme:
    if algorithm in WEIGHT_ONLY:
        return Scheme(algorithm.removeprefix("weight_only_"), _tile(fields), method="paddle")
    if algorithm not in QLORA:
        raise ValueError(f"{algorithm!r} is not supported: {_SCOPE}.")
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
    # Dynamic scales belong to no checkpoint, and float activations are the more accurate.
    if fields["activation_scheme"] not in (None, "dynamic"):
        raise ValueError(
            f"activation_scheme={fields['activation_scheme']!r} is not supported: {_SCOPE}."
        )
    outputs, inputs = fields["weight_block_size"] or (0, 0)
    return Scheme(name, (inputs, outputs) if inputs or outputs else (None, None), method="paddle")
