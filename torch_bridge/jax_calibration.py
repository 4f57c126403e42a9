"""Runs a module on sample inputs, to fit its weights, static activations and a static KV cache."""

import contextlib
import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from jquant.calibration.observers import EMPTY_BATCHES, fit_inputs, listed_batches
from jquant.formats.activations import CacheRounding, unobserved
from jquant.formats.scheme import Scheme, needs_data
from jquant.quantizer.inputs import Inputs
from jquant.utils.errors import naming
from torch_bridge.batches import as_call, evaluating
from torch_bridge.cache import attention_layers, cache_keyword
from torch_bridge.conversion import Schemes, convert, weights_to_pack
from torch_bridge.jax_arrays import to_jax
from torch_bridge.jax_models.fitting import UntraceableError, fit_weights


def convert_calibrated(
    model: nn.Module, schemes: Schemes, cache: CacheRounding | None, calibrate: Any
) -> None:
    """As in JAX, inputs are measured in the float model, and the cache in the converted one."""
    batches = listed_batches(calibrate)
    layers, unmeasured = _to_observe(model, schemes), cache if cache and cache.needs_data else None
    if not (weights_to_pack(model, schemes) or unmeasured):
        raise ValueError(
            "calibrate= would have no effect, as the config packs no weight that is still float. "
            "Start from the float model."
        )
    list(_runs(model, batches))  # This shows a bad batch in torch's own words.
    fitted, inputs = {}, {}
    try:
        fitted = fit_weights(model, schemes, batches)
    except UntraceableError as error:
        if str(error) == EMPTY_BATCHES or not (layers or unmeasured):
            raise ValueError(f"calibrate= cannot fit this module's weights. {error}") from error
        warnings.warn(f"calibrate= fits activations, but not weights. {error}", stacklevel=3)
        inputs = _observe_inputs(model, layers, batches)
    convert(model, schemes, None if unmeasured else cache, inputs, fitted)
    if unmeasured:
        convert(model, {}, _observe_cache(model, unmeasured, batches))


def _to_observe(model: nn.Module, schemes: Schemes) -> dict[str, tuple[Tensor, Scheme]]:
    """Each float layer whose activations need data: its weight as [in, out], and its scheme."""
    return {
        weight.name: (weight.parameter.T if weight.transposed else weight.parameter, scheme)
        for weight in weights_to_pack(model, schemes)
        if (scheme := schemes[weight.name]) and needs_data(scheme)
    }


def _observe_inputs(
    model: nn.Module, layers: Mapping[str, tuple[Tensor, Scheme]], batches: Sequence[Any]
) -> dict[str, Inputs | None]:
    """The inputs part of each layer, from hooks, which serve a module that cannot be traced."""
    record = _Record({model.get_submodule(name): name for name in layers})
    hows = [scheme.activations for _, scheme in layers.values()]
    record.keeps_rows = any(how.hadamard and how.is_static for how in hows if how)
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if module in record.names:
                hooks.enter_context(module.register_forward_pre_hook(record.see, with_kwargs=True))
            elif "Norm" in type(module).__name__:
                hooks.enter_context(module.register_forward_hook(record.see_norm))
        for _ in _runs(model, batches):
            record.readers.clear()
    for name in layers:
        if name not in record.first:
            with naming(name):
                raise unobserved("no sample batch calls it")
    fitted: dict[str, Inputs | None] = {}
    for first, names in record.siblings.items():
        weights = [to_jax(layers[name][0].detach().float()) for name in names]
        schemes, rows = [layers[name][1] for name in names], to_jax(record.rows[first])
        with naming(first):
            parts = fit_inputs(rows, weights, schemes, first in record.after_norms)
        fitted |= zip(names, parts, strict=True)
    return fitted


def _observe_cache(model: nn.Module, cache: CacheRounding, batches: Sequence[Any]) -> CacheRounding:
    """The rounding, with the largest key and value of each head."""
    spy = _CacheSpy()
    with contextlib.ExitStack() as hooks:
        for layer in attention_layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(spy.stand_in, with_kwargs=True))
        list(_runs(model, batches))
    return cache.with_peaks([torch.stack(spy.peaks[i]).amax(0).tolist() for i in sorted(spy.peaks)])


def _runs(model: nn.Module, batches: Sequence[Any]) -> Iterator[None]:
    with evaluating(model):
        for args, kwargs in map(as_call, batches):
            model(*args, **kwargs)
            yield


class _Record:
    """What layers were given. Siblings are those that first ran on one tensor.

    Attributes:
        first: The first sibling of each layer that has run.
        rows: For each call of a layer, [samples, rows, in]. Only a rotation needs every row: the
            other observers find all that they need in each sample's least and greatest values.
    """

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        self.names, self.keeps_rows = names, False
        self.rows: dict[str, list[Tensor]] = defaultdict(list)
        self.siblings: dict[str, list[str]] = defaultdict(list)
        self.after_norms: set[str] = set()
        self.readers, self._normed = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.first: dict[str, str] = {}

    def see_norm(self, module: nn.Module, args: tuple, output: Any) -> None:
        if isinstance(output, Tensor):
            self._normed[output] = True

    def see(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        name, x = self.names[module], (*args, *kwargs.values())[0]
        if not x.numel():
            return
        if name not in self.first:
            self.first[name] = self.readers.setdefault(x, name)
            self.siblings[self.first[name]].append(name)
            self.after_norms.update([name] if x in self._normed else [])
        if self.first[name] == name:
            rows = x.reshape(len(x) if x.ndim > 1 else 1, -1, x.shape[-1]).float()
            kept = rows.clone() if self.keeps_rows else torch.stack(rows.aminmax(dim=1), 1)
            self.rows[name].append(kept.cpu())


@dataclasses.dataclass
class _CacheSpy:
    peaks: dict[int, list[Tensor]] = dataclasses.field(default_factory=lambda: defaultdict(list))

    def stand_in(self, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple:
        return args, kwargs | {cache_keyword(layer): self}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple:
        self.peaks[layer].append(torch.stack([x.abs().amax((0, 2, 3)) for x in (keys, values)]))
        return keys, values
