"""Makes a packed layer float where PEFT needs to write to its weight.

PEFT has no place to register a quantized layer, and tells a layer nothing when it wraps or copies
it. But it walks the model's `named_modules` straight after, which shows each layer its new name.
"""

import functools
import re
import warnings
import weakref
from collections.abc import Collection
from typing import Any

from torch import nn

from jquant.formats.plain import PlainTensor
from torch_bridge import holder
from torch_bridge.arrays import to_numpy
from torch_bridge.conversion import kind_of
from torch_bridge.experts import QuantExperts
from torch_bridge.floats import is_packed_layer, restore
from torch_bridge.packed import Packed

_IN_SAVED_COPY = re.compile(r"(?:^|\.)modules_to_save\.([^.]+)")
# The layers whose PEFT wrapper has been found. Models are walked often, and the search is slow.
_wrapped: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def on_visit(layer: nn.Module, name: str, visited: Collection[nn.Module]) -> None:
    """`visited` holds the layer's ancestors, but is empty if the walk keeps duplicates."""
    if match := _IN_SAVED_COPY.search(name):
        if (root := _root(layer, name, visited)) is None:
            restore([layer], trainable=True)
        else:
            restore(root.get_submodule(name[: match.end()]).modules(), trainable=True)
            root.get_submodule(name[: match.start()]).register_load_state_dict_pre_hook(_decode)
            _freeze_for_inference(root, adapter=match[1])
    elif name.rpartition(".")[2] == "base_layer":
        if isinstance(layer, QuantExperts):
            warnings.warn(
                "PEFT adapts experts only in float, so those that it targets are decoded. To keep "
                "them packed, leave them out of the adapter's targets.",
                stacklevel=1,
            )
            restore([layer], trainable=False)
        elif layer not in _wrapped:
            _hook_merge(layer, visited)
    elif name:  # It was unloaded, and may get another wrapper.
        _wrapped.discard(layer)


def _hook_merge(layer: nn.Module, visited: Collection[Any]) -> None:
    for wrapper in visited:
        is_tuner = hasattr(type(wrapper), "merge") and hasattr(type(wrapper), "get_base_layer")
        if is_tuner and wrapper.get_base_layer() is layer:
            wrapper.merge = functools.partial(_merge, wrapper)
            _wrapped.add(layer)


def _merge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """The wrapper's own `merge`, into a float layer."""
    layer = wrapper.get_base_layer()
    if is_packed_layer(layer):
        warnings.warn(
            "Merging makes each adapted layer float, since packing it again would round away much "
            "of the adapter. torch_bridge.quantize_model can pack the merged model.",
            stacklevel=1,
        )
        restore([layer], trainable=False)
    # PEFT took a packed Conv1D for a Linear, whose weight lies the other way round.
    if not isinstance(layer, nn.Linear) and kind_of(layer) == "linear":
        if not hasattr(wrapper, "fan_in_fan_out"):
            raise ValueError(
                f"PEFT cannot merge a {type(wrapper).__name__} into a Conv1D. Leave it unmerged."
            )
        wrapper.fan_in_fan_out = True
    type(wrapper).merge(wrapper, *args, **kwargs)


def _root(layer: nn.Module, name: str, visited: Collection[nn.Module]) -> nn.Module | None:
    """The module at which the walk began."""

    def child(module: Any, word: str) -> Any:
        return getattr(module, word, None)

    return next((m for m in visited if functools.reduce(child, name.split("."), m) is layer), None)


def _freeze_for_inference(root: nn.Module, adapter: str) -> None:
    """PEFT set the copies' flags before they had weights. The adapter's other tensors show how."""
    copies, others = list[nn.Parameter](), list[nn.Parameter]()
    for name, parameter in root.named_parameters(remove_duplicate=False):
        if adapter in name.split("."):
            (copies if _IN_SAVED_COPY.search(name) else others).append(parameter)
    if others and not any(parameter.requires_grad for parameter in others):
        for parameter in copies:
            parameter.requires_grad_(False)


def _decode(wrapper: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Adapters from earlier releases hold their copies packed."""
    for key in [key for key in state if _IN_SAVED_COPY.search(key)]:
        # PEFT moves only the marker under the copy's name, as it knows of no other parts.
        for home in f"{key}.", f"{_IN_SAVED_COPY.sub('', key)}.":
            if f"{home}spec" in state:
                names = [name for name in state if name.startswith(home)]
                parts = {name.removeprefix(home): to_numpy(state.pop(name)) for name in names}
                state[key] = Packed.from_plain(PlainTensor.from_arrays(parts)).decode()


holder.ON_VISIT.append(on_visit)
