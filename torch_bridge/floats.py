"""Turns a module's packed layers into float ones, in place."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from torch_bridge import cache, conversion
from torch_bridge.convolution import QuantConvolution
from torch_bridge.experts import QuantExperts
from torch_bridge.form import ADAPTER
from torch_bridge.holder import Holder, is_marker
from torch_bridge.layers import QuantEmbedding, QuantLinear
from torch_bridge.packed import Packed
from torch_bridge.tensor import QuantTensor

Model = TypeVar("Model", bound=nn.Module)
_ONCE_FLOAT = QuantExperts | QuantConvolution


def dequantize_model(module: Model) -> Model:
    """Makes each packed layer a float one of its original class, in place.

    The weights are the values that the codes stood for. Ties and hooks stay, and a transformers
    model then saves as a float folder. Activations and the KV cache are no longer rounded, and a
    warning says so if they were.

    Args:
        module: Packed in whole, in part or not at all. The new weights require gradients, unless
            some of its parameters are frozen, as under PEFT.

    Returns:
        `module` itself.

    Examples:
        >>> model = torch.nn.Sequential(torch_bridge.QuantLinear(64, 16, scheme="int4"))
        >>> torch_bridge.dequantize_model(model)[0]
        Linear(in_features=64, out_features=16, bias=True)
    """
    if not isinstance(module, nn.Module):
        raise ValueError(
            f"dequantize_model takes a torch module, not a {type(module).__name__}. A packed "
            "tensor has the method `dequantize`."
        )
    layers = list(module.modules())
    restore(layers, trainable=all(parameter.requires_grad for parameter in module.parameters()))
    if (rounding := cache.rounding_of(module)) is not None:
        warnings.warn(f"A float model does not round its KV cache to {rounding}.", stacklevel=2)
    for layer in layers:
        _stop_rounding_cache(layer)
        _unmark(layer)
    _watch_loading(module)
    return module


def is_packed_layer(module: nn.Module) -> bool:
    # Its class is asked, as a wrapper may pass on the attributes of the layer inside it.
    return isinstance(module, Holder) or hasattr(type(module), "to_float")


def restore(modules: Iterable[nn.Module], trainable: bool) -> None:
    """Makes float those of the modules that are packed. What they share stays shared."""
    layers: list[Any] = list(filter(is_packed_layer, modules))
    # This comes first, since it refuses a layer that has no float class.
    classes = {layer: _float_class(layer) for layer in layers if not hasattr(layer, "to_float")}
    _warn_of_rounding(layers)
    for layer in layers:
        if layer not in classes:
            kept = set(layer.parameters())
            layer.to_float()
            for parameter in set(layer.parameters()) - kept:
                parameter.requires_grad_(trainable)
    sharing: dict[int, list[Any]] = {}
    for layer in classes:
        sharing.setdefault(id(layer.packed), []).append(layer)
    for group in sharing.values():
        weight = nn.Parameter(group[0].packed.decode().contiguous(), trainable)
        for layer in group:
            if isinstance(layer, QuantLinear):
                _fold_shift(layer)
            _recast(layer, classes[layer], weight)


def keep_stored_floats(model: nn.Module, is_float: Callable[[str], bool]) -> None:
    """Readies a model for packed weights of which some, by key, were left in float.

    Earlier releases left experts and convolutions so, under the configs that now pack them.
    Rounding those on the way in would change the model that was stored.
    """
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, _ONCE_FLOAT) and all(is_float(f"{path}.{w}") for w in layer._held())
    }
    restore(layers.values(), trainable=True)
    if layers:
        warnings.warn(
            f"{len(layers)} layers, such as {next(iter(layers))}, were stored in float beside "
            "packed ones, and so are float again. torch_bridge.quantize_model packs them.",
            stacklevel=1,
        )


def _before_loading(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    def is_float(key: str) -> bool:
        tensor = state.get(prefix + key)
        return not (tensor is None or isinstance(tensor, QuantTensor) or is_marker(tensor))

    if any(key.startswith(prefix) and key.endswith(".spec") for key in state):
        keep_stored_floats(model, is_float)


def _watch_loading(model: nn.Module) -> None:
    """A layer is shown only its own part of a `state_dict`, so the model has to look."""
    hooks = model._load_state_dict_pre_hooks
    for key in [key for key, each in hooks.items() if getattr(each, "hook", 0) is _before_loading]:
        del hooks[key]
    if any(isinstance(layer, _ONCE_FLOAT) for layer in model.modules()):
        model.register_load_state_dict_pre_hook(_before_loading)


conversion.AFTER_CONVERT.append(_watch_loading)


def _float_class(layer: Holder) -> type[nn.Module]:
    cls = type(layer)
    if cls is QuantEmbedding:
        return nn.Embedding
    if cls is QuantLinear and layer.packed.spec.transposed:
        return nn.Linear
    if cls is QuantLinear:
        from transformers.pytorch_utils import Conv1D  # No other layer's weight is [in, out].

        return Conv1D
    original: Any = cls.__bases__[-1]
    if not issubclass(original, Holder) and conversion._packed_class(original) is cls:
        return original
    raise ValueError(
        f"{cls.__name__} was written as a packed layer, so it has no float class to go back to. "
        "Give it a method `to_float()` that makes it float in place."
    )


def _recast(layer: Any, cls: type[nn.Module], weight: nn.Parameter) -> None:
    """Changes the layer's class, so that its hooks and every reference to it stay good."""
    added = ["packed", "declared"]
    added += ["precision", "implementation"] * isinstance(layer, QuantLinear)
    added += ["in_features", "out_features"] * (not layer.packed.spec.transposed)
    for name in added:
        delattr(layer, name)
    layer.__class__ = cls
    # An optimizer's saved state goes by the order of the parameters, where the weight is first.
    others = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
    layer.weight = weight
    for name, parameter in others.items():
        delattr(layer, name)
        layer.register_parameter(name, parameter)


def _warn_of_rounding(layers: Iterable[nn.Module]) -> None:
    weights = (m for layer in layers for m in layer.modules() if isinstance(m, Packed))
    hows = filter(None, (weight.spec.activations for weight in weights))
    if formats := sorted({how.format for how in hows if how.format}):
        warnings.warn(
            f"A float layer does not round its inputs to {' or '.join(formats)}, so its outputs "
            "differ by that rounding from the packed layer's.",
            stacklevel=4,
        )


def _fold_shift(layer: QuantLinear) -> None:
    """Decoding folds the inputs' scale and rotation into the weight. Their shift needs a bias."""
    shifts = "input_shift" in layer.packed.names
    if shifts and layer.bias is not None:
        layer.bias.data = (layer.bias.data + _shift_term(layer.packed)).to(layer.bias.dtype)
    elif shifts:
        warnings.warn(
            "A float layer with no bias cannot shift its inputs, so its outputs differ from the "
            "packed layer's by the shift times the weight's rounding error.",
            stacklevel=2,
        )


def _shift_term(packed: Packed) -> Tensor:
    """What the packed product adds to `x @ weight`, by the formula of `jquant.formats.spec`."""
    # An adapter sees its inputs unshifted.
    parts = {name: part for name, part in packed.named_parts().items() if name not in ADAPTER}
    weight = Packed(packed.spec._replace(transposed=False), packed.size, parts).float().decode()
    return parts["output_shift"][0] - (parts["input_shift"] * weight).sum(0)


def _stop_rounding_cache(layer: nn.Module) -> None:
    # The hook's handle is not kept: pickles from earlier releases would lack it.
    for key, hook in list(layer._forward_pre_hooks.items()):
        if hook is cache._stand_in:
            del layer._forward_pre_hooks[key], layer._forward_pre_hooks_with_kwargs[key]
            del layer._kv_rounding


def _unmark(model: Any) -> None:
    """Undoes `plugin.mark_quantized`, so that `save_pretrained` writes a float folder."""
    quantizer = vars(model).get("hf_quantizer")
    if quantizer is None or quantizer.quantization_config.quant_method != "jquant":
        return
    quantizer.remove_quantization_config(model)
    vars(model.config).pop("_is_quantized", None)
    floats = dict(model.named_parameters(remove_duplicate=False))
    model._tied_weights_keys = {
        user: owner
        for user, owner in model.all_tied_weights_keys.items()
        if user in floats and floats[user] is floats.get(owner)
    }
