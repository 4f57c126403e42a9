"""A packed weight as torch's buffers, and its way to and from the file layout."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from jquant.formats import bitstream
from jquant.formats.layout import BLOCK
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme, grid_shape, stored
from jquant.formats.spec import FLOAT_DTYPES, INPUT_PARTS, PARTS, Origin, Spec
from torch_bridge import ops
from torch_bridge.arrays import from_numpy, numpy_dtype, to_numpy, torch_dtype
from torch_bridge.form import ADAPTER, write_form
from torch_bridge.gathered import gathered

# In the origin of a matrix [out, in x kernel], it says that torch sees the kernel's own shape.
_KERNEL = ("a convolution in torch",)


class Notes:
    """What lets tied layers hand out the same objects. A copy or a pickle starts afresh.

    Attributes:
        face: A weak reference to the tensor that `weight` last gave.
        key: Where the last `state_dict` held the weight; it had this `marker` and these `parts`.
    """

    def __init__(self) -> None:
        self.face: Callable[[], Any] = lambda: None
        self.key, self.marker, self.parts = "", torch.empty(0), list[str]()

    def __reduce__(self) -> tuple:
        return Notes, ()


class Packed(nn.Module):
    """The parts of a `QuantArray`, in the same memory layout. Tied layers share one.

    No part is ever written in place, as JAX may share its memory.

    Attributes:
        spec: As the weight was packed. Its `dtype` goes into files, whatever casts came after.
        size: The inputs and the outputs.
        dtype: The float type that the weight decodes to, which follows casts of the model.
    """

    codes: Tensor

    def __init__(self, spec: Spec, size: tuple[int, int], parts: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.spec, self.size, self.dtype = spec, size, torch_dtype(spec.dtype)
        self.names = tuple(name for name in (*PARTS, *ADAPTER) if name in parts)
        self.form = write_form(spec, size, self.names)
        self.notes = Notes()
        for name in self.names:
            self.register_buffer(name, parts[name])
        # torch has few ops for uint32.
        self.codes = self.codes.view(torch.int32)

    @classmethod
    def zeros(
        cls, scheme: Scheme, size: tuple[int, int], transposed: bool, like: Tensor
    ) -> "Packed":
        """What the quantizer would give, all zero, with the type, device and stack of `like`."""
        spec = Spec(stored(scheme), file_dtype(like.dtype), transposed, (size[0], size[1]))
        inputs, outputs = np.add(size, spec.padding).tolist()
        grid = grid_shape(scheme.tile, *size), torch_dtype(np.dtype(scheme.row.scale_dtype))
        kinds = {"codes": ((inputs // BLOCK, outputs * scheme.bits), torch.int32), "scale": grid}
        if not scheme.symmetric:
            kinds["offset"] = grid
        if scheme.row.two_level:
            kinds["outer_scale"] = (1, 1), torch.float32
        stack = like.shape[:-2]
        parts = {n: like.new_zeros((*stack, *shape), dtype=t) for n, (shape, t) in kinds.items()}
        return cls(spec, size, parts).to(like.dtype)

    @classmethod
    def from_plain(cls, tensor: PlainTensor) -> "Packed":
        parts = {name: from_numpy(part) for name, part in tensor.to_memory().items()}
        return cls(tensor.spec, (tensor.shape[-1], tensor.shape[-2]), parts)

    def to_plain(self) -> PlainTensor:
        if ADAPTER[0] in self.names:
            raise ValueError(
                f"A {self.spec.scheme} weight has an adapter, which is no part of a file. Fold it "
                "in with jquant.training.merge_adapters before it goes to torch."
            )
        parts = {name: to_numpy(part) for name, part in self.named_parts().items()}
        parts["codes"] = parts["codes"].view(np.uint32)
        return PlainTensor.from_memory(self.spec, parts, *self.size)

    def file_parts(self) -> dict[str, Tensor]:
        """The tensors of `PlainTensor.to_arrays`; on the meta device, only their shapes."""
        if not self.codes.is_meta:
            arrays = self.to_plain().to_arrays()
            return {name: from_numpy(array.copy()) for name, array in arrays.items()}
        shape = self.size[1], bitstream.stream_bytes(self.size[0], self.spec.scheme.bits)
        codes = self.codes.new_empty((*self.codes.shape[:-2], *shape), dtype=torch.uint8)
        parts = {n: part if n == "order" else part.mT for n, part in self.named_parts().items()}
        return parts | {"codes": codes}

    @property
    def kernel_shape(self) -> tuple[int, ...] | None:
        """The shape of the convolution's kernel that it stands for, if it does."""
        origin = self.spec.origin
        return origin.shape if origin and origin.not_fused == _KERNEL else None

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = self.size[::-1] if self.spec.transposed else self.size
        return self.kernel_shape or (*self.codes.shape[:-2], *matrix)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts())

    def parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.names]

    def named_parts(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.parts(), strict=True))

    def alias(self, **spec: Any) -> "Packed":
        """Another holder of the same parts, with these changes to the spec."""
        return Packed(self.spec._replace(**spec), self.size, self.named_parts()).to(self.dtype)

    def as_kernel(self, shape: Sequence[int]) -> "Packed":
        """A matrix [out, in x kernel] as a convolution's weight of this shape."""
        return self.alias(origin=Origin(tuple(shape), (), _KERNEL))

    def member(self, index: int) -> "Packed":
        """One weight of a stack, counted along its first axis."""
        parts = {name: part[index] for name, part in self.named_parts().items()}
        return Packed(self.spec, self.size, parts).to(self.dtype)

    def for_scheme(self, scheme: Scheme | None) -> "Packed":
        """The same weight, with the activations that the scheme asks for."""
        if scheme is None or scheme.activations is None or self.codes.is_meta:
            return self
        has_parts = any(name in INPUT_PARTS for name in self.names)
        how = scheme.activations.for_packed(self.spec.activations, has_parts)
        return self if how == self.spec.activations else self.alias(activations=how)

    def become(self, other: "Packed") -> None:
        """Takes another's parts, so that every layer that shares this weight sees them."""
        for name in self.names:
            delattr(self, name)
        self.spec, self.size, self.dtype = other.spec, other.size, other.dtype
        self.names, self.form = other.names, other.form
        for name, part in other.named_parts().items():
            self.register_buffer(name, part)

    def decode(self) -> Tensor:
        """The float weight."""
        weight = torch.ops.jquant.decode(self.parts(), self.form, self.dtype, None)
        if self.kernel_shape:
            return weight.reshape(self.kernel_shape)
        return weight if self.spec.transposed else weight.mT

    def take(self, ids: Tensor) -> Tensor:
        """Those outputs' weights, [*ids.shape, in]."""
        return torch.ops.jquant.decode(self.parts(), self.form, self.dtype, ids)

    def linear(self, x: Tensor, bias: Tensor | None, *options: str) -> Tensor:
        """Contracts the last axis of x with the inputs."""
        return ops.linear(x, bias, self.parts(), self.form, *options)

    def gathered(self, x: Tensor, index: Tensor, *options: str) -> Tensor:
        """Multiplies each row of x by the member of the stack that `index` names for it."""
        return gathered(x, index, self.parts(), self.form, *options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the parts, and lets a cast change only the type that they decode to."""

        def move(part: Tensor) -> Tensor:
            probe = fn(part.new_empty(0))
            return fn(part) if probe.dtype == part.dtype else part.to(probe.device)

        self.dtype = fn(self.codes.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(move, recurse)

    # The layer saves and loads the parts, under its weight's name.
    def _save_to_state_dict(self, *args: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any) -> None:
        pass


def file_dtype(dtype: torch.dtype) -> np.dtype:
    """The type under which a weight of this type is packed."""
    if dtype == torch.float64:
        return FLOAT_DTYPES[0]
    if numpy_dtype(dtype) not in FLOAT_DTYPES:
        raise ValueError(
            f"jquant computes in float32, bfloat16 or float16, not {dtype}. Convert with .to()."
        )
    return numpy_dtype(dtype)
