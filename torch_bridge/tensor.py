"""A packed weight with the face of a float tensor, for code that reads `.weight` itself."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from jquant.checkpoint import joining
from jquant.formats.scheme import Scheme
from jquant.utils.errors import notice_once
from torch_bridge.form import ADAPTER
from torch_bridge.packed import Packed
from torch_bridge.redispatch import redispatch

aten = torch.ops.aten
_READ_ONLY = (
    "A packed weight cannot be changed in place. Assign a float tensor to the layer's `weight`, "
    "which quantizes it."
)


class QuantTensor(Tensor):
    """A read-only float tensor whose values are packed.

    `F.linear`, matrix products that sum over its inputs, `F.embedding`, `w[rows]`, `.T`, `.to`,
    `stack`, and `cat` along its outputs work on the packed values. A convolution decodes the whole
    weight first. So does any other op, and says so once.
    """

    packed: Packed

    def __new__(cls, packed: Packed) -> "QuantTensor":
        device = packed.codes.device
        # Made under inference mode, it could not be used outside.
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls, packed.shape, dtype=packed.dtype, device=device
            )
        self.packed = packed
        return self

    @property
    def scheme(self) -> Scheme:
        return self.packed.spec.scheme

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that the codes and scales take."""
        return self.packed.nbytes

    def dequantize(self) -> Tensor:
        """The float weight."""
        return self.packed.decode()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantTensor({self.scheme}, {self.dtype}{list(self.shape)}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return QuantTensor, (self.packed,)

    def __deepcopy__(self, memo: dict) -> "QuantTensor":
        return QuantTensor(copy.deepcopy(self.packed, memo))

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SHORTCUTS and (result := _SHORTCUTS[func](*args, **kwargs)) is not None:
            return result
        # torch.export traces above `__torch_dispatch__`, and must see only plain tensors.
        if torch.compiler.is_compiling() and _reads_values(func):
            return _call_decoded(func, args, kwargs)
        return redispatch(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _KEEPING_PACKED and (packed := _KEEPING_PACKED[func](*args, **kwargs)):
            return QuantTensor(packed)
        with torch._C.DisableTorchFunctionSubclass():
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        _refuse_writes(func, args, kwargs)
        if func is not aten.equal.default:
            _notice_decoding(func, args)
        return _call_decoded(func, args, kwargs)


def _notice_decoding(func: Callable, args: tuple) -> None:
    hows = [arg.packed.spec.activations for arg in args if isinstance(arg, QuantTensor)]
    rounds = any(how and how.format for how in hows)
    loss = " A product with the result does not round its inputs, as F.linear would." * rounds
    notice_once(f"jquant decodes a whole packed weight for {func}, which is slower.{loss}")


def _reads_values(func: Callable) -> bool:
    """Whether it is one of torch's own ops, and not Python code or a query such as `.dtype`."""
    if func.__name__ == "__get__":
        return func in (Tensor.T.__get__, Tensor.mT.__get__, Tensor.data.__get__)  # type: ignore[attr-defined]
    return not inspect.isfunction(func) and func not in (Tensor.size, Tensor.dim, Tensor.numel)


def _call_decoded(func: Callable, args: tuple, kwargs: dict) -> Any:
    return func(*_decoded(args), **{key: _decoded(value) for key, value in kwargs.items()})


def _decoded(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_decoded, value))
    return value.dequantize().contiguous() if isinstance(value, QuantTensor) else value


def _refuse_writes(func: Any, args: tuple, kwargs: dict) -> None:
    formals = func._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    for formal in formals:
        if formal.is_write and isinstance(given.get(formal.name), QuantTensor):
            raise ValueError(_READ_ONLY)


def _is_matrix(weight: Any, transposed: bool) -> bool:
    """Whether `weight` is one packed matrix: [out, in] if `transposed`, and else [in, out]."""
    return (
        isinstance(weight, QuantTensor)
        and len(weight.packed.shape) == 2
        and weight.packed.spec.transposed == transposed
    )


def _has_matrices(weight: Any) -> TypeGuard[QuantTensor]:
    """Whether it is packed, and has the shape of its matrix or of a stack of them."""
    return isinstance(weight, QuantTensor) and not weight.packed.kernel_shape


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    return weight.packed.linear(input, bias) if _is_matrix(weight, True) else None


def _matmul(input: Tensor, other: Any, **options: Any) -> Tensor | None:
    """Every product that sums over a weight's inputs, since those may have to be rounded."""
    if options or not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        return None
    if isinstance(other, QuantTensor) and not other.packed.spec.transposed:
        return _product(_decoded(input), other.packed)
    if _has_matrices(input) and input.packed.spec.transposed and other.ndim:
        y = _product(_decoded(other if other.ndim == 1 else other.mT), input.packed)
        return y if other.ndim == 1 else y.mT
    return None


def _product(x: Tensor, packed: Packed) -> Tensor:
    """x [..., in] times a weight [..., in, out], with the shapes of `torch.matmul`."""
    if (rank := packed.codes.ndim) == 2:
        return packed.linear(x, None)
    if x.ndim == 1:
        return _product(x[None], packed).squeeze(-2)
    x = x.expand(*torch.broadcast_shapes(x.shape[:-2], packed.shape[:-2]), *x.shape[-2:])
    if len(packed.codes) == 1:
        return _product(x, packed.member(0))
    if rank == x.ndim == 3 and torch.compiler.is_compiling():  # One node, and not one a member.
        index = torch.arange(x.shape[0], device=x.device)[:, None].expand(x.shape[:2])
        y = packed.gathered(x.flatten(0, 1), index.flatten(), "exact", "auto")
        return y.unflatten(0, x.shape[:2])
    ys = [_product(rows, packed.member(at)) for at, rows in enumerate(x.unbind(-rank))]
    return torch.stack(ys, -rank)


def _of_ranks(*ranks: int) -> Callable[..., Tensor | None]:
    """`_matmul` for an op that takes only these ranks, and leaves any others to torch's error."""

    def product(*operands: Tensor, **options: Any) -> Tensor | None:
        fits = tuple(operand.ndim for operand in operands) == ranks
        return _matmul(*operands, **options) if fits else None

    return product


def _addmm(input: Tensor, *operands: Tensor, beta: Any = 1, alpha: Any = 1, **rest: Any) -> Any:
    y = _of_ranks(2, 2)(*operands, **rest)
    return None if y is None else alpha * y + (beta * input if beta else 0)


def _embedding(
    input: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Tensor | None:
    return weight.packed.take(input) if _is_matrix(weight, True) and max_norm is None else None


def _rows(weight: Any, index: Any) -> Tensor | None:
    is_ids = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    if _is_matrix(weight, True) and (is_ids or isinstance(index, int | slice)):
        return weight.packed.take(torch.arange(len(weight), device=weight.device)[index])
    if _has_matrices(weight) and weight.ndim > 2 and type(index) is int:
        return QuantTensor(weight.packed.member(index))
    return weight if index is Ellipsis else None


def _convolving(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decoding is all that a packed kernel is meant for, so it needs no notice."""
    return lambda *args, **kwargs: _call_decoded(convolve, args, kwargs)


def _assign(weight: Any, *_: Any) -> None:
    if isinstance(weight, QuantTensor):
        raise ValueError(_READ_ONLY)


def _transpose(weight: QuantTensor, first: int = 0, second: int = 1) -> Packed | None:
    rank = weight.ndim
    if {first % rank, second % rank} != {rank - 2, rank - 1} or not _has_matrices(weight):
        return None
    return weight.packed.alias(transposed=not weight.packed.spec.transposed)


def _permute(weight: QuantTensor, axes: list[int]) -> Packed | None:
    return _transpose(weight) if list(axes) == [1, 0] else None


def _to(weight: QuantTensor, dtype: Any = None, device: Any = None, **_: Any) -> Packed | None:
    if dtype is not None and not dtype.is_floating_point:
        return None
    return weight.packed.alias().to(device=device, dtype=dtype)


def _stack(weights: Sequence[Tensor], dim: int = 0) -> Packed | None:
    return _joined(joining.stacked, weights) if dim == 0 else None


def _cat(weights: Sequence[Any], dim: int = 0) -> Packed | None:
    first = weights[0]
    if _has_matrices(first) and dim % first.ndim == first.ndim - 1 - first.packed.spec.transposed:
        return _joined(joining.side_by_side, weights)
    return None


def _joined(join: Callable[[list], Any], weights: Sequence[Any]) -> Packed | None:
    """transformers joins the experts of a checkpoint that holds each one by itself."""
    first = weights[0]
    for weight in weights:
        if not _has_matrices(weight) or weight.is_meta or ADAPTER[0] in weight.packed.names:
            return None
        if (weight.dtype, weight.device) != (first.dtype, first.device):
            return None
    if plain := join([weight.packed.to_plain() for weight in weights]):
        return Packed.from_plain(plain).to(first.device, first.dtype)
    notice_once(
        "jquant joins packed weights, such as a checkpoint's experts, only if they have one scheme "
        "and read their inputs alike. These do not, so the result is float. A config can pack it."
    )
    return None


# Each gives None where its arguments need the whole float weight.
_SHORTCUTS: dict[Callable, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    **dict.fromkeys([torch.matmul, Tensor.matmul], _matmul),
    **dict.fromkeys([torch.mm, Tensor.mm], _of_ranks(2, 2)),
    **dict.fromkeys([torch.bmm, Tensor.bmm], _of_ranks(3, 3)),
    **dict.fromkeys([torch.mv, Tensor.mv], _of_ranks(2, 1)),
    **dict.fromkeys([torch.addmm, Tensor.addmm], _addmm),
    **{convolve: _convolving(convolve) for convolve in (F.conv1d, F.conv2d, F.conv3d)},
    Tensor.__getitem__: _rows,
    Tensor.__setitem__: _assign,
    Tensor.data.__set__: _assign,  # type: ignore[attr-defined]
}
_KEEPING_PACKED: dict[Any, Callable[..., Packed | None]] = {
    aten.alias.default: lambda weight: weight.packed,
    aten.detach.default: lambda weight: weight.packed,
    aten.clone.default: lambda weight, **_: weight.packed.alias(),
    aten._to_copy.default: _to,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.stack.default: _stack,
    aten.cat.default: _cat,
}
