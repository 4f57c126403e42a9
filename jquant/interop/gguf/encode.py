"""Finds the GGUF type that holds a packed weight exactly, and moves its codes into that type."""

import numpy as np

from jquant.checkpoint.gguf.blocks import BLOCK_TYPES, BlockType
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme, tile_sizes
from jquant.interop.export import cannot_hold, fits, spread, unpacked_codes

_GROUP = 32
_SMALLEST_HALF = np.finfo(np.float16).smallest_normal


def encode(tensor: PlainTensor) -> tuple[int, np.ndarray]:
    """The id of the type, and the bytes [out, bytes]."""
    for type_id, kind in BLOCK_TYPES.items():
        if _has_form_of(kind, tensor):
            return type_id, kind.write({**tensor.parts, "codes": unpacked_codes(tensor)})
    type_id, kind = _narrowest(tensor)
    codes = unpacked_codes(tensor)
    if kind.scheme.row.kind == "int":
        codes += np.uint8(tensor.scheme.table[0] - kind.scheme.table[0])
    return type_id, kind.write({"codes": codes, **_grids(tensor, kind)})


def _has_form_of(kind: BlockType, tensor: PlainTensor) -> bool:
    """True of a weight that was imported from this type."""
    return (
        (tensor.scheme, tensor.outer_tile) == (kind.scheme, kind.outer_tile)
        and tensor.shape[-1] % kind.weights == 0
        and tensor.parts.keys() == kind.fields.keys()
        and all(
            kind.fields[name].holds(part) for name, part in tensor.parts.items() if name != "codes"
        )
    )


def _narrowest(tensor: PlainTensor) -> tuple[int, BlockType]:
    """The first type with one scale for 32 inputs, whose table has all the weight's values."""
    outputs, inputs = tensor.shape
    if inputs % _GROUP:
        raise cannot_hold("GGUF", tensor, f"its {inputs} inputs are not a multiple of 32", None)
    if "order" in tensor.parts:
        raise _refusal(tensor, "its inputs are reordered (act-order)")
    widths = (tile_sizes(tensor.spec.tile(part), inputs, outputs)[0] for part in tensor.parts)
    if any(width % _GROUP for width in widths):
        raise _refusal(tensor, "its groups are not a multiple of 32")
    for type_id, kind in BLOCK_TYPES.items():
        if kind.weights == _GROUP and _includes(kind.scheme, tensor.scheme):
            return type_id, kind
    raise _refusal(tensor, "it has no type with these codes")


def _includes(wide: Scheme, narrow: Scheme) -> bool:
    if wide.row.kind == narrow.row.kind == "int":
        return wide.symmetric == narrow.symmetric and wide.bits >= narrow.bits
    return wide.format == narrow.format


def _grids(tensor: PlainTensor, kind: BlockType) -> dict[str, np.ndarray]:
    grids = {"scale": spread(tensor, "scale", _GROUP)}
    if "offset" in tensor.parts:
        grids["offset"] = spread(tensor, "offset", _GROUP)
    if "zero" in tensor.parts:
        grids["offset"] = grids.get("offset", 0) - grids["scale"] * spread(tensor, "zero", _GROUP)
    for name, values in grids.items():
        if name not in kind.fields or not fits(_significant(values), kind.fields[name].dtype):
            raise _refusal(tensor, f"its {name}s do not fit those of {kind.name}")
    return {name: values.astype(kind.fields[name].dtype) for name, values in grids.items()}


def _significant(values: np.ndarray) -> np.ndarray:
    """Nearly empty groups have scales among float16's subnormals, which may lose 2^-25."""
    normal = np.abs(values) >= _SMALLEST_HALF
    return values[normal] if normal.any() else values


def _refusal(tensor: PlainTensor, reason: str) -> ValueError:
    scheme = tensor.scheme
    if scheme.format in ("fp4", "nvfp4"):
        nearest = "mxfp4-g32"
    elif scheme.row.kind == "table":
        nearest = "iq4-g32"
    else:
        asymmetric = not scheme.symmetric and scheme.bits <= 5
        nearest = f"int{min(scheme.bits, 8)}-g32{'-asym' * asymmetric}"
    return cannot_hold("GGUF", tensor, reason, nearest)
