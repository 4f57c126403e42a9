"""What the layers share: a packed `weight`, and its place in a `state_dict`."""

import dataclasses
import weakref
from typing import Any, ClassVar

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


class Holder(nn.Module):
    """A layer with a packed weight.

    Attributes:
        packed: The weight's buffers.
        declared: The scheme that the weight must have, with how to choose codes; None for any.
    """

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
        if torch.compiler.is_dynamo_compiling():
            return self.packed.decode()  # The compiler drops what is not used of it.
        return (
            QuantTensor(self.packed)
            if torch.compiler.is_compiling()
            else _weight_tensor(self.packed)
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, QuantTensor):
            self._check_weight(value.packed)
            self.packed = value.packed.for_scheme(self.declared)
        else:
            self.packed = self._pack_weight("weight", value)

    def _check_weight(self, packed: Packed) -> None:
        """Raises unless the layer can hold this weight."""
        check_fit(packed, self.packed.shape, self.packed.spec.transposed)
        if self.declared is not None and not is_packed_as(packed, self.declared):
            raise ValueError(
                f"the weight is {packed.spec.scheme}, but the layer is {self.declared}. Quantize "
                "the model with the config that the weight was packed with."
            )
        packed.for_scheme(self.declared)

    def _pack_weight(self, name: str, weight: Tensor) -> Packed:
        """A float weight, quantized as this layer's."""
        if weight.shape != self.packed.shape:
            raise ValueError(
                f"{name} has shape {tuple(weight.shape)}, but the layer needs {self.packed.shape}."
            )
        own = dataclasses.replace(self.scheme, activations=self.packed.spec.activations)
        scheme, transposed = self.declared or own, self.packed.spec.transposed
        # What was measured of the layer's inputs holds for its new weight too.
        measured = any(part in INPUT_PARTS for part in self.packed.names)
        return quantize(name, weight, scheme, transposed, self.packed if measured else None)

    def _load_weight(self, packed: Packed, assign: bool = False) -> None:
        """Takes the values, for the layers tied to this one too. As `load_state_dict` does."""
        own, packed = self.packed, packed.for_scheme(self.declared)
        if not assign:
            packed = packed.alias().to(None if own.codes.is_meta else own.codes.device, own.dtype)
        own.become(packed)

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        """The file layout. Tied layers give the same tensors, so a file can hold them once."""
        key, notes = f"{prefix}weight", self.packed.notes
        if destination.get(notes.key, False) is notes.marker:
            parts = {name: destination[f"{notes.key}.{name}"] for name in notes.parts}
        else:
            parts = self.packed.file_parts()
            notes.key, notes.marker, notes.parts = key, from_numpy(MARKER.copy()), list(parts)
        destination[key] = notes.marker
        destination.update({f"{key}.{name}": part for name, part in parts.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: dict, prefix: str, metadata: dict, strict: bool, missing: list, *reports: list
    ) -> None:
        key = f"{prefix}weight"
        own = {name: part for name, part in state.items() if f"{name}.".startswith(f"{key}.")}
        weight = own.pop(key, None)
        parts = {name.removeprefix(f"{key}."): part for name, part in own.items()}
        rest = {name: value for name, value in state.items() if name != key and name not in own}
        if parts or (weight is not None and not is_marker(weight)):
            assign = metadata.get("assign_to_params_buffers", False)
            self._load_weight(self._read(key, weight, parts), assign)
        else:
            missing += [key] if weight is None else []
            missing += [f"{key}.{name}" for name in ("spec", *self.packed.names)]
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, *reports)

    def _read(self, key: str, weight: Any, parts: dict[str, Tensor]) -> Packed:
        if not parts and not isinstance(weight, QuantTensor):
            return self._pack_weight(key, weight)
        with naming(key):
            arrays = {name: to_numpy(part).copy() for name, part in parts.items()}
            packed = Packed.from_plain(PlainTensor.from_arrays(arrays)) if parts else weight.packed
            self._check_weight(packed)
        return packed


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
    """Packs [out, in] if `transposed`, and else [in, out]. Only real values need JAX."""
    if weight.is_meta:
        rows, columns = weight.shape
        size = (columns, rows) if transposed else (rows, columns)
        return Packed.zeros(scheme, size, transposed, weight)

    from torch_bridge import jax_arrays

    return jax_arrays.quantize(name, weight, scheme, transposed, inputs)


def _weight_tensor(packed: Packed) -> QuantTensor:
    """One tensor for all tied layers, for as long as anyone holds it."""
    face = packed.notes.face()
    if face is None or (face.dtype, face.device) != (packed.dtype, packed.codes.device):
        face = nn.Parameter(QuantTensor(packed), requires_grad=False)
        packed.notes.face = weakref.ref(face)
    return face
