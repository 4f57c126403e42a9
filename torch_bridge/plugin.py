"""The transformers plug-in.

The model stays float while transformers loads it, and so renames, places and ties its weights as
usual. Each weight that arrives is swapped for a packed tensor, and the layers are converted last.
"""

import contextlib
import re
from pathlib import Path
from typing import Any

import torch_bridge.versions  # noqa: F401

# isort: split
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from jquant.checkpoint import changes, checksums, safetensors_files
from jquant.checkpoint.header import metadata_for
from jquant.checkpoint.reader import (
    QUANTIZATION_CONFIG,
    Checkpoint,
    check_quantization_config,
    stored_cache,
)
from jquant.config.config import ConfigLike, QuantConfig, as_config, sparing_head
from jquant.formats.activations import CacheRounding
from jquant.formats.spec import PARTS
from jquant.utils.errors import naming
from torch_bridge import conversion
from torch_bridge.arrays import to_numpy
from torch_bridge.cache import check_cache, rounding_of
from torch_bridge.holder import is_marker, quantize
from torch_bridge.ops import checked_options
from torch_bridge.packed import Packed
from torch_bridge.tensor import QuantTensor

_PART = rf"\.weight\.(spec|{'|'.join(PARTS)})$"


@register_quantization_config("jquant")
class JQuantConfig(QuantizationConfigMixin):
    """The `quantization_config` that makes `from_pretrained` quantize as it loads.

    Args:
        config: A `jquant.QuantConfig`, a scheme, a dict or a path; None keeps the weights as is.
        precision, implementation: As in `QuantLinear`, for every packed layer.
    """

    def __init__(
        self,
        config: ConfigLike | None = None,
        *,
        precision: Any = "exact",
        implementation: str = "auto",
    ) -> None:
        self.quant_method = "jquant"  # type: ignore[assignment]
        self._rules = None if config is None else as_config(config)
        self._options = checked_options(precision, implementation)
        self._spares_head, self._entry = False, dict(QUANTIZATION_CONFIG)

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: Any = False, **kwargs: Any) -> Any:
        """Reads a checkpoint's entry; or any config, beside `"quant_method": "jquant"`."""
        if "format_version" in config_dict:
            check_quantization_config(config_dict)
            config = cls()
            config._entry = dict(config_dict)
        else:
            config = cls({key: v for key, v in config_dict.items() if key != "quant_method"})
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        """What a checkpoint holds. It has no rules, as each packed tensor describes itself."""
        return dict(self._entry)


@register_quantizer("jquant")
class Quantizer(HfQuantizer):
    quantization_config: JQuantConfig

    def __init__(self, quantization_config: JQuantConfig, **options: Any) -> None:
        # transformers hands weights to `get_quantize_ops` only if it takes them for float.
        super().__init__(quantization_config, pre_quantized=False)
        self.reads_packed = options.get("pre_quantized", True)
        self.swap = _Swap()

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"The device_map uses {sorted(places)}, but packed weights cannot be offloaded. "
                "Place the model on GPUs only, or on the CPU only."
            )

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        if checkpoint_files:
            self.swap.source = changes.snapshot(Path(checkpoint_files[0]).parent)
        if (cache := self._cache()) is not None:
            check_cache(model, cache)
        ties = _ties(model)
        groups = conversion.tied_groups(model, ties)
        self.swap.owners = {name: next(iter(group)) for group in groups for name in group}
        if (rules := self.quantization_config._rules) is not None:
            if self.quantization_config._spares_head:
                rules = spare_head(rules, model)
            self.swap.schemes = conversion.plan(model, rules, ties)
        if self.reads_packed and checkpoint_files:
            self.swap.stored = _read_packed(Path(checkpoint_files[0]).parent, model)
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored, _PART}

    def _cache(self) -> CacheRounding | None:
        rules, entry = self.quantization_config._rules, self.quantization_config._entry
        return (rules._kv_cache if rules else None) or stored_cache(entry)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_: Any) -> bool:
        return param_name.endswith(".weight") and _layer(param_name) in self.swap.owners

    def get_quantize_ops(self) -> ConversionOps:
        return self.swap

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        if self.swap.source is not None:
            self.swap.source.check()
        schemes, self.swap = self.swap.schemes, _Swap()
        conversion.check_shapes(model)
        conversion.convert(model, schemes, self._cache())
        conversion.set_options(model, *self.quantization_config._options)
        # With this set, transformers refuses `.half()` and `.float()`, which are safe here.
        model.is_quantized = False  # type: ignore[assignment]

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict, dict[str, str]]:
        label(model)
        state, unsaved = untied_state(model), model._keys_to_ignore_on_save or ()
        arrays = ((name, to_numpy(t)) for name, t in state.items() if name not in unsaved)
        # A checksum goes by its tensor's name, which transformers would change after this.
        model._weight_conversions = []  # type: ignore[assignment]
        return state, checksums.added(metadata_for(), arrays)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class _Swap(ConversionOps):
    """Gives a packed tensor for a marker, or for a float weight that has a scheme."""

    source: changes.Snapshot | None = None

    def __init__(self) -> None:
        self.owners: dict[str, str] = {}
        self.schemes: conversion.Schemes = {}
        self.stored: dict[str, Packed] = {}

    def convert(  # type: ignore[override]
        self, tensors: dict[str, Any], source_patterns: list[str], model: nn.Module, **_: Any
    ) -> dict[str, Tensor]:
        first = {key: t[0] if isinstance(t, list) else t for key, t in tensors.items()}
        return {key: self._swap(model, source_patterns[0], key, t) for key, t in first.items()}

    def _swap(self, model: nn.Module, source: str, key: str, tensor: Tensor) -> Tensor:
        if is_marker(tensor) and source in self.stored:
            return QuantTensor(self.stored.pop(source).to(tensor.device, tensor.dtype))
        scheme = self.schemes.get(_layer(key)) if key.endswith(".weight") else None
        if scheme is not None and tensor.ndim == 2 and not isinstance(tensor, QuantTensor):
            transposed = conversion.is_transposed(model.get_submodule(_layer(key)))
            # transformers would bury the error. The conversion at the end raises it again.
            with contextlib.suppress(ValueError):
                return QuantTensor(quantize(self.owners[_layer(key)], tensor, scheme, transposed))
        return tensor


def mark_quantized(module: nn.Module) -> None:
    """Makes `save_pretrained` write a jquant folder, for each transformers model in `module`."""
    models: list[Any] = [model for model in module.modules() if isinstance(model, PreTrainedModel)]
    for model in models:
        model.hf_quantizer = Quantizer(JQuantConfig())
        # Undoing these on saving would split and transpose codes as if they were floats.
        model._weight_conversions = []
        # Packed weights stay tied by themselves, and `tie_weights` would not find them.
        ties = model.all_tied_weights_keys.items()
        floats = dict(model.named_parameters(remove_duplicate=False))
        model._tied_weights_keys = {user: owner for user, owner in ties if user in floats}


conversion.AFTER_CONVERT.append(mark_quantized)


def label(model: Any) -> None:
    """Marks the config as jquant's. It may be a float model's too, so this waits for a save."""
    if not isinstance(getattr(model.config, "quantization_config", None), JQuantConfig):
        model.config.quantization_config = JQuantConfig()
    if (cache := rounding_of(model)) is not None:
        model.config.quantization_config._entry["kv_cache"] = cache.to_dict()


def untied_state(model: nn.Module) -> dict[str, Tensor]:
    """The `state_dict`, with each weight that the model's config ties under its owner only."""
    state = model.state_dict()
    for user, owner in getattr(model, "all_tied_weights_keys", {}).items():
        if user in state and model.get_parameter(user) is model.get_parameter(owner):
            state = {key: t for key, t in state.items() if not f"{key}.".startswith(f"{user}.")}
    return state


def spare_head(config: QuantConfig, model: nn.Module) -> QuantConfig:
    """`sparing_head`, for the output head that a transformers model names, if it names one."""
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    for group in conversion.tied_groups(model, _ties(model)):
        if head in group.values():
            return sparing_head(config, next(iter(group)))
    return config


def _ties(model: nn.Module) -> dict[str, str]:
    """The ties that the config asks for, which transformers makes only after loading."""
    ties = getattr(model, "all_tied_weights_keys", {})
    return {_layer(user): _layer(owner) for user, owner in ties.items()}


def _layer(key: str) -> str:
    return key.removesuffix(".weight")


def _read_packed(folder: Path, model: PreTrainedModel) -> dict[str, Packed]:
    checkpoint, (entries, _) = Checkpoint(folder), safetensors_files.scan(folder)
    with naming(folder):
        _check_complete(set(checkpoint), model)
    names = (name for name in checkpoint if f"{name}.spec" in entries)
    return {name: Packed.from_plain(checkpoint[name]) for name in names}  # type: ignore[arg-type]


def _check_complete(names: set[str], model: PreTrainedModel) -> None:
    """transformers would fill a missing weight at random, which suits only a new head."""
    if orphans := sorted(name for name in names if re.search(_PART, name)):
        raise ValueError(f"the checkpoint has {orphans[0]!r} without its weight; it is incomplete.")
    if type(model).__name__ not in (model.config.architectures or ()):
        return
    names = names | {f"{model.base_model_prefix}.{name}" for name in names}
    ties = model.all_tied_weights_keys
    found = {ties.get(name, name) for name in names}
    optional = model._keys_to_ignore_on_load_missing or ()
    for name, _ in model.named_parameters():
        if ties.get(name, name) not in found and not any(re.search(p, name) for p in optional):
            raise ValueError(f"the checkpoint lacks {name!r}; it is incomplete.")
