"""A packed weight in the file layout, which every reader, writer and framework shares."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jquant.formats import bitstream
from jquant.formats.activations import DEFAULTS, Activations, check_blocks
from jquant.formats.layout import LAYOUTS
from jquant.formats.scheme import Scheme, Tile, grid_shape
from jquant.formats.spec import FLOAT_DTYPES, INPUT_PARTS, PART_DTYPES, PARTS, Origin, Spec
from jquant.utils.errors import check_choice

_DTYPES = {dtype.name: dtype for dtype in FLOAT_DTYPES}
_FIELDS = ("scheme", "shape", "dtype", "transposed", "outer_tile")
_OPTIONAL_FIELDS = ("activations", "origin")
_NEEDS = {"outer_offset": "offset", "input_shift": "output_shift", "output_shift": "input_shift"}


@dataclasses.dataclass(frozen=True, eq=False)
class PlainTensor:
    """A packed weight as NumPy arrays in [out, in] order. It is checked when it is built.

    Attributes:
        scheme: As in `Spec`; so are `dtype`, `transposed`, `outer_tile`, `activations` and
            `origin`.
        shape: [..., out, in], whichever way round the float weight was.
        parts: `codes` as bit streams [..., out, bytes], each grid as [..., out tiles, in tiles],
            and `order` as int32 [..., in].
    """

    scheme: Scheme
    shape: tuple[int, ...]
    parts: Mapping[str, np.ndarray]
    dtype: np.dtype = FLOAT_DTYPES[0]
    transposed: bool = True
    outer_tile: Tile = (None, None)
    activations: Activations | None = None
    origin: Origin | None = None

    def __post_init__(self) -> None:
        _check_names(self)
        for name, part in self.parts.items():
            _check_part(self, name, part)
        _check_values(self)

    @property
    def spec(self) -> Spec:
        """The spec of this weight in memory."""
        size = self.shape[-1], self.shape[-2]
        spec = Spec(self.scheme, self.dtype, self.transposed, size, self.outer_tile)
        return spec._replace(activations=self.activations, origin=self.origin)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def to_memory(self) -> dict[str, np.ndarray]:
        """The parts in [in, out] order, with the codes in the "panels" layout."""
        parts = {name: _turn(name, part) for name, part in self.parts.items() if name != "codes"}
        return {"codes": bitstream.to_panels(self.parts["codes"], self.scheme.bits), **parts}

    @classmethod
    def from_memory(
        cls, spec: Spec, parts: Mapping[str, np.ndarray], inputs: int, outputs: int
    ) -> "PlainTensor":
        words, bits = parts["codes"], spec.scheme.bits
        if spec.layout != "panels":
            words = LAYOUTS["panels"].pack(LAYOUTS[spec.layout].unpack(words, bits), bits)
        plain = {name: _turn(name, part) for name, part in parts.items() if name != "codes"}
        plain["codes"] = bitstream.from_panels(words, bits, inputs, outputs)
        shape = (*words.shape[:-2], outputs, inputs)
        rest = spec.dtype, spec.transposed, spec.outer_tile, spec.activations, spec.origin
        return cls(spec.scheme, shape, plain, *rest)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The parts, and a `spec` of JSON bytes that describes them."""
        values = str(self.scheme), self.shape, self.dtype.name, self.transposed, self.outer_tile
        fields: dict[str, Any] = dict(zip(_FIELDS, values, strict=True))
        if self.activations is not None:
            fields["activations"] = self.activations.to_dict()
        if self.origin is not None:
            fields["origin"] = self.origin._asdict()
        text = json.dumps(fields, separators=(",", ":"))
        return {"spec": np.frombuffer(text.encode(), np.uint8), **self.parts}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "PlainTensor":
        if "spec" not in arrays:
            raise ValueError("its part 'spec' is missing, so the checkpoint is incomplete.")
        parts = {name: part for name, part in arrays.items() if name != "spec"}
        return cls(parts=parts, **parse_spec(arrays["spec"]))


Tensor = np.ndarray | PlainTensor
# How to read each tensor of a checkpoint.
Readers = Mapping[str, Callable[[], Tensor]]


def parse_spec(data: np.ndarray) -> dict[str, Any]:
    """A `spec` tensor as the arguments of `PlainTensor`."""
    try:
        fields = json.loads(data.tobytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its part 'spec' is not JSON ({error}); the file is damaged.") from None
    if not isinstance(fields, dict) or set(fields) - set(_OPTIONAL_FIELDS) != set(_FIELDS):
        raise ValueError(
            f"its spec is {fields!r:.200}, but must have exactly the fields {', '.join(_FIELDS)}, "
            f"and perhaps {' and '.join(_OPTIONAL_FIELDS)}. If a newer jquant wrote it, upgrade."
        )
    check_choice("dtype", fields["dtype"], _DTYPES)
    shape, tile = fields["shape"], fields["outer_tile"]
    if not (isinstance(shape, list) and len(shape) >= 2 and all(map(_is_size, shape))):
        raise ValueError(f"its shape {shape!r:.200} is not a list of two or more positive sizes.")
    if not (isinstance(tile, list) and len(tile) == 2) or not all(
        side is None or _is_size(side) for side in tile
    ):
        raise ValueError(f"its outer_tile {tile!r:.200} is not two positive sizes or nulls.")
    if not isinstance(fields["transposed"], bool):
        raise ValueError(f"its 'transposed' is {fields['transposed']!r:.200}, not true or false.")
    if "activations" in fields:
        fields["activations"] = parse_activations(fields["activations"])
    if "origin" in fields:
        fields["origin"] = _parse_origin(fields["origin"])
    scheme, dtype = Scheme.parse(fields["scheme"]), _DTYPES[fields["dtype"]]
    return fields | dict(scheme=scheme, dtype=dtype, shape=tuple(shape), outer_tile=tuple(tile))


def parse_activations(fields: object) -> Activations:
    known = isinstance(fields, dict) and fields.keys() <= DEFAULTS.keys()
    how = Activations(**fields) if isinstance(fields, dict) and known else None
    if how is None or how != how.stored():
        raise ValueError(
            f"its activations {fields!r:.200} are not a rounding or a rotation that this jquant "
            "knows. If a newer one wrote it, upgrade."
        )
    return how


def _parse_origin(fields: object) -> Origin:
    match fields:
        case {"shape": [*shape], "stack": [*stack], "not_fused": [*reasons], **rest} if (
            not rest
            and all(map(_is_size, shape))
            and stack == [axis for axis in range(len(shape)) if axis in stack]
            and all(isinstance(reason, str) for reason in reasons)
        ):
            return Origin(tuple(shape), tuple(map(int, stack)), tuple(reasons))
    raise ValueError(f"its origin {fields!r:.200} is not a shape, axes and reasons; it is damaged.")


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0


def _turn(name: str, part: np.ndarray) -> np.ndarray:
    """Takes a grid between the file's order of axes and memory's. An order has one axis."""
    return part if name == "order" else np.ascontiguousarray(part.swapaxes(-1, -2))


def _check_names(tensor: PlainTensor) -> None:
    for name in tensor.parts:
        check_choice("part", name, PARTS)
    required = ["codes", "scale", *(_NEEDS[name] for name in tensor.parts if name in _NEEDS)]
    if tensor.scheme.row.two_level:
        required.append("outer_scale")
    if not tensor.scheme.symmetric and "zero" not in tensor.parts:
        required.append("offset")
    if tensor.activations is not None and tensor.activations.is_static:
        required.append("input_peak")
    elif "input_peak" in tensor.parts:
        raise ValueError("it has the part 'input_peak', but its spec has no static activations.")
    for name in required:
        if name not in tensor.parts:
            raise ValueError(f"its part {name!r} is missing, so the checkpoint is incomplete.")


def _check_part(tensor: PlainTensor, name: str, part: np.ndarray) -> None:
    *stack, outputs, inputs = tensor.shape
    dtypes: tuple[np.dtype, ...]
    if name == "codes":
        size = [outputs, bitstream.stream_bytes(inputs, tensor.scheme.bits)]
        dtypes = (np.dtype(np.uint8),)
    elif name == "order":
        size, dtypes = [inputs], (np.dtype(np.int32),)
    else:
        size = [*grid_shape(tensor.spec.tile(name), inputs, outputs)[::-1]]
        dtypes = PART_DTYPES[name]
    if part.shape != (*stack, *size) or part.dtype not in dtypes:
        raise ValueError(
            f"its part {name!r} is {part.dtype}{list(part.shape)}, but {tensor.scheme} of shape "
            f"{list(tensor.shape)} needs {[*stack, *size]} in {' or '.join(map(str, dtypes))}."
        )


def _check_values(tensor: PlainTensor) -> None:
    order = tensor.parts.get("order")
    if order is not None and (np.sort(order) != np.arange(tensor.shape[-1])).any():
        raise ValueError("its part 'order' is not a permutation of the inputs.")
    if tensor.activations is not None:
        check_blocks(tensor.activations.hadamard, tensor.shape[-1])
    for name in tensor.parts.keys() & INPUT_PARTS:
        part = tensor.parts[name]
        if not np.isfinite(part).all() or (name == "input_peak" and (part < 0).any()):
            raise ValueError(f"its part {name!r} holds NaN, infinity or a negative peak.")
    # The kernels decode every code as a finite number. Only 8-bit formats reserve any.
    reserved = tensor.scheme.row.reserved
    if reserved and (tensor.parts["codes"] & 0x7F).max() > 0x7F - reserved:
        raise ValueError(f"it holds {tensor.scheme.format} codes that mean NaN or infinity.")
