"""Finds a config's file, and tells its dialect from its keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jquant.checkpoint import safetensors_files
from jquant.config import deepspeed, native, paddle, paddle_rules
from jquant.config.rules import Reading
from jquant.utils.errors import suggest
from jquant.utils.values import fields_of, word

_FILES = ("quant_config.json", "quantize_config.json", "config.json")
_SECTION = "quantization_config"
_MARKS = ("rules", "bits", "weight_quantization", "weight_quantize_algo", _SECTION)


def read(fields: dict[str, Any]) -> Reading:
    method = word(fields.get("quant_method"))
    if is_native(fields):
        return native.read(fields)
    if fields.keys() & {"weight_quantization", "zero_optimization"}:
        return deepspeed.read_int(fields), None
    if method == "gptq" or (method is None and fields.keys() & {"desc_act", "sym"}):
        raise _already_quantized("GPTQ")
    if method not in (None, "deepspeedfp", "fp8"):
        raise _already_quantized(repr(method))
    if "bits" in fields or method == "deepspeedfp":
        return deepspeed.read_fp(fields), None
    if fields.keys() - {"group_size", "dtype"} & paddle.DEFAULTS.keys():
        return paddle_rules.read(paddle.PaddleConfig.from_dict(fields))
    hint = suggest(next(iter(fields)), _MARKS) if 0 < len(fields) < 4 else ""
    raise ValueError(
        f"the keys {list(fields)!r:.200} are of no known config.{hint} A config has 'rules' "
        "(jquant), 'bits' (DeepSpeedFP), 'weight_quantization' (DeepSpeed) or "
        f"'weight_quantize_algo' (PaddleNLP), at the top or under {_SECTION!r}."
    )


def is_native(fields: Mapping[str, Any]) -> bool:
    return "rules" in fields or ("kv_cache" in fields and "quant_method" not in fields)


def section(config: object) -> dict[str, Any]:
    """The fields about quantization, which a model's config.json keeps under one key."""
    fields = fields_of(config, optional=None)
    return fields_of(fields[_SECTION], optional=None) if fields.get(_SECTION) else fields


def locate(path: Path) -> Path:
    """The config's file, given that or its folder."""
    if not path.is_dir():
        return path
    for name in _FILES:
        if (path / name).is_file():
            return path / name
    raise FileNotFoundError(f"{path} holds none of {', '.join(_FILES)}. Name the config's file.")


def refuse_gptq_weights(file: Path, config: Mapping[str, Any]) -> None:
    """An old GPTQ config has DeepSpeedFP's file name and keys. Only its tensors tell."""
    if file.name in _FILES and section(config).keys() & {"bits", "quant_method"} == {"bits"}:
        names = (name for other in file.parent.iterdir() for name in _tensor_names(other))
        if any(name.endswith("qweight") for name in names):
            raise _already_quantized("GPTQ")


def _tensor_names(file: Path) -> set[str]:
    if file.name.endswith(".index.json"):
        return set(safetensors_files.read_index(file))
    return set(safetensors_files.scan(file)[0]) if file.suffix == ".safetensors" else set()


def _already_quantized(method: str) -> ValueError:
    return ValueError(
        f"this describes a checkpoint that {method} has quantized already, and says nothing of "
        "how to quantize. Open its folder with jquant.load or jquant.load_model, with no config."
    )
