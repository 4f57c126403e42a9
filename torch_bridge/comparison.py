"""`compare`: where a packed module departs from its float twin."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_bridge.batches import as_call, evaluating
from torch_bridge.floats import is_packed_layer
from torch_bridge.packed import Packed

_KEEP_A_TWIN = "quantize_model works in place, so give it `copy.deepcopy(floats)`."


class LayerError(NamedTuple):
    """One packed layer's relative errors. Both are None if it was never called.

    Attributes:
        scheme: How its weight is packed.
        own: Of its outputs, when it is given the float model's inputs.
        accumulated: Of its outputs within the packed model. It is also None if the two models
            gave it different numbers of rows, as a router may.
    """

    scheme: str
    own: float | None
    accumulated: float | None


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as a table.

    Attributes:
        layers: Each packed layer by name, in the order in which they first ran.
        output: The relative error of all the float tensors that the module returns, if any.
    """

    layers: dict[str, LayerError]
    output: float | None

    def __repr__(self) -> str:
        rows = [("layer", "scheme", "own", "accumulated")]
        for name, (scheme, own, accumulated) in self.layers.items():
            errors = ("-", "never called") if own is None else map(_percent, (own, accumulated))
            rows.append((name or "(the module)", scheme, *errors))  # type: ignore[arg-type]
        rows.append(("(output)", "", "", _percent(self.output)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        line = "{:<%d}  {:<%d}  {:>%d}  {:>%d}" % tuple(widths)  # noqa: UP031
        return "\n".join(line.format(*row) for row in rows)


def compare(packed: nn.Module, floats: nn.Module, batches: Iterable[Any]) -> Comparison:
    """Measures the error of each packed layer against its float twin, on your own inputs.

    An error is the norm of a difference over that of the float values, taken over all batches.
    Both modules run in evaluation mode. The float layers' outputs are held for one batch at a time.

    Args:
        packed: A module with packed layers.
        floats: The same module before it was packed, on the same device.
        batches: Each is the module's one argument, a tuple of them, or a dict of keywords.

    Returns:
        An object that prints as a table. Its `output` is the error of the module's outputs. Its
        `layers` maps names, in the order of running, to each layer's `scheme`, its `own` error on
        the float model's inputs, and the error that has `accumulated` at its output.

    Examples:
        >>> import copy
        >>> floats = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 8))
        >>> packed = torch_bridge.quantize_model(copy.deepcopy(floats), "int8")
        >>> result = torch_bridge.compare(packed, floats, [torch.randn(16, 64)])
        >>> result.layers["1"].scheme, result.output < 0.02
        ('int8-g32-sym', True)
    """
    meters, output = _meters(packed, floats), _Error()
    order: dict[str, _Meter] = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(evaluating(packed))
        stack.enter_context(evaluating(floats))
        for meter in meters:
            meter.attach(stack, order)
        for batch in _checked(batches):
            expected = _copies(_call(floats, batch))
            output.add(_call(packed, batch), expected)
            for meter in meters:
                meter.end_batch()
    order |= {meter.name: meter for meter in meters}
    return Comparison({name: meter.result() for name, meter in order.items()}, output.relative)


@dataclasses.dataclass
class _Error:
    """Sums of squares, of differences and of the expected values."""

    difference: float = 0.0
    size: float = 0.0
    measured: bool = False
    aligned: bool = True

    def add(self, result: Any, expected: list[Tensor]) -> None:
        found = list(_float_tensors(result))
        self.aligned &= [x.shape for x in found] == [x.shape for x in expected]
        for x, y in zip(found, expected, strict=True) if self.aligned else ():
            # Logits that both models mask with an infinity are no error, and have no size.
            self.difference += _squares((x.float() - y.float()).where(x != y, 0))
            self.size += _squares(y.nan_to_num(0, 0, 0))
            self.measured = True

    @property
    def relative(self) -> float | None:
        if not (self.measured and self.aligned):
            return None
        return math.sqrt(self.difference / self.size) if self.size else self.difference and math.inf


class _Meter:
    """The hooks on a packed layer and its twin, whose outputs wait for the packed model's run."""

    def __init__(self, name: str, layer: nn.Module, twin: nn.Module) -> None:
        self.name, self.layer, self.twin = name, layer, twin
        self.own, self.accumulated = _Error(), _Error()
        self.waiting: collections.deque[list[Tensor]] = collections.deque()

    def attach(self, stack: contextlib.ExitStack, order: dict[str, "_Meter"]) -> None:
        def see_twin(_: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
            order.setdefault(self.name, self)
            self.waiting.append(_copies(output))
            self.own.add(self.layer.forward(*args, **kwargs), self.waiting[-1])

        def see_layer(_: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
            self.accumulated.add(output, self.waiting.popleft() if self.waiting else [])

        hooks: dict[nn.Module, Callable] = {self.twin: see_twin, self.layer: see_layer}
        for module, hook in hooks.items():
            # They go before the user's own hooks, which may replace the output.
            stack.enter_context(module.register_forward_hook(hook, prepend=True, with_kwargs=True))

    def end_batch(self) -> None:
        self.accumulated.aligned &= not self.waiting
        self.waiting.clear()

    def result(self) -> LayerError:
        schemes = (str(m.spec.scheme) for m in self.layer.modules() if isinstance(m, Packed))
        scheme = ", ".join(dict.fromkeys(schemes))
        return LayerError(scheme, self.own.relative, self.accumulated.relative)


def _meters(packed: nn.Module, floats: nn.Module) -> list[_Meter]:
    for module in packed, floats:
        if not isinstance(module, nn.Module):
            raise ValueError(f"compare takes two torch modules, not a {type(module).__name__}.")
    layers = {name: layer for name, layer in packed.named_modules() if is_packed_layer(layer)}
    if not layers:
        raise ValueError(
            f"The first {type(packed).__name__} has no packed layer. Pass the packed module "
            "first, and its float twin second."
        )
    twins = dict(floats.named_modules(remove_duplicate=False))
    for name in layers:
        if name not in twins:
            raise ValueError(f"The float module has no layer {name!r}, so it is not the twin.")
        if is_packed_layer(twins[name]):
            raise ValueError(f"The layer {name!r} is packed in both modules. {_KEEP_A_TWIN}")
    return [_Meter(name, layer, twins[name]) for name, layer in layers.items()]


def _checked(batches: Any) -> Iterator[Any]:
    """The batches, one at a time, so that a generator's are never all in memory."""
    if hasattr(batches, "shape") or isinstance(batches, str | Mapping):
        raise ValueError(
            f"compare takes a list of batches, not a {type(batches).__name__}. Pass [batch]."
        )
    count = 0
    for count, batch in enumerate(batches, 1):  # noqa: B007
        yield batch
    if not count:
        raise ValueError("compare was given no batch. Give some of the module's real inputs.")


def _call(module: nn.Module, batch: Any) -> Any:
    """On copies, as a module may change its arguments in place."""

    def copy(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else value

    args, kwargs = as_call(batch)
    return module(*map(copy, args), **{key: copy(value) for key, value in kwargs.items()})


def _copies(result: Any) -> list[Tensor]:
    """What follows a layer may change its output in place, as `ReLU(inplace=True)` does."""
    return [tensor.clone() for tensor in _float_tensors(result)]


def _float_tensors(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        if result.is_floating_point():
            yield from result.unbind() if result.is_nested else [result]
    elif isinstance(result, Mapping | tuple | list):
        for member in result.values() if isinstance(result, Mapping) else result:
            yield from _float_tensors(member)
    elif dataclasses.is_dataclass(result):
        yield from _float_tensors([getattr(result, f.name) for f in dataclasses.fields(result)])


def _squares(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.float())) ** 2


def _percent(error: float | None) -> str:
    return "-" if error is None else f"{error:.2%}"
