"""GGUF's metadata as a config.json."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jquant.architectures.description import Family
from jquant.architectures.registry import gguf_family
from jquant.utils import limits
from jquant.utils.options import Options

# A tensor that divides each of RoPE's frequencies, as Llama 3's scaling does.
ROPE_FACTORS = "rope_freqs.weight"
LONGROPE = {"rope_factors_short.weight": "short_factor", "rope_factors_long.weight": "long_factor"}
ROPE_TENSORS = ROPE_FACTORS, *LONGROPE
Factors = Mapping[str, list[float]]

SCALING_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.finetuned": "finetuned",
}
_YARN_KEYS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# Multiplies RoPE's gain. llama.cpp heeds it, unlike `yarn_attn_factor`, in which its converter puts
# either of two fields of config.json that mean different things.
GAIN = "rope.scaling.attn_factor"
# The value at which a key has no effect, where that is not zero.
_NEUTRAL = {"attention.causal": True, "rope.scaling.yarn_ext_factor": 1.0}
# The converter writes this, and llama.cpp goes by the architecture.
_UNREAD = "attention.rope_pattern"


def own_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata under the architecture's name, without that prefix."""
    prefix = f"{metadata.get('general.architecture')}."
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


def family_in(metadata: Mapping[str, Any]) -> Family | None:
    has_experts = bool(own_keys(metadata).get("expert_count"))
    return gguf_family(metadata.get("general.architecture"), has_experts)


def to_config(
    metadata: Mapping[str, Any], names: Collection[str], vocabulary: int | None, factors: Factors
) -> dict[str, Any]:
    """The config.json of a file with the tensors `names`, and a table of `vocabulary` rows."""
    architecture = str(metadata.get("general.architecture"))
    config: dict[str, Any] = {"model_type": architecture}
    if (family := family_in(metadata)) is None or family.read is None:
        return config
    keys = {"vocab_size": vocabulary} | {key: _shortest(v) for key, v in own_keys(metadata).items()}
    config |= {field: keys.pop(key) for key, field in family.gguf.keys.items() if key in keys}
    config |= {"model_type": family.model_type, "architectures": [family.class_name]}
    config |= {"tie_word_embeddings": "output.weight" not in names}
    if not family.has("position_embd"):
        _add_rope_fields(family, config, keys, factors)
    if "attn_output" not in family.biased:
        config["attention_bias"] = "blk.0.attn_output.bias" in names
        config["mlp_bias"] = "blk.0.ffn_up.bias" in names
    config |= family.gguf.implied(config)
    # `read_architecture` refuses those of the rest that llama.cpp heeds, and warns of the others.
    keys.pop(_UNREAD, None)
    rest = {key: value for key, value in keys.items() if value != _NEUTRAL.get(key, 0)}
    return config | {f"{architecture}.{key}": value for key, value in rest.items()}


def _add_rope_fields(
    family: Family, config: dict[str, Any], keys: dict[str, Any], factors: Factors
) -> None:
    options = Options(config)
    depth = config.setdefault(
        "head_dim", options.size("hidden_size") // options.size("num_attention_heads")
    )
    for key in "attention.value_length", "rope.dimension_count":
        if keys.get(key) == depth:
            del keys[key]
    config.setdefault("rope_theta", 10000)
    if family.gguf.longrope and "rope.dimension_count" in keys:
        turned = Options({"rope.dimension_count": keys.pop("rope.dimension_count")})
        config["partial_rotary_factor"] = turned.size("rope.dimension_count") / options.size(
            "head_dim"
        )
    if both := {field: factors[name] for name, field in LONGROPE.items() if name in factors}:
        keys.pop("rope.scaling.type", None)
        gain = keys.pop(GAIN, 1.0)
        config["rope_scaling"] = {"rope_type": "longrope", **both, "attention_factor": gain}
    elif scaling := _scaling(keys, depth, factors.get(ROPE_FACTORS)):
        config["rope_scaling"] = scaling


def _scaling(keys: dict[str, Any], depth: Any, factors: list[float] | None) -> dict[str, Any]:
    """config.json's `rope_scaling`, from the keys that it takes out."""
    gain = Options({GAIN: keys.pop(GAIN, None)}).number(GAIN, 1)
    scaling = {field: keys.pop(key) for key, field in SCALING_KEYS.items() if key in keys}
    # llama.cpp takes a factor with no type as linear.
    if not scaling.get("factor") or scaling.setdefault("rope_type", "linear") == "none":
        scaling = {}
    if scaling and factors is not None:
        raise ValueError(f"it scales RoPE twice: by {ROPE_FACTORS}, and by {scaling}.")
    factor = Options(scaling).number("factor", 1)
    if scaling.get("rope_type") == "yarn":
        scaling |= {field: keys.pop(key) for key, field in _YARN_KEYS.items() if key in keys}
        usual = 1 + 0.1 * math.log(max(factor, 1))
        return scaling | ({} if gain == 1 else {"attention_factor": gain * usual})
    if factors is None and (gain == 1 or scaling.get("rope_type", "linear") != "linear"):
        return scaling
    # Of transformers' scalings, only this one has a gain, and a factor for each frequency.
    pairs = Options({"head_dim": depth}).size("head_dim", most=limits.HEAD_DIM) // 2
    each = [factor] * pairs if factors is None else factors
    same = dict(short_factor=each, long_factor=each, factor=1.0, attention_factor=gain)
    return {"rope_type": "longrope", **same}


def _shortest(value: Any) -> Any:
    """A float32 as the decimal that was rounded to it."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
