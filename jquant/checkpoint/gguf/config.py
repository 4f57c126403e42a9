"""Between GGUF's metadata and config.json."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jquant.architectures.description import ACTIVATIONS, Architecture
from jquant.architectures.llama import LLAMA
from jquant.architectures.registry import GGUF_FAMILIES, family_of
from jquant.architectures.rope import Rope, read_rope
from jquant.utils import limits
from jquant.utils.options import Options

# A tensor that divides each of RoPE's frequencies, as Llama 3's scaling does.
ROPE_FACTORS = "rope_freqs.weight"

_SCALING_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.finetuned": "finetuned",
}
_YARN_KEYS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Multiplies RoPE's gain. llama.cpp heeds it, unlike `yarn_attn_factor`, in which its converter puts
# either of two fields of config.json that mean different things.
_GAIN = "rope.scaling.attn_factor"
# The value at which a key has no effect, where that is not zero.
_NEUTRAL = {"attention.causal": True, "rope.scaling.yarn_ext_factor": 1.0}


def own_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata under the architecture's name, without that prefix."""
    prefix = f"{metadata.get('general.architecture')}."
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


def to_config(
    metadata: Mapping[str, Any],
    names: Collection[str],
    vocabulary: int | None,
    factors: list[float] | None,
) -> dict[str, Any]:
    """The config.json of a file with the tensors `names`, and a table of `vocabulary` rows."""
    architecture = str(metadata.get("general.architecture"))
    config: dict[str, Any] = {"model_type": architecture}
    family = GGUF_FAMILIES.get(architecture)
    if family is None or family.read is None:
        return config
    keys = {"vocab_size": vocabulary} | {key: _shortest(v) for key, v in own_keys(metadata).items()}
    config |= {field: keys.pop(key) for key, field in family.gguf.keys.items() if key in keys}
    config |= {"architectures": [family.class_name]}
    config |= {"tie_word_embeddings": "output.weight" not in names}
    if not family.has("position_embd"):
        _add_rope_fields(config, keys, factors)
    if "attn_output" not in family.biased:
        config["attention_bias"] = "blk.0.attn_output.bias" in names
        config["mlp_bias"] = "blk.0.ffn_up.bias" in names
    # `read_architecture` refuses those of the rest that llama.cpp heeds, and warns of the others.
    rest = {key: value for key, value in keys.items() if value != _NEUTRAL.get(key, 0)}
    return config | {f"{architecture}.{key}": value for key, value in rest.items()}


def _add_rope_fields(
    config: dict[str, Any], keys: dict[str, Any], factors: list[float] | None
) -> None:
    options = Options(config)
    depth = config.setdefault(
        "head_dim", options.size("hidden_size") // options.size("num_attention_heads")
    )
    for key in "attention.value_length", "rope.dimension_count":
        if keys.get(key) == depth:
            del keys[key]
    if scaling := _scaling(keys, depth, factors):
        config["rope_scaling"] = scaling


def _scaling(keys: dict[str, Any], depth: Any, factors: list[float] | None) -> dict[str, Any]:
    """config.json's `rope_scaling`, from the keys that it takes out."""
    gain = Options({_GAIN: keys.pop(_GAIN, None)}).number(_GAIN, 1)
    scaling = {field: keys.pop(key) for key, field in _SCALING_KEYS.items() if key in keys}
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


def from_config(
    config: Mapping[str, Any], model: Architecture
) -> tuple[str, dict[str, Any], np.ndarray | None]:
    """The architecture's name, its own keys, and the tensor `ROPE_FACTORS` if it needs one."""
    family = family_of(model)
    name = family.gguf.name
    usual = [word for word, function in ACTIVATIONS.items() if function == family.gguf.activation]
    if model.activation not in usual or set(model.score_scales) != {model.depth**-0.5}:
        raise ValueError(
            f"llama.cpp runs {name} only with the activation {usual[0]!r} and the usual scale of "
            "attention scores. Export with '--to compressed-tensors'."
        )
    keys: dict[str, Any] = {
        "block_count": model.layers,
        # llama.cpp slides no window in these architectures; up to its size, none is needed.
        "context_length": min(
            model.context, *(window or model.context for window in model.windows)
        ),
        "embedding_length": model.width,
        "feed_forward_length": model.mlp_width,
        "attention.head_count": model.heads,
        "vocab_size": model.vocabulary,
    }
    if "attention.head_count_kv" in family.gguf.keys:
        keys["attention.head_count_kv"] = model.kv_heads
    keys[f"attention.layer_norm{'_rms' * (family.norm == 'rms')}_epsilon"] = model.epsilon
    if model.rope is None:
        return name, keys, None
    keys |= dict.fromkeys(
        ["attention.key_length", "attention.value_length", "rope.dimension_count"], model.depth
    )
    rope_keys, factors = _rope(name, config, model)
    return name, keys | rope_keys, factors


def _rope(
    name: str, config: Mapping[str, Any], model: Architecture
) -> tuple[dict[str, Any], np.ndarray | None]:
    fields = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    base = float(fields.pop("rope_theta", None) or config.get("rope_theta") or 10000)
    kind = fields.setdefault("rope_type", fields.pop("type", "default"))
    keys: dict[str, Any] = {"rope.freq_base": base}
    if kind == "default":
        return keys, None
    rope = model.rope
    assert rope is not None
    if kind in ("linear", "yarn") and (scaling := _scaling_keys(fields, base, model.depth, rope)):
        return keys | scaling, None
    steady = rope.threshold is None or rope.long_frequencies == rope.frequencies
    if name != LLAMA.gguf.name or rope.gain != 1 or not steady:
        raise ValueError(
            f"GGUF cannot hold this {name} model's RoPE scaling, {fields!r:.200}. Export with "
            "'--to compressed-tensors'."
        )
    unscaled = base ** -(np.arange(0, model.depth, 2) / model.depth)
    return keys, (unscaled / rope.frequencies).astype(np.float32)


def _scaling_keys(fields: Mapping[str, Any], base: float, depth: int, rope: Rope) -> dict[str, Any]:
    """The keys from which llama.cpp would compute this RoPE, if there are any."""
    if fields.get("factor") is None:
        return {}
    kept = {field: fields[field] for field in ("rope_type", "finetuned") if field in fields}
    kept["factor"] = float(fields["factor"])
    if kept["rope_type"] == "yarn":  # llama.cpp would take the whole context for the trained one.
        kept["original_max_position_embeddings"] = round(rope.reach / kept["factor"])
    plain = read_rope(Options({"rope_scaling": kept, "rope_theta": base}), depth, 1)
    if plain.frequencies != rope.frequencies:
        return {}
    keys = {key: kept[field] for key, field in _SCALING_KEYS.items() if field in kept}
    return keys | ({} if rope.gain == plain.gain else {_GAIN: rope.gain / plain.gain})
