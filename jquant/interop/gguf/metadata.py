"""A model's description as GGUF's metadata; the inverse of `config.to_config`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jquant.architectures.description import ACTIVATIONS, Architecture, Experts
from jquant.architectures.llama import LLAMA
from jquant.architectures.registry import family_of, read_architecture
from jquant.architectures.rope import Rope, read_rope
from jquant.checkpoint.gguf.config import GAIN, LONGROPE, ROPE_FACTORS, SCALING_KEYS, to_config
from jquant.utils.options import Options

Keys = dict[str, Any]
Tensors = dict[str, np.ndarray]
_WAY_OUT = (
    "Leave out '--to' for a folder that transformers opens with jquant installed, or export a "
    "dense model with '--to compressed-tensors'."
)


def from_config(config: Mapping[str, Any], model: Architecture) -> tuple[str, Keys, Tensors]:
    """The architecture's name, its own keys, and the tensors of RoPE's factors."""
    gguf = family_of(model).gguf
    usual = [word for word, function in ACTIVATIONS.items() if function == gguf.activation]
    if model.activation not in usual:
        raise ValueError(
            f"llama.cpp runs {gguf.name} only with the activation {usual[0]!r}. {_WAY_OUT}"
        )
    keys = {key: value for key, value in _values(model).items() if key in gguf.keys and value}
    factors: Tensors = {}
    if model.rope is not None:
        keys |= dict.fromkeys(["attention.key_length", "attention.value_length"], model.depth)
        rope_keys, factors = _rope({**family_of(model).defaults, **config}, model, model.rope)
        keys |= rope_keys | {"rope.dimension_count": 2 * len(model.rope.frequencies)}
    _check_same(model, gguf.name, keys, factors)
    return gguf.name, keys, factors


def _values(model: Architecture) -> Keys:
    """Of every key that a description may list, but for most of RoPE's."""
    experts, windows = model.experts or Experts(0, 0, 0), list(filter(None, model.windows))
    sliding = next((r for r, w in zip(model.ropes, model.windows, strict=True) if r and w), None)
    return {
        "block_count": model.layers,
        # Where llama.cpp slides no window, none is needed up to its size.
        "context_length": min([model.context, *([] if family_of(model).gguf.slides else windows)]),
        "embedding_length": model.width,
        "feed_forward_length": model.mlp_width,
        "vocab_size": model.vocabulary,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.layer_norm_epsilon": model.epsilon,
        "attention.layer_norm_rms_epsilon": model.epsilon,
        "attention.sliding_window": max(windows, default=None),
        "attention.scale": model.score_scales[0],
        "attn_logit_softcapping": model.score_cap,
        "final_logit_softcapping": model.logit_cap,
        "embedding_scale": model.embedding_scale,
        "residual_scale": model.residual_scale,
        "logit_scale": model.logit_divisor,
        "expert_count": experts.count,
        "expert_used_count": experts.chosen,
        "expert_feed_forward_length": experts.width,
        "rope.freq_base_swa": sliding
        and float(sliding.frequencies[1] ** -len(sliding.frequencies)),
    }


def _check_same(model: Architecture, name: str, keys: Keys, factors: Tensors) -> None:
    """Reads the metadata back, as llama.cpp fills in much by the architecture's name alone."""
    metadata = {"general.architecture": name} | {f"{name}.{key}": v for key, v in keys.items()}
    listed = {tensor: values.tolist() for tensor, values in factors.items()}
    again = _traits(read_architecture(to_config(metadata, [], model.vocabulary, listed)))
    for trait, value in _traits(model).items():
        if len(value) != len(again[trait]) or not np.allclose(value, again[trait], 1e-5, 0):
            raise ValueError(f"llama.cpp would run {name} without this model's {trait}. {_WAY_OUT}")


def _traits(model: Architecture) -> dict[str, list[Any]]:
    ropes = [rope or Rope((0,)) for rope in model.ropes]
    experts = model.experts or Experts(0, 0, 0)
    return {
        "scale of attention scores": list(model.score_scales),
        "windows": [window or 0 for window in model.windows] * family_of(model).gguf.slides,
        "RoPE": [
            x
            for r in ropes
            for x in (r.gain, *r.frequencies, *(r.long_frequencies or r.frequencies))
        ],
        "soft caps": [model.score_cap or 0, model.logit_cap or 0],
        "routing": [experts.normalized, *experts.dense_layers, *(experts.swiglu or ())],
    }


def _rope(config: Mapping[str, Any], model: Architecture, rope: Rope) -> tuple[Keys, Tensors]:
    gguf, depth = family_of(model).gguf, 2 * len(rope.frequencies)
    fields = dict(config.get("rope_parameters") or {})
    fields = dict(config.get("rope_scaling") or fields.get("full_attention") or fields)
    base = float(fields.pop("rope_theta", None) or config.get("rope_theta") or 10000)
    kind = fields.setdefault("rope_type", fields.pop("type", "default"))
    keys: Keys = {"rope.freq_base": base}
    if kind == "default":
        return keys, {}
    if kind in ("linear", "yarn") and (scaling := _scaling_keys(fields, base, depth, rope)):
        return keys | scaling, {}
    unscaled = base ** -(np.arange(0, depth, 2) / depth)
    if gguf.longrope and rope.long_frequencies:
        each = (
            (unscaled / own).astype(np.float32) for own in (rope.frequencies, rope.long_frequencies)
        )
        keys |= {"rope.scaling.original_context_length": rope.threshold, GAIN: float(rope.gain)}
        return keys, dict(zip(LONGROPE, each, strict=True))
    steady = rope.threshold is None or rope.long_frequencies == rope.frequencies
    if gguf.name != LLAMA.gguf.name or rope.gain != 1 or not steady:
        raise ValueError(
            f"GGUF cannot hold this {gguf.name} model's RoPE scaling, {fields!r:.200}. {_WAY_OUT}"
        )
    return keys, {ROPE_FACTORS: (unscaled / rope.frequencies).astype(np.float32)}


def _scaling_keys(fields: Mapping[str, Any], base: float, depth: int, rope: Rope) -> dict[str, Any]:
    """The keys from which llama.cpp would compute this RoPE, if there are any."""
    if fields.get("factor") is None:
        return {}
    kept = {field: fields[field] for field in ("rope_type", "finetuned") if field in fields}
    kept["factor"] = float(fields["factor"])
    if kept["rope_type"] == "yarn":  # llama.cpp would take the whole context for the trained one.
        kept["original_max_position_embeddings"] = round(rope.reach / kept["factor"])
    rounds = {"truncate": fields["truncate"]} if "truncate" in fields else {}
    plain = read_rope(Options({"rope_scaling": kept | rounds, "rope_theta": base}), depth, 1)
    if plain.frequencies != rope.frequencies:
        return {}
    keys = {key: kept[field] for key, field in SCALING_KEYS.items() if field in kept}
    keys |= {f"rope.scaling.yarn_{field}": value for field, value in rounds.items()}
    return keys | ({} if rope.gain == plain.gain else {GAIN: rope.gain / plain.gain})
