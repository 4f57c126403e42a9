"""The transformers plug-in.

The model stays float while transformers loads it, and so renames, places and ties its weights as
usual. Each weight that arrives is swapped for a packed tensor, and the layers are converted last.
"""

import contextlib
import copy
import functools
from pathlib import Path
from typing import Any

import torch_bridge.versions  # noqa: F401

# isort: split
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from jquant.checkpoint import changes, checksums, joining
from jquant.checkpoint.header import metadata_for
from jquant.checkpoint.reader import (
    QUANTIZATION_CONFIG,
    check_quantization_config,
    stored_cache,
)
from jquant.config.config import ConfigLike, as_config
from jquant.formats.activations import CacheRounding
from torch_bridge import conversion
from torch_bridge.arrays import to_numpy
from torch_bridge.cache import check_cache, rounding_of
from torch_bridge.floats import dequantize_model
from torch_bridge.ops import checked_options
from torch_bridge.packed import Packed
from torch_bridge.stored import PART, Stored
from torch_bridge.tensor import QuantTensor
from torch_bridge.weights import Weight, tied_weights


@register_quantization_config("jquant")
class JQuantConfig(QuantizationConfigMixin):
    """The `quantization_config` that makes `from_pretrained` quantize as it loads.

    Args:
        config: A `jquant.QuantConfig`, a scheme, a dict or a path; None keeps the weights as is.
            A lone scheme under 6 bits leaves the output head, and a table tied to it, at int6.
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
        self._entry = dict(QUANTIZATION_CONFIG)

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
        # transformers makes the ties that the config asks for only after loading.
        groups = tied_weights(model, model.all_tied_weights_keys)
        self.swap.groups = {weight.key: group for group in groups for weight in group}
        self.swap.shapes = {w.key: w.parameter.shape for group in groups for w in group}
        if (rules := self.quantization_config._rules) is not None:
            self.swap.schemes = conversion.forecast(model, rules, groups)
        if self.reads_packed and checkpoint_files:
            self.swap.stored = Stored(Path(checkpoint_files[0]).parent, model)
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored, PART}

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> Any:
        """Only recent releases of transformers pass the model."""
        if self.swap.stored is not None:
            self.swap.stored.follow(weight_conversions)
        return weight_conversions

    def _cache(self) -> CacheRounding | None:
        rules, entry = self.quantization_config._rules, self.quantization_config._entry
        return (rules._kv_cache if rules else None) or stored_cache(entry)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_: Any) -> bool:
        """transformers asks this of all of a checkpoint's tensors before it reads the first."""
        self.swap.arriving.add(param_name)
        return self.swap.handles(param_name)

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        """What a `device_map` is planned by."""
        nbytes = self.swap.packed_bytes(param_name, param)
        return nbytes / param.numel() if nbytes else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return self.swap

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        if self.swap.source is not None:
            self.swap.source.check()
        self.swap.check_shapes()
        rules, self.swap = self.quantization_config._rules, _Swap()
        conversion.convert(model, conversion.plan(model, rules) if rules else {}, self._cache())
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

    def remove_quantization_config(self, model: PreTrainedModel) -> None:
        super().remove_quantization_config(model)
        vars(model).pop("num_parameters", None)

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        """`model.dequantize()`. With no `dtype`, the weights take that which the model runs in."""
        dequantize_model(model)
        return model if dtype is None else model.to(dtype)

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
    stored: Stored | None = None

    def __init__(self) -> None:
        # By key: the places of each weight, and its shape in the model as it was built.
        self.groups: dict[str, list[Weight]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.schemes: conversion.Schemes = {}
        self.arriving: set[str] = set()

    def handles(self, key: str) -> bool:
        """transformers sees to the shape and the type of any other, such as a float32 router."""
        if (group := self.groups.get(key)) is None:
            return False
        is_usual = not group[0].is_optional
        return is_usual or bool(self.schemes.get(group[0].name) or self._stored_bytes(key))

    def packed_bytes(self, key: str, empty: Tensor) -> int:
        """What the parameter will take, or 0 if it stays float."""
        owner = self.groups[key][0] if key in self.groups else None
        if self._stored_bytes(key) or not (owner and (scheme := self.schemes.get(owner.name))):
            return self._stored_bytes(key)
        return owner.quantize(empty.to("meta"), scheme).nbytes

    def convert(  # type: ignore[override]
        self, tensors: dict[str, Any], **_: Any
    ) -> dict[str, Tensor]:
        first = {key: t[0] if isinstance(t, list) else t for key, t in tensors.items()}
        return {key: self._swap(key, t) if key in self.groups else t for key, t in first.items()}

    def check_shapes(self) -> None:
        for weight in (weight for group in self.groups.values() for weight in group):
            if (found := weight.parameter.shape) != (shape := self.shapes[weight.key]):
                raise ValueError(
                    f"{weight.name}: the weight has shape {tuple(found)}, but the layer needs "
                    f"{tuple(shape)}. The checkpoint does not fit its config."
                )

    def _stored_bytes(self, key: str) -> int:
        return self.stored.nbytes.get(key, 0) if self.stored else 0

    def _swap(self, key: str, tensor: Tensor) -> Tensor:
        group, tensor = (
            self.groups[key],
            self.stored.unmarked(key, tensor) if self.stored else tensor,
        )
        if isinstance(tensor, QuantTensor):
            return _turned(tensor, group[0])
        # transformers leaves weights untied if their values differ, so those must wait for it.
        is_settled = sum(weight.key in self.arriving for weight in group) == 1
        scheme = self.schemes.get(group[0].name)
        if scheme is not None and is_settled and tensor.shape == self.shapes[key]:
            # transformers would bury the error. The conversion at the end raises it again.
            with contextlib.suppress(ValueError):
                return QuantTensor(group[0].quantize(tensor, scheme))
        return tensor


def _turned(tensor: QuantTensor, weight: Weight) -> Tensor:
    """Other libraries' files do not say which axis of a stack of experts has the inputs."""
    if weight.kind != "experts" or tensor.packed.spec.transposed == weight.transposed:
        return tensor
    if tensor.scheme.format == "mxfp4" and not weight.transposed:
        return tensor.mT  # gpt-oss's files hold [experts, out, in], but its model does not.
    if (plain := joining.turned(tensor.packed.to_plain())) is None:
        return tensor
    return QuantTensor(Packed.from_plain(plain).to(tensor.device, tensor.dtype))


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
        # A shallow copy shares the layers. The model itself would make a cycle, and be freed late.
        vars(model).pop("num_parameters", None)
        model.num_parameters = functools.partial(_num_parameters, copy.copy(model))


def _num_parameters(
    model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """`PreTrainedModel.num_parameters`, with the packed weights, which are frozen."""
    count = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    owners = [] if only_trainable else [group[0] for group in tied_weights(model)]
    owners = [
        weight for weight in owners if not (exclude_embeddings and weight.kind == "embedding")
    ]
    return count + sum(weight.parameter.numel() for weight in owners if weight.is_held)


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
