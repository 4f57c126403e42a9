"""An 8-bit KV cache for transformers' models.

A hook gives each attention layer a stand-in for its cache. That hands the real one bytes in place
of floats, so sliding windows, beam search and the like work as they do on any tensor.
"""

import dataclasses
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from jquant.formats.activations import CacheRounding
from torch_bridge.inputs import rounded, to_codes

_CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_PEAK_BYTES = 4
_signature = functools.cache(inspect.signature)


def attention_layers(model: nn.Module) -> list[Any]:
    """The innermost modules that have a layer's number and take transformers' cache."""

    def attends(module: nn.Module) -> bool:
        numbered = isinstance(getattr(module, "layer_idx", None), int)
        return numbered and bool(cache_keyword(module))

    return [m for m in model.modules() if attends(m) and sum(map(attends, m.modules())) == 1]


def rounding_of(model: nn.Module) -> CacheRounding | None:
    found = (getattr(module, "_kv_rounding", None) for module in model.modules())
    return next(filter(None, found), None)


def check_cache(model: Any, rounding: CacheRounding) -> None:
    """Raises unless the model can use the rounding as it is."""
    if not (layers := attention_layers(model)):
        raise ValueError(
            f"The config asks for a KV cache in {rounding}, but the {type(model).__name__} has no "
            "attention layer that takes transformers' cache. Leave the cache out of the config."
        )
    config = getattr(layers[0], "config", None)
    heads = getattr(config, "num_key_value_heads", None) or getattr(
        config, "num_attention_heads", 1
    )
    rounding.check_fit(max(layer.layer_idx for layer in layers) + 1, heads)


def round_cache(model: nn.Module, rounding: CacheRounding) -> None:
    check_cache(model, rounding)
    for layer in attention_layers(model):
        if not hasattr(layer, "_kv_rounding"):
            layer.register_forward_pre_hook(_stand_in, with_kwargs=True)
        layer._kv_rounding = rounding


def _stand_in(layer: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    name = cache_keyword(layer)
    return args, kwargs | {name: _Rounder(kwargs.get(name), layer._kv_rounding)}


def cache_keyword(layer: nn.Module) -> str:
    """By which it takes the cache, if it does. transformers has renamed that."""
    names = _signature(type(layer).forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in names), "")


@dataclasses.dataclass
class _Rounder:
    """With no cache behind it, it still rounds, so that `use_cache` does not change the logits."""

    cache: Any
    rounding: CacheRounding

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple:
        new, how = (keys, values), self.rounding.how
        pairs = [(x.float(), self._peaks(x, layer, side)) for side, x in enumerate(new)]
        if self.cache is None:
            return tuple(rounded(x, peaks, how).to(keys.dtype) for x, peaks in pairs)
        held = self.cache.update(*(self._encode(*pair) for pair in pairs), layer, *args, **kwargs)
        return tuple(map(self._decode, held, new))

    def _peaks(self, x: Tensor, layer: int, side: int) -> Tensor:
        if self.rounding.peaks is None:
            return x.detach().abs().amax(-1, keepdim=True).float()
        heads = x.new_tensor(self.rounding.peaks[layer][side], dtype=torch.float32)
        return heads[:, None, None].expand(*x.shape[:-1], 1)

    def _encode(self, x: Tensor, peaks: Tensor) -> Tensor:
        """uint8 [batch, heads, tokens, depth + 4]: the codes, and then their float32 step."""
        codes, steps = to_codes(x.detach(), peaks, self.rounding.how)
        fields = codes.to(_CODE_DTYPES[str(self.rounding.how.format)]), _dense(steps)
        return torch.cat([field.view(torch.uint8) for field in fields], -1)

    def _decode(self, held: Tensor, new: Tensor) -> Tensor:
        codes = held[..., :-_PEAK_BYTES].view(_CODE_DTYPES[str(self.rounding.how.format)])
        steps = _dense(held[..., -_PEAK_BYTES:]).view(torch.float32)
        seen = (codes.float() * steps).to(new.dtype)
        if new.requires_grad:  # Derivatives pass straight through to the newest tokens.
            older = seen.shape[-2] - new.shape[-2]
            seen = seen + nn.functional.pad(new - new.detach(), (0, 0, older, 0))
        return seen


def _dense(x: Tensor) -> Tensor:
    """With the strides that a view as another type needs, even along axes of length one."""
    return x.clone(memory_format=torch.contiguous_format)
