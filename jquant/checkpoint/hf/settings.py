"""Finds a model's `quantization_config`, wherever its writer kept it, and names its method."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jquant.checkpoint import safetensors_files
from jquant.checkpoint.hf.layer import TELLTALES
from jquant.utils.textfiles import is_present, read_json

_KEY = "quantization_config"
# Files of settings beside config.json, each with the method whose writers made it.
SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_ALIASES = {
    "modelopt_fp4": "modelopt",
    **dict.fromkeys(["compressed_tensors", "sparseml"], "compressed-tensors"),
    **dict.fromkeys(["auto_round", "intel/auto-round"], "auto-round"),
    **dict.fromkeys(["bitsandbytes_4bit", "bitsandbytes_8bit"], "bitsandbytes"),
}
# Early writers did not name their method. The first of these keys that they have tells it.
_IMPLIED = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "sparsity_config": "compressed-tensors",
    "desc_act": "gptq",
}


def method_name(fields: Mapping[str, Any]) -> str:
    implied = next((name for key, name in _IMPLIED.items() if key in fields), None)
    name = str(fields.get("quant_method") or implied).lower()
    return _ALIASES.get(name, name)


def with_settings(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config, with all that the folder says of its quantization under `quantization_config`."""
    config = dict(config)
    fields = _take_block(config)
    for name, method in SETTINGS_FILES.items():
        if not is_present(folder / name):
            continue
        if fields is None and _is_quantized(folder):
            fields = {"quant_method": method} | _read_settings(folder / name)
        elif isinstance(fields, dict) and method_name(fields) == method == "gptq":
            fields = _read_settings(folder / name) | fields  # Early configs left some out.
    return config if fields is None or _is_only_a_note(fields) else config | {_KEY: fields}


def is_dense(sparsity: object) -> bool:
    """Whether a `sparsity_config` only counts the zeros of weights that are stored in full."""
    return not sparsity or (isinstance(sparsity, dict) and sparsity.get("format") == "dense")


def _take_block(config: dict[str, Any]) -> Any:
    """Takes it out of each place where it may be, so that no stale copy is saved later."""
    blocks = [config.pop(_KEY, None)]
    if isinstance(text := config.get("text_config"), dict) and _KEY in text:
        blocks.append(text[_KEY])
        config["text_config"] = {key: value for key, value in text.items() if key != _KEY}
    # MLX has a key of its own, and leaves under the usual one a copy or the source model's.
    if isinstance(mlx := config.get("quantization"), dict) and {"group_size", "bits"} <= set(mlx):
        return config.pop("quantization") | {"quant_method": "mlx"}
    older = config.get("compression_config")
    if isinstance(older, dict):
        # At first, the quantization lay one level further down, beside the sparsity.
        older = older | (older[_KEY] if isinstance(older.get(_KEY), dict) else {})
        if method_name(older) == "compressed-tensors":
            blocks.append({key: value for key, value in older.items() if key != _KEY})
            del config["compression_config"]
    return next((block for block in blocks if block not in (None, {})), None)


def _read_settings(file: Path) -> dict[str, Any]:
    fields = read_json(file)
    return fields["quantization"] if isinstance(fields.get("quantization"), dict) else fields


def _is_quantized(folder: Path) -> bool:
    """Float models have files of these names too: an ONNX export's, or a recipe to quantize by."""
    files = sorted(folder.glob("*.safetensors"))
    names = (name for file in files for name in safetensors_files.scan(file)[0])
    return any(name.endswith(TELLTALES) for name in names)


def _is_only_a_note(fields: object) -> bool:
    """llm-compressor also describes float models that it has pruned."""
    if not isinstance(fields, dict) or method_name(fields) != "compressed-tensors":
        return False
    others = "config_groups", "kv_cache_scheme", "transform_config", "moe_sparsity_config"
    return is_dense(fields.get("sparsity_config")) and not any(map(fields.get, others))
