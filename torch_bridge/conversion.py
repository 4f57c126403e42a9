"""Turns a module's float layers into packed ones, in place."""

import ctypes
import functools
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from jquant.config.assign import Layer, assign
from jquant.config.config import QuantConfig, rule_for
from jquant.formats.activations import CacheRounding, check_blocks
from jquant.formats.scheme import Scheme
from jquant.utils.errors import naming
from torch_bridge.cache import round_cache
from torch_bridge.holder import Holder, check_fit, is_packed_as, quantize
from torch_bridge.layers import QuantEmbedding, QuantLinear, refuse_float_only
from torch_bridge.packed import Packed
from torch_bridge.tensor import QuantTensor

Schemes = Mapping[str, Scheme | None]

# Each is called with a module that has been converted. The transformers plug-in adds its own.
AFTER_CONVERT: list[Callable[[nn.Module], None]] = []

_log = logging.getLogger("torch_bridge")


def kind_of(module: nn.Module) -> str | None:
    if isinstance(module, nn.Embedding | QuantEmbedding):
        return "embedding"
    return "linear" if isinstance(module, nn.Linear | QuantLinear) or _is_conv1d(module) else None


def is_transposed(layer: nn.Module) -> bool:
    """Whether the layer's weight is [out, in]."""
    return layer.packed.spec.transposed if isinstance(layer, Holder) else not _is_conv1d(layer)


def tied_groups(model: nn.Module, ties: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
    """The layers that share each weight, its owner first. `ties` names more, as user to owner."""
    layers = {name: m for name, m in model.named_modules(remove_duplicate=False) if kind_of(m)}
    groups: dict[int, dict[str, nn.Module]] = defaultdict(dict)
    for name in sorted(layers, key=lambda name: kind_of(layers[name]) != "embedding"):
        owner = layers.get((ties or {}).get(name, name), layers[name])
        groups[_weight_id(owner)][name] = layers[name]
    return list(groups.values())


def plan(model: nn.Module, config: QuantConfig, ties: Mapping[str, str] | None = None) -> Schemes:
    """The scheme of each layer."""
    if config._kv_cache is not None and not config._rules:
        return {}
    layers = []
    for group in tied_groups(model, ties):
        owner = next(iter(group))
        for name, module in group.items():
            layers.append(Layer(name, str(kind_of(module)), None if name == owner else owner))
    if not layers:
        raise ValueError(f"The {type(model).__name__} has no Linear or Embedding to quantize.")
    schemes = assign(config, layers)
    for layer in layers:
        rule = rule_for(config, layer.name, layer.kind)
        cause = "no rule" if rule is None else f"rule {rule.match!r}"
        cause = cause if layer.tied_to is None else f"tied to {layer.tied_to}"
        _log.info("%s: %s (%s)", layer.name, schemes[layer.name] or "float", cause)
    return schemes


def convert(
    model: nn.Module,
    schemes: Schemes,
    cache: CacheRounding | None = None,
    inputs: Mapping[str, Any] | None = None,
) -> None:
    """Converts the layers that have a scheme, or whose weight is a packed tensor already."""
    holders, jobs, inputs = _holders(model), [], inputs or {}
    for group in tied_groups(model):
        name, layer = next(iter(group.items()))
        if (scheme := schemes.get(name)) or isinstance(layer.weight, QuantTensor):
            with naming(name or type(layer).__name__):
                _check(group, scheme, holders[_weight_id(layer)])
                _check_activations(layer, scheme, name in inputs)
            jobs.append((layer.weight.numel(), name, group, scheme))
    if cache is not None:
        round_cache(model, cache)
    # Small weights go first, so that the room they free is there for the large ones.
    for _, name, group, scheme in sorted(jobs, key=lambda job: job[:2]):
        packed = _packed(name, group[name], scheme, inputs.get(name))
        for layer in group.values():
            _adopt(layer, packed, scheme)
        _return_freed_memory()
    for hook in AFTER_CONVERT if jobs or cache else ():
        hook(model)


def packed_weights(model: nn.Module) -> dict[str, Tensor]:
    """Each packed weight, under each name that it has in the float model's `state_dict`."""
    layers = model.named_modules(remove_duplicate=False)
    return {f"{path}.weight".lstrip("."): m.weight for path, m in layers if isinstance(m, Holder)}


def check_shapes(model: nn.Module) -> None:
    """Raises unless each layer's weight has the shape that the layer was built with."""
    for name, layer in model.named_modules():
        if kind_of(layer) and layer.weight.shape != _declared_shape(layer):
            raise ValueError(
                f"{name}: the weight has shape {tuple(layer.weight.shape)}, but the layer needs "
                f"{_declared_shape(layer)}. The checkpoint does not fit its config."
            )


def set_options(model: nn.Module, precision: str, implementation: str) -> None:
    for layer in model.modules():
        if isinstance(layer, QuantLinear):
            layer.precision, layer.implementation = precision, implementation


def _holders(model: nn.Module) -> Mapping[int, list[str]]:
    """The names of each parameter, by its id."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return names


def _return_freed_memory() -> None:
    """glibc would keep the pages of small weights, and no other thread could use them."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _is_conv1d(module: nn.Module) -> bool:
    home = sys.modules.get("transformers.pytorch_utils")
    return home is not None and isinstance(module, home.Conv1D)


def _weight_id(layer: nn.Module) -> int:
    if isinstance(layer, Holder):
        return id(layer.packed)
    return id(dict(layer.named_parameters(recurse=False)).get("weight", layer))


def _declared_shape(layer: Any) -> tuple[int, int]:
    if kind_of(layer) == "embedding":
        return layer.num_embeddings, layer.embedding_dim
    if _is_conv1d(layer):
        return layer.nx, layer.nf
    return (layer.in_features, layer.out_features)[:: -1 if is_transposed(layer) else 1]


def _check(group: Mapping[str, Any], scheme: Scheme | None, holders: list[str]) -> None:
    """Refuses what can be known before any weight is lost."""
    way_out = 'Leave it in float with a rule of "scheme": null.'
    if others := [name for name in holders if name.rpartition(".")[0] not in group]:
        raise ValueError(f"its weight is also {others[0]}, which cannot be packed. {way_out}")
    if len(set(map(is_transposed, group.values()))) > 1:
        raise ValueError(f"its weight is used both ways round, by {', '.join(group)}. {way_out}")
    for layer in group.values():
        weight = layer.weight
        if not isinstance(weight, nn.Parameter) or nn.parameter.is_lazy(weight):
            raise ValueError(f"its weight is computed or lazy, not a plain parameter. {way_out}")
        if kind_of(layer) == "embedding":
            refuse_float_only(layer)
        if isinstance(weight, QuantTensor):
            check_fit(weight.packed, _declared_shape(layer), is_transposed(layer))
            if scheme is not None and not is_packed_as(weight.packed, scheme):
                raise ValueError(
                    f"it is {weight.scheme} already, not {scheme}. Start from the float model."
                )


def _check_activations(layer: Any, scheme: Scheme | None, observed: bool) -> None:
    if isinstance(layer.weight, QuantTensor):
        layer.weight.packed.for_scheme(scheme)
    elif scheme is not None and (how := scheme.activations) is not None:
        check_blocks(how.hadamard, layer.weight.shape[is_transposed(layer)])
        if not (observed or layer.weight.is_meta):
            how.check_without_data()


def _packed(name: str, layer: Any, scheme: Scheme | None, inputs: Any) -> Packed:
    if scheme is None or isinstance(layer.weight, QuantTensor):
        return layer.weight.packed.for_scheme(scheme)
    return quantize(name, layer.weight, scheme, is_transposed(layer), inputs)


def _adopt(layer: Any, packed: Packed, scheme: Scheme | None) -> None:
    """Changes the layer's class, so that its hooks and every reference to it stay good."""
    if not isinstance(layer, Holder):
        del layer.weight
        layer.__class__ = _packed_class(layer.__class__)
        layer.declared = None
        if isinstance(layer, QuantLinear):
            layer.in_features, layer.out_features = packed.size
            layer.precision, layer.implementation = "exact", "auto"
    layer.packed, layer.declared = packed, scheme or layer.declared


@functools.cache
def _packed_class(original: Any) -> type[Holder]:
    """A subclass keeps its own methods, which see the packed weight as a tensor."""
    base = QuantEmbedding if issubclass(original, nn.Embedding) else QuantLinear
    stock = nn.Embedding, nn.Linear, NonDynamicallyQuantizableLinear
    if original in stock or original.__module__ == "transformers.pytorch_utils":
        return base

    def reduce(self: nn.Module, protocol: int) -> tuple:
        return _blank, (original,), self.__getstate__()

    inherited = any(original.forward is parent.forward for parent in stock)
    methods = {"__reduce_ex__": reduce} | ({} if inherited else {"forward": original.forward})
    return type(f"Quant{original.__name__}", (base, original), methods)


def _blank(original: Any) -> Holder:
    return object.__new__(_packed_class(original))
