"""What the layers share: packed weights, and their place in a `state_dict`."""

import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from jquant.checkpoint.reader import MARKER
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import FOREIGN_METHODS, Scheme, stored
from jquant.formats.spec import INPUT_PARTS
from jquant.utils.errors import naming
from torch_bridge.arrays import from_numpy, to_numpy
from torch_bridge.packed import Packed
from torch_bridge.tensor import QuantTensor

# Each is called with a layer, its name and the modules before it, when a walk reaches it.
ON_VISIT: list[Callable[[nn.Module, str, Collection[nn.Module]], None]] = []


class Held(NamedTuple):
    """One of a module's packed weights.

    Attributes:
        packed: Its buffers.
        declared: The scheme that it must have, with how to choose codes; None for any.
    """

    packed: Packed
    declared: Scheme | None

    def check(self, packed: Packed) -> None:
        """Raises unless the other weight can take this one's place."""
        check_fit(packed, self.packed.shape, self.packed.spec.transposed)
        if self.declared is not None and not is_packed_as(packed, self.declared):
            raise ValueError(
                f"the weight is {packed.spec.scheme}, but the layer is {self.declared}. Quantize "
                "the model with the config that the weight was packed with."
            )
        packed.for_scheme(self.declared)

    def pack(self, name: str, weight: Tensor) -> Packed:
        """A float weight, quantized as this one is."""
        own, spec = self.packed, self.packed.spec
        if weight.shape != own.shape:
            raise ValueError(
                f"{name} has shape {tuple(weight.shape)}, but the layer needs {own.shape}."
            )
        scheme = self.declared or dataclasses.replace(spec.scheme, activations=spec.activations)
        if own.kernel_shape:
            return quantize_kernel(name, weight, scheme)
        # What was measured of the layer's inputs holds for its new weight too.
        measured = any(part in INPUT_PARTS for part in own.names) and weight.ndim == 2
        return quantize(name, weight, scheme, spec.transposed, own if measured else None)

    def load(self, packed: Packed, assign: bool = False) -> None:
        """Takes the values, for the layers tied to this one too. As `load_state_dict` does."""
        own, packed = self.packed, packed.for_scheme(self.declared)
        if not assign:
            packed = packed.alias().to(None if own.codes.is_meta else own.codes.device, own.dtype)
        own.become(packed)

    def save(self, destination: dict, key: str) -> None:
        """The file layout. Tied layers give the same tensors, so a file can hold them once."""
        notes = self.packed.notes
        if destination.get(notes.key, False) is notes.marker:
            parts = {name: destination[f"{notes.key}.{name}"] for name in notes.parts}
        else:
            parts = self.packed.file_parts()
            notes.key, notes.marker, notes.parts = key, from_numpy(MARKER.copy()), list(parts)
        destination[key] = notes.marker
        destination.update({f"{key}.{name}": part for name, part in parts.items()})

    def read(self, key: str, weight: Any, parts: dict[str, Tensor]) -> Packed:
        """What a `state_dict` holds in this weight's place."""
        if not parts and not isinstance(weight, QuantTensor):
            return self.pack(key, weight)
        with naming(key):
            arrays = {name: to_numpy(part).copy() for name, part in parts.items()}
            packed = Packed.from_plain(PlainTensor.from_arrays(arrays)) if parts else weight.packed
            self.check(packed)
        return packed


class Keeper(nn.Module):
    """A module with packed weights, which are assigned, saved and loaded under their own names."""

    def _held(self) -> dict[str, Held]:
        raise NotImplementedError

    def _hold(self, leaf: str, packed: Packed, declared: Scheme | None) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        walk = super().named_modules(memo, prefix, remove_duplicate)  # A hook may change the class.
        for hook in () if torch.compiler.is_compiling() else ON_VISIT:
            hook(self, prefix, memo or ())
        return walk

    def __setattr__(self, name: str, value: Any) -> None:
        if (held := self._held().get(name)) is None:
            super().__setattr__(name, value)
        elif isinstance(value, QuantTensor):
            held.check(value.packed)
            self._hold(name, value.packed.for_scheme(held.declared), held.declared)
        else:
            self._hold(name, held.pack(name, value), held.declared)

    def _restore(self: Any) -> None:
        """Becomes the class that it was mixed into, with the weights decoded."""
        held, others = self._held(), dict(self.named_parameters(recurse=False))
        self.__class__ = type(self).__bases__[-1]
        for name in ("packed", "declared", *others):
            delattr(self, name)
        weights = {leaf: nn.Parameter(h.packed.decode().contiguous()) for leaf, h in held.items()}
        for name, parameter in (weights | others).items():
            self.register_parameter(name, parameter)

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        for leaf, held in self._held().items():
            held.save(destination, prefix + leaf)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: dict, prefix: str, metadata: dict, strict: bool, missing: list, *reports: list
    ) -> None:
        rest, assign = dict(state), metadata.get("assign_to_params_buffers", False)
        for leaf, held in self._held().items():
            weight = rest.pop(key := prefix + leaf, None)
            names = [name for name in rest if name.startswith(f"{key}.")]
            parts = {name.removeprefix(f"{key}."): rest.pop(name) for name in names}
            if parts or (weight is not None and not is_marker(weight)):
                held.load(held.read(key, weight, parts), assign)
            else:
                missing += [key] if weight is None else []
                missing += [f"{key}.{name}" for name in ("spec", *held.packed.names)]
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, *reports)


class Holder(Keeper):
    """A layer whose one packed weight is `weight`. `packed` and `declared` are as in `Held`."""

    _DEFAULT_SCHEME: ClassVar[str]
    packed: Packed
    declared: Scheme | None

    def __init__(self, scheme: str | Scheme | None, size: tuple[int, int], like: Tensor) -> None:
        nn.Module.__init__(self)
        if min(size) < 1:
            raise ValueError(f"A packed weight needs positive sizes, not {size}.")
        self.declared = None if scheme is None else Scheme.parse(scheme)
        self.packed = Packed.zeros(Scheme.parse(scheme or self._DEFAULT_SCHEME), size, True, like)

    @property
    def scheme(self) -> Scheme:
        """The format of the weight's codes, and the tile of weights that share a scale."""
        return self.packed.spec.scheme

    @property
    def weight(self) -> Tensor:
        """The weight as a read-only tensor. Assigning a float one quantizes it."""
        return weight_tensor(self.packed)

    def _held(self) -> dict[str, Held]:
        return {"weight": Held(self.packed, self.declared)} if hasattr(self, "packed") else {}

    def _hold(self, leaf: str, packed: Packed, declared: Scheme | None) -> None:
        self.declared, self.packed = declared, packed


def is_marker(tensor: Tensor) -> bool:
    return tensor.shape == MARKER.shape


def is_packed_as(packed: Packed, scheme: Scheme) -> bool:
    """Other libraries' groups may cross rows, and are then stored as tiles of another size."""
    if scheme.method in FOREIGN_METHODS:
        return packed.spec.scheme.format == scheme.format
    return packed.spec.scheme == stored(scheme)


def check_fit(packed: Packed, shape: tuple[int, ...], transposed: bool) -> None:
    if packed.shape != shape:
        raise ValueError(f"the weight has shape {packed.shape}, but the layer needs {shape}.")
    if packed.spec.transposed != transposed:
        raise ValueError(
            "the weight is grouped along the layer's outputs. Quantize it with `axis` set to the "
            "inputs, or to an embedding's features."
        )


def quantize(
    name: str, weight: Tensor, scheme: Scheme, transposed: bool, inputs: Any = None
) -> Packed:
    """Packs [..., out, in] if `transposed`, else [..., in, out]. Only real values need JAX."""
    if weight.is_meta:
        rows, columns = weight.shape[-2:]
        size = (columns, rows) if transposed else (rows, columns)
        return Packed.zeros(scheme, size, transposed, weight)

    from torch_bridge import jax_arrays

    return jax_arrays.quantize(name, weight, scheme, transposed, inputs)


def quantize_kernel(name: str, weight: Tensor, scheme: Scheme) -> Packed:
    return quantize(name, weight.flatten(1), scheme, True).as_kernel(weight.shape)


def weight_tensor(packed: Packed) -> Tensor:
    """One tensor for all tied layers, for as long as anyone holds it."""
    if torch.compiler.is_dynamo_compiling():
        return packed.decode()  # The compiler drops what is not used of it.
    if torch.compiler.is_compiling():
        return QuantTensor(packed)
    face = packed.notes.face()
    if face is None or (face.dtype, face.device) != (packed.dtype, packed.codes.device):
        face = nn.Parameter(QuantTensor(packed), requires_grad=False)
        packed.notes.face = weakref.ref(face)
    return face
