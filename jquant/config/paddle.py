"""PaddleNLP's `QuantizationConfig`: its fields, and their JSON. `paddle_rules` gives the effect."""

import dataclasses
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jquant.formats.activations import OBSERVERS
from jquant.utils import limits, patterns, values
from jquant.utils.errors import naming, suggest

WEIGHT_ONLY = ("weight_only_int8", "weight_only_int4")
QLORA = ("nf4", "fp4")
_UNMERGEABLE = (*WEIGHT_ONLY, "llm.int8", "a8w8")
_ALGORITHMS = (*_UNMERGEABLE, *QLORA, "a8w8linear", "a8w4linear", "fp8linear")
STATIC = ("a8w8", "a8w8c8", "a8w8_fp8", "a8w8c8_fp8")
_QUANT_TYPES = (*WEIGHT_ONLY, *STATIC)
_GRADIENT_TYPES = {"hybrid": "float8_e5m2", "e4m3": "float8_e4m3fn"}
_READERS: dict[type, Any] = {bool: values.boolean, int: values.integer, float: values.number}


@dataclasses.dataclass(init=False)
class PaddleConfig:
    """PaddleNLP's `QuantizationConfig`, with the same fields, defaults and methods.

    It serves wherever a config is taken. It holds any setting that PaddleNLP does; one that jquant
    cannot carry out raises when the config is used. Unknown keywords get a warning.

    Args:
        *args: The fields, in the order below.
        **kwargs: The fields, by name. None stands for a field's default.

    Attributes:
        weight_quantize_algo: `"weight_only_int8"`, `"weight_only_int4"`, `"nf4"`, `"fp4"`,
            `"llm.int8"` or `"a8w8"`; for training, `"a8w8linear"`, `"a8w4linear"` or `"fp8linear"`;
            or a dict from these to regular expressions over layers' names.
        quant_type: A weight-only algorithm; or `"a8w8"`, `"a8w8c8"`, `"a8w8_fp8"` or
            `"a8w8c8_fp8"`, which round activations by static scales, and so need `calibrate=`.
        shift: Whether to centre the inputs of layers that follow a norm.
        smooth: Whether to smooth them.
        shift_smooth_all_linears: Extends those two to every linear layer.
        quant_round_type: For static activations, 0 rounds ties to even, and 1 away from zero.
        llm_int8_threshold: In `"llm.int8"`, a feature that passes it stays float.
        qlora_weight_double_quant: Whether the scales of nf4 and fp4 take 8 bits.
        qlora_weight_blocksize: In nf4 and fp4, the weights to a scale.
        qlora_weight_double_quant_block_size: The most 8-bit scales that share a float32 factor.
        weight_quant_method: One scale for each output (`"abs_max_channel_wise"`), for the matrix
            (`"abs_max"`), or for each group (`"groupwise"`).
        act_quant_method: The observer of static activations: `"abs_max"`, `"avg"` or
            `"abs_max_channel_wise"`.
        activation_scheme: With `quant_method`, rounds activations: `"dynamic"` or `"static"`.
        fmt: With `quant_method`, the type of the weights: `"e4m3"` or `"e5m2"`.
        quant_method: `"fp8"` gives 8-bit floats, with a float32 scale for each block.
        weight_block_size: That block, as [outputs, inputs]. None is the whole matrix.
        dtype: Must stay None. Weights decode to the type that they had.
        ignore_modules: Regular expressions for the layers that stay float.
        group_size: In the weight-only algorithms and `"a8w8"`, the inputs to a scale; -1 is all.
        apply_hadamard: Whether to rotate inputs and weights.
        hadamard_block_size: The size of that rotation's blocks.
        quant_input_grad: Whether `"fp8linear"` rounds the output's gradient, for the input's.
        quant_weight_grad: The same, for the weight's.
        apply_online_actscale_step: In training, for how many calls a batch uses its own scale.
        actscale_moving_rate: After those, a batch's weight in the stored scale's moving average.
        fp8_format_type: Rounded gradients are e5m2 under `"hybrid"`, or else `"e4m3"`.
        scale_epsilon: In training, is added to every scale.
    """

    weight_quantize_algo: str | dict[str, list[str]] | None = None
    quant_type: str | None = None
    shift: bool = False
    smooth: bool = False
    shift_smooth_all_linears: bool = False
    quant_round_type: int = 0
    llm_int8_threshold: float = 6.0
    qlora_weight_double_quant: bool = False
    qlora_weight_blocksize: int = 64
    qlora_weight_double_quant_block_size: int = 256
    weight_quant_method: str = "abs_max_channel_wise"
    act_quant_method: str = "abs_max"
    activation_scheme: str | None = None
    fmt: str | None = None
    quant_method: str | None = None
    weight_block_size: list[int] | None = None
    dtype: str | None = None
    ignore_modules: list[str] | None = None
    group_size: int = -1
    apply_hadamard: bool = False
    hadamard_block_size: int = 32
    quant_input_grad: bool = False
    quant_weight_grad: bool = False
    apply_online_actscale_step: int = 200
    actscale_moving_rate: float = 0.01
    fp8_format_type: str = "hybrid"
    scale_epsilon: float = 1e-8

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = values.fields_of(kwargs, optional=None)
        if len(args) > len(DEFAULTS) or given.keys() & list(DEFAULTS)[: len(args)]:
            raise ValueError("PaddleConfig was given a field twice, or too many. Use keywords.")
        for name, value in (DEFAULTS | dict(zip(DEFAULTS, args, strict=False)) | given).items():
            if name in DEFAULTS:
                setattr(self, name, _read(name, value))
            else:
                message = f"The Paddle config's unknown key {name!r} has no effect."
                warnings.warn(message + suggest(name, DEFAULTS), stacklevel=2)
        # As in PaddleNLP, the field records "avg" as "abs_max", since both end in one number.
        self._averages = self.act_quant_method == "avg"
        self.act_quant_method = self.act_quant_method.replace("avg", "abs_max")

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """Builds a config from its fields.

        Args:
            config_dict: Fields by name, as `to_dict` gives them.
            return_unused_kwargs: Whether to hand back the `kwargs` that name no field, which
                otherwise get a warning.
            **kwargs: Fields that override those of `config_dict`.

        Returns:
            The config; or with `return_unused_kwargs`, the config and a dict of those keywords.
        """
        unused = {k: v for k, v in kwargs.items() if return_unused_kwargs and k not in DEFAULTS}
        overrides = {key: value for key, value in kwargs.items() if key not in unused}
        fields = values.fields_of(config_dict, optional=None) | overrides
        config = cls(**{str(key): value for key, value in fields.items()})
        return (config, unused) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        """Every field."""
        return dataclasses.asdict(self)

    def to_diff_dict(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {name: value for name, value in self.to_dict().items() if value != DEFAULTS[name]}

    def to_json_string(self, use_diff: bool = True) -> str:
        """Writes the config as JSON.

        Args:
            use_diff: Whether to leave out the fields that are at their defaults.

        Returns:
            JSON with sorted fields. The algorithms of a dict keep their order, which has meaning.
        """
        fields = self.to_diff_dict() if use_diff else self.to_dict()
        return json.dumps(dict(sorted(fields.items())), indent=2) + "\n"

    def to_json_file(self, json_file_path: str | os.PathLike[str]) -> None:
        """Writes every field, as JSON.

        Args:
            json_file_path: The file to write, or to replace.
        """
        Path(json_file_path).write_text(self.to_json_string(use_diff=False), encoding="utf-8")

    @property
    def fp8_format(self) -> dict[str, str]:
        """The 8-bit float types of weights, activations and gradients."""
        kind = values.choice("fp8_format_type", self.fp8_format_type, _GRADIENT_TYPES)
        forward = "float8_e4m3fn"
        return {"weight": forward, "activation": forward, "grad_output": _GRADIENT_TYPES[kind]}

    def is_weight_quantize(self) -> bool:
        """Whether an algorithm is set."""
        return self.weight_quantize_algo is not None

    def is_support_merge_tensor_parallel(self) -> bool:
        """Whether PaddleNLP can merge tensor-parallel shards of such a checkpoint."""
        return self.weight_quantize_algo not in _UNMERGEABLE


DEFAULTS: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(PaddleConfig)}


def observer(config: PaddleConfig) -> str:
    """The `act_quant_method` that was asked for."""
    method = config.act_quant_method
    return "avg" if config._averages and method == "abs_max" else method


def _read(name: str, value: Any) -> Any:
    if value is None:
        return DEFAULTS[name]
    match name:
        case "weight_quantize_algo" if isinstance(value, Mapping):
            algorithms = values.fields_of(value, optional=_ALGORITHMS)
            return {key: _patterns(key, listed) for key, listed in algorithms.items()}
        case "weight_quantize_algo":
            return values.choice(name, value, _ALGORITHMS)
        case "quant_type":
            return values.choice(name, value, _QUANT_TYPES)
        case "act_quant_method":
            return values.choice(name, value, OBSERVERS)
        case "ignore_modules":
            return _patterns(name, value)
        case "weight_block_size":
            if not isinstance(value, list | tuple) or len(value) != 2:
                raise ValueError(f"{name!r} is {value!r:.80}, but must be [rows, columns].")
            return [values.integer(name, side) for side in value]
    reader = _READERS.get(type(DEFAULTS[name]))
    return reader(name, value) if reader else values.word(value)


def _patterns(name: str, value: Any) -> list[str]:
    listed = list(value) if isinstance(value, list | tuple) else [value]
    with naming(repr(name)):
        limits.check(len(listed), limits.RULES, "patterns")
        for pattern in listed:
            patterns.check(pattern)
    return listed
