"""`load_model`."""

import itertools
import re
import warnings
from collections.abc import Collection
from typing import Any

import torch_bridge.versions  # noqa: F401

# isort: split
import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from jquant.architectures.registry import read_architecture
from jquant.checkpoint import changes, hub
from jquant.checkpoint.reader import gguf_file
from jquant.config.config import ConfigLike
from jquant.utils.errors import naming, printable
from jquant.utils.textfiles import parse_json
from torch_bridge.cache import rounding_of
from torch_bridge.conversion import kind_of, packed_weights
from torch_bridge.plugin import JQuantConfig
from torch_bridge.sources import Source

_GENERATION_CONFIG = "generation_config.json"
# Buffers that older checkpoints hold, and that models now compute from their config.
_COMPUTED = re.compile(
    r"(^|\.)(inv_freq|position_ids|_float_tensor|masked_bias|causal_mask|(attn|attention)\.bias)$"
)
_WAY_OUT = (
    "jquant runs no remote code. Upgrade transformers; or load the model yourself, and call "
    "torch_bridge.quantize_model. jquant.load gives the weights of any checkpoint."
)


def load_model(
    source: hub.Source,
    config: ConfigLike | None = None,
    dtype: torch.dtype | None = None,
    precision: Any = "fast",
    *,
    implementation: str = "auto",
    activations: bool = False,
) -> PreTrainedModel:
    """Loads a transformers model onto the CPU, quantizing it tensor by tensor.

    Args:
        source: Whatever `jquant.load_model` takes, of any architecture, or torch's .bin files.
        config: A `jquant.QuantConfig`, a scheme, a dict or a path; None keeps the weights as they
            are. A lone scheme under 6 bits leaves the output head, and a table tied to it, at int6.
        dtype: The type of the activations and of the float weights. None is float32.
        precision, implementation: As in `QuantLinear`, but fast by default.
        activations: Whether to round activations and the cache as another library's checkpoint
            asks. They otherwise stay float, which is more accurate.

    Returns:
        A model of the transformers class that its config.json names, in evaluation mode.

    Examples:
        >>> model = torch_bridge.load_model("tiny-llama", "int8")  # A folder, or a name on the Hub.
        >>> print(type(model).__name__, model.lm_head.scheme)
        LlamaForCausalLM int8-g32-sym
    """
    settings = JQuantConfig(config, precision=precision, implementation=implementation)
    with changes.unchanged(source):
        model = from_source(Source(source, activations), settings, dtype or torch.float32)
    model.name_or_path = model.config.name_or_path = str(source)  # PEFT records and reads it.
    return model


def from_source(source: Source, settings: JQuantConfig, dtype: torch.dtype) -> PreTrainedModel:
    settings._entry |= source.config.get("quantization_config") or {}
    if gguf_file(source.path):  # Only a description can tell a config from its metadata.
        with naming(source.path):
            read_architecture(source.config)
    model_class, config = architecture(source.path, source.config)
    tensors = {name: _Unread(source, name) for name in source.names()}
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(tensors),
        dtype=dtype,
        quantization_config=settings,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    with naming(source.path):
        _check_report(report)
        _check_unused(model, [name for name, tensor in tensors.items() if not tensor.was_read])
    if not packed_weights(model) and rounding_of(model) is None:
        model.hf_quantizer.remove_quantization_config(model)
    if _GENERATION_CONFIG in source.files and model.can_generate():
        fields = parse_json(source.files[_GENERATION_CONFIG])
        model.generation_config = GenerationConfig.from_dict(fields)
    return model


def architecture(path: object, fields: dict[str, Any]) -> tuple[Any, PreTrainedConfig]:
    """The class that a config.json names, which must be one of transformers' own."""
    if "model_type" not in fields:
        raise FileNotFoundError(f"{path} has no config.json with a model_type, so is not a model.")
    if not isinstance(kind := fields["model_type"], str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path}: the architecture {kind!r:.80} is not supported: transformers "
            f"{transformers.__version__} does not have it. {_WAY_OUT}"
        )
    fields = {key: value for key, value in fields.items() if key != "quantization_config"}
    try:
        config = _config(fields)
    except Exception as error:  # Its checks of fields raise no `ValueError`.
        cause = " ".join(str(error).split())
        raise ValueError(f"{path}: transformers refuses its config.json: {cause}") from None
    name, causal = str((config.architectures or [""])[0]), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    found = getattr(transformers, name, None)
    if isinstance(found, type) and issubclass(found, PreTrainedModel):
        return found, config
    # Such as the first Llamas' "LLaMAForCausalLM". With no code of its own, it is the usual class.
    misspelt = name.endswith("ForCausalLM") and not fields.get("auto_map")
    if type(config) in causal and (misspelt or not name):
        usual: Any = causal[type(config)]
        config.architectures = [usual.__name__] if name else None
        return usual, config
    if name or type(config) not in transformers.MODEL_MAPPING:
        raise ValueError(
            f"{path}: the architecture {name or kind!r:.80} is not supported: transformers has no "
            f"such model. {_WAY_OUT}"
        )
    return transformers.MODEL_MAPPING[type(config)], config


def _config(fields: dict[str, Any]) -> PreTrainedConfig:
    """As `AutoConfig` reads a file: Mistral's classes would pass over `layer_types`."""
    if fields["model_type"] == "mistral" and fields.get("layer_types"):
        names = [str(n).replace("Mistral", "Ministral") for n in fields.get("architectures") or ()]
        depth = transformers.MistralConfig.from_dict(fields | {"layer_types": None}).head_dim
        fields = fields | dict(model_type="ministral", architectures=names, head_dim=depth)
    return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)


class _Unread:
    """transformers reads a tensor by indexing it, and only when that tensor's turn comes."""

    def __init__(self, source: Source, name: str) -> None:
        self.source, self.name, self.was_read = source, name, False

    def __getitem__(self, index: Any) -> Tensor:
        self.was_read = True
        return self.source.read(self.name)[index]


def _check_report(report: dict[str, Any]) -> None:
    # Wav2Vec2's released files lack the vector with which training masks its inputs.
    if unused := [name for name in report["missing_keys"] if name.endswith("masked_spec_embed")]:
        warnings.warn(f"The checkpoint lacks {unused[0]}, which only training uses.", stacklevel=2)
    if missing := sorted(set(report["missing_keys"]) - set(unused)):
        raise ValueError(f"the checkpoint lacks {missing[0]!r} ({len(missing)} missing in all).")
    for name, found, needed in report["mismatched_keys"]:
        raise ValueError(f"{name} has shape {list(found)}, but config.json implies {list(needed)}.")


def _check_unused(model: PreTrainedModel, names: Collection[str]) -> None:
    """Files often hold another task's head. A tensor of a layer that runs is another matter."""
    names = sorted(name for name in names if not _COMPUTED.search(name))
    layers = dict(model.named_modules(remove_duplicate=False))
    for name in names:
        path, prefix = name.rpartition(".")[0], f"{model.base_model_prefix}."
        paths = path, prefix + path, path.removeprefix(prefix)
        if any(_takes_no_more(layers[each]) for each in paths if each in layers):
            raise ValueError(
                f"the checkpoint has {name!r}, for which config.json leaves no place, and the "
                "layer would give other results without it. Fetch both from the same source, or "
                "take that tensor out if the model does not need it."
            )
    if names:
        warnings.warn(
            f"{type(model).__name__} has no place for {len(names)} of the checkpoint's tensors, "
            f"and leaves them out: {printable(', '.join(names)):.300}.",
            stacklevel=2,
        )


def _takes_no_more(layer: nn.Module) -> bool:
    """Whether it is a linear layer, or a bare function such as an activation."""
    held = itertools.chain(layer.children(), layer.parameters(), layer.buffers())
    is_bare = next(held, None) is None and not isinstance(layer, nn.Identity)
    return is_bare or kind_of(layer) == "linear"
