"""Turns a module's float layers into packed ones, in place."""

import ctypes
import dataclasses
import functools
import logging
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from jquant.config.assign import Layer, assign
from jquant.config.config import HEAD_SCHEME, QuantConfig, is_named, rule_for, sparing_head
from jquant.formats.activations import CacheRounding, check_blocks
from jquant.formats.scheme import Scheme, needs_data
from jquant.utils.errors import naming
from torch_bridge import leftovers
from torch_bridge.cache import round_cache
from torch_bridge.convolution import CONVOLUTIONS, QuantConvolution
from torch_bridge.experts import QuantExperts, is_conventional
from torch_bridge.holder import Keeper, check_fit, is_packed_as
from torch_bridge.layers import QuantEmbedding, QuantLinear, refuse_float_only
from torch_bridge.packed import Packed
from torch_bridge.tensor import QuantTensor
from torch_bridge.weights import Weight, tied_weights
from torch_bridge.weights import is_transposed as is_transposed
from torch_bridge.weights import kind_of as kind_of
from torch_bridge.weights import tied_groups as tied_groups

Schemes = Mapping[str, Scheme | None]
# The places of each weight, its owner first.
Groups = Sequence[list[Weight]]

# Each is called with a module that has been converted. The transformers plug-in adds its own.
AFTER_CONVERT: list[Callable[[nn.Module], None]] = []

_log = logging.getLogger("torch_bridge")


def plan(model: nn.Module, config: QuantConfig) -> Schemes:
    """The scheme of each weight, by its name. Every route to a packed model goes through this."""
    if config._kv_cache is not None and not config._rules:
        return {}
    groups = tied_weights(model)
    config = _sparing_heads(config, model, groups)
    layers = _layers(model, config, groups)
    schemes = _narrowed(assign(config, layers), groups)
    for layer in layers:
        rule = rule_for(config, layer.name, layer.kind)
        cause = "no rule" if rule is None else f"rule {rule.match!r}"
        cause = cause if layer.tied_to is None else f"tied to {layer.tied_to}"
        _log.info("%s: %s (%s)", layer.name, schemes[layer.name] or "float", cause)
    leftovers.report(model, config, groups, schemes)
    return schemes


def forecast(model: nn.Module, config: QuantConfig, groups: Groups) -> Schemes:
    """What `plan` will give if the weights come to be tied so. It raises only if any plan would."""
    if config._kv_cache is not None and not config._rules:
        return {}
    config = _sparing_heads(config, model, groups)
    untied = [layer._replace(tied_to=None) for layer in _layers(model, config, groups)]
    with warnings.catch_warnings(action="ignore"):
        own = _narrowed(assign(config, untied), groups)
    return {weight.name: own.get(group[0].name) for group in groups for weight in group}


def weights_to_pack(model: nn.Module, schemes: Schemes) -> list[Weight]:
    """The float weights that `convert` would pack; of those that are tied, the owner."""
    owners = (group[0] for group in tied_weights(model) if schemes.get(group[0].name))
    return [weight for weight in owners if not isinstance(weight.parameter, QuantTensor)]


def convert(
    model: nn.Module,
    schemes: Schemes,
    cache: CacheRounding | None = None,
    inputs: Mapping[str, Any] | None = None,
    fitted: Mapping[str, Packed] | None = None,
) -> None:
    """Converts the layers that have a scheme, or whose weight is a packed tensor already.

    By a weight's name, `inputs` has its inputs part, and `fitted` what it is packed to already.
    """
    holders, jobs, inputs, fitted = _holders(model), [], inputs or {}, fitted or {}
    for group in tied_weights(model):
        owner, scheme = group[0], schemes.get(group[0].name)
        if scheme or isinstance(owner.parameter, QuantTensor):
            with naming(owner.name or type(owner.module).__name__):
                _check(group, scheme, holders[owner.identity])
                _check_activations(owner, scheme, owner.name in inputs or owner.name in fitted)
            jobs.append((owner.parameter.numel(), owner.name, group, scheme))
    if cache is not None:
        round_cache(model, cache)
    # Small weights go first, so that the room they free is there for the large ones.
    for _, name, group, scheme in sorted(jobs, key=lambda job: job[:2]):
        packed = _packed(group[0], scheme, inputs.get(name), fitted.get(name))
        for weight in group:
            # A spared head takes any weight, as a stored `state_dict` may not have spared it.
            _adopt(weight, packed, None if scheme is HEAD_SCHEME else scheme)
        _return_freed_memory()
    for hook in AFTER_CONVERT if jobs or cache else ():
        hook(model)


def packed_weights(model: nn.Module) -> dict[str, Tensor]:
    """Each packed weight, under each name that it has in the float model's `state_dict`."""
    return {
        f"{path}.{leaf}".removeprefix("."): getattr(module, leaf)
        for path, module in model.named_modules(remove_duplicate=False)
        for leaf in (module._held() if isinstance(module, Keeper) else ())
    }


def set_options(model: nn.Module, precision: str, implementation: str) -> None:
    for layer in model.modules():
        if isinstance(layer, QuantLinear | QuantExperts):
            layer.precision, layer.implementation = precision, implementation


def _sparing_heads(config: QuantConfig, model: nn.Module, groups: Groups) -> QuantConfig:
    """`sparing_head`, for the output heads that transformers' models name."""
    heads = list(_heads(model)) if config._bare else []
    owners = [group[0] for group in groups if any(weight.module in heads for weight in group)]
    return sparing_head(config, *(w.name for w in owners if not _has_lone_scheme(w, config)))


def _heads(module: Any) -> Iterator[nn.Module | None]:
    if hasattr(type(module), "get_output_embeddings"):
        yield module.get_output_embeddings()
    else:
        yield from (head for child in module.children() for head in _heads(child))


def _has_lone_scheme(weight: Weight, config: QuantConfig) -> bool:
    """Whether it is too late to spare it."""
    parameter, scheme = weight.parameter, config._rules[0].scheme
    return isinstance(parameter, QuantTensor) and bool(
        scheme and is_packed_as(parameter.packed, scheme)
    )


def _layers(model: nn.Module, config: QuantConfig, groups: Groups) -> list[Layer]:
    """What the rules choose among. A convolution is there only if one names it."""
    layers = []
    for group in groups:
        owner = group[0]
        if owner.is_optional and not is_named(config, owner.name):
            continue
        for weight in group:
            kind = "embedding" if weight.kind == "embedding" else "linear"
            layers.append(Layer(weight.name, kind, None if weight is owner else owner.name))
    if not layers:
        way_out = " To pack its convolutions, name them in a rule." if groups else ""
        raise ValueError(
            f"The {type(model).__name__} has no Linear or Embedding to quantize.{way_out}"
        )
    # A rule may also say of any other matrix that it is meant to stay float.
    for name in leftovers.other_matrices(model, groups):
        if is_named(config, name) and config.scheme_for(name) is None:
            layers.append(Layer(name, "linear"))
    return layers


def _narrowed(schemes: dict[str, Scheme | None], groups: Groups) -> Schemes:
    """Without the activations that convolutions cannot have, or that experts have no data for."""
    bare = {}
    for weight in (weight for group in groups for weight in group):
        scheme = schemes.get(weight.name)
        if scheme is None or scheme.activations is None:
            continue
        if weight.kind == "convolution" or (weight.kind == "experts" and needs_data(scheme)):
            bare[weight.name] = dataclasses.replace(scheme, activations=None)
    if bare:
        warnings.warn(
            f"{len(bare)} weights, such as {next(iter(bare))}, are packed but keep float inputs. A "
            "convolution takes no 'activations', and stacked experts only those that need no data.",
            stacklevel=4,
        )
    return schemes | bare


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


def _check(group: Sequence[Weight], scheme: Scheme | None, holders: list[str]) -> None:
    """Refuses what can be known before any weight is lost."""
    way_out = 'Leave it in float with a rule of "scheme": null.'
    if others := [key for key in holders if key not in [weight.key for weight in group]]:
        raise ValueError(f"its weight is also {others[0]}, which cannot be packed. {way_out}")
    if len({weight.transposed for weight in group}) > 1:
        names = ", ".join(weight.name for weight in group)
        raise ValueError(f"its weight is used both ways round, by {names}. {way_out}")
    for weight in group:
        values = weight.parameter
        if not isinstance(values, nn.Parameter) or nn.parameter.is_lazy(values):
            raise ValueError(f"its weight is computed or lazy, not a plain parameter. {way_out}")
        if weight.kind == "embedding":
            refuse_float_only(weight.module)
        if isinstance(values, QuantTensor):
            check_fit(values.packed, weight.declared_shape or values.shape, weight.transposed)
            if scheme is not None and not is_packed_as(values.packed, scheme):
                raise ValueError(
                    f"it is {values.scheme} already, not {scheme}. Start from the float model."
                )


def _check_activations(weight: Weight, scheme: Scheme | None, observed: bool) -> None:
    values = weight.parameter
    if isinstance(values, QuantTensor):
        values.packed.for_scheme(scheme)
    elif scheme is not None and (how := scheme.activations) is not None:
        check_blocks(how.hadamard, values.shape[-1 if weight.transposed else -2])
        if not (observed or values.is_meta):
            how.check_without_data()


def _packed(weight: Weight, scheme: Scheme | None, inputs: Any, fitted: Packed | None) -> Packed:
    values = weight.parameter
    if scheme is None or isinstance(values, QuantTensor):
        return values.packed.for_scheme(scheme)
    if fitted is None:
        return weight.quantize(values, scheme, inputs)
    fitted = fitted.as_kernel(values.shape) if weight.kind == "convolution" else fitted
    with naming(weight.name):
        check_fit(fitted, tuple(values.shape), weight.transposed)
    return fitted.to(values.device, values.dtype)


def _adopt(weight: Weight, packed: Packed, scheme: Scheme | None) -> None:
    """Changes the layer's class, so that its hooks and every reference to it stay good."""
    layer = weight.module
    if weight.is_held:
        scheme = scheme or layer._held()[weight.leaf].declared
    else:
        delattr(layer, weight.leaf)
    if not isinstance(layer, Keeper):
        layer.__class__ = _packed_class(layer.__class__)
        if isinstance(layer, QuantLinear):
            layer.in_features, layer.out_features = packed.size
            layer.precision, layer.implementation = "exact", "auto"
    layer._hold(weight.leaf, packed, scheme)


@functools.cache
def _packed_class(original: Any) -> type[Keeper]:
    """A subclass keeps its own methods, which see the packed weight as a tensor."""
    base = _base_of(original)
    stock = nn.Embedding, nn.Linear, NonDynamicallyQuantizableLinear
    if original in stock or original.__module__ == "transformers.pytorch_utils":
        return base

    def reduce(self: nn.Module, protocol: int) -> tuple:
        return _blank, (original,), self.__getstate__()

    replaced = is_conventional(original) or any(original.forward is c.forward for c in stock)
    methods = {"__reduce_ex__": reduce} | ({} if replaced else {"forward": original.forward})
    return type(f"Quant{original.__name__}", (base, original), methods)


def _base_of(original: type[nn.Module]) -> type[Keeper]:
    if issubclass(original, CONVOLUTIONS):
        return QuantConvolution
    bases = {"embedding": QuantEmbedding, "linear": QuantLinear, None: QuantExperts}
    return bases[kind_of(object.__new__(original))]


def _blank(original: Any) -> Keeper:
    return object.__new__(_packed_class(original))
