"""`load_model`."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from jquant.checkpoint import hub
from jquant.config.config import ConfigLike
from jquant.utils.errors import check_choice, naming
from jquant.utils.textfiles import parse_json
from torch_bridge.cache import rounding_of
from torch_bridge.plugin import JQuantConfig
from torch_bridge.sources import Source
from torch_bridge.tensor import QuantTensor

_GENERATION_CONFIG = "generation_config.json"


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

    Example:
        >>> model = torch_bridge.load_model("tiny-llama", "int8")  # A folder, or a name on the Hub.
        >>> print(type(model).__name__, model.lm_head.scheme)
        LlamaForCausalLM int8-g32-sym
    """
    settings = JQuantConfig(config, precision=precision, implementation=implementation)
    model = from_source(Source(source, activations), settings, dtype or torch.float32)
    model.name_or_path = model.config.name_or_path = str(source)  # PEFT records and reads it.
    return model


def from_source(source: Source, settings: JQuantConfig, dtype: torch.dtype) -> PreTrainedModel:
    settings._spares_head = True
    settings._entry |= source.config.get("quantization_config") or {}
    model_class, config = architecture(source.path, source.config)
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict={name: _Unread(source, name) for name in source.names()},
        dtype=dtype,
        quantization_config=settings,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    with naming(source.path):
        _check_report(report)
    packed = any(isinstance(getattr(m, "weight", None), QuantTensor) for m in model.modules())
    if not packed and rounding_of(model) is None:
        model.hf_quantizer.remove_quantization_config(model)
    if _GENERATION_CONFIG in source.files and model.can_generate():
        fields = parse_json(source.files[_GENERATION_CONFIG])
        model.generation_config = GenerationConfig.from_dict(fields)
    return model


def architecture(path: object, fields: dict[str, Any]) -> tuple[Any, PreTrainedConfig]:
    """The class that a config.json names, which must be one of transformers' own."""
    if "model_type" not in fields:
        raise FileNotFoundError(f"{path} has no config.json with a model_type, so is not a model.")
    with naming(path):
        check_choice("model_type", fields["model_type"], transformers.CONFIG_MAPPING.keys())
    fields = {key: value for key, value in fields.items() if key != "quantization_config"}
    try:
        config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    except Exception as error:  # Its checks of fields raise no `ValueError`.
        cause = " ".join(str(error).split())
        raise ValueError(f"{path}: transformers refuses its config.json: {cause}") from None
    if not config.architectures:
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        classes = causal if type(config) in causal else transformers.MODEL_MAPPING
        return classes[type(config)], config
    found = getattr(transformers, str(config.architectures[0]), None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        raise ValueError(
            f"{path}: transformers has no {config.architectures[0]!r}, and jquant runs no remote "
            "code. Load the model yourself, and call torch_bridge.quantize_model."
        )
    return found, config


class _Unread:
    """transformers reads a tensor by indexing it, and only when that tensor's turn comes."""

    def __init__(self, source: Source, name: str) -> None:
        self.source, self.name = source, name

    def __getitem__(self, index: Any) -> Tensor:
        return self.source.read(self.name)[index]


def _check_report(report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {missing[0]!r} ({len(missing)} missing in all).")
    for name, found, needed in report["mismatched_keys"]:
        raise ValueError(f"{name} has shape {list(found)}, but config.json implies {list(needed)}.")
