"""Describes a packed weight to the core, as a `jq_spec`. NumPy only, as torch calls it too."""

import functools
from collections.abc import Iterable

import numpy as np

from jquant.cpu import library
from jquant.formats.scheme import Scheme, tile_sizes
from jquant.formats.spec import GRID_DTYPES, GRIDS, Spec

_INT, _TABLE, _FLOAT = range(3)
_JQ_SPEC = np.dtype(
    [
        ("size", np.int64, 2),
        ("bits", np.int64),
        ("kind", np.int64),
        ("zero_code", np.int64),
        ("mantissa_bits", np.int64),
        ("table", np.float32, 16),
        ("bytes", np.uint8, 16),
        ("byte_step", np.float64),
        ("grids", np.int64, (len(GRIDS), 3)),
        ("hadamard", np.int64),
    ]
)


def unsupported_reason(spec: Spec, size: tuple[int, int], grids: Iterable[str]) -> str | None:
    """Why the core cannot multiply by a weight of `size` (inputs, outputs), or None if it can."""
    if spec.layout != "panels":
        return f"its codes are in the {spec.layout!r} layout; call jquant.relayout"
    for grid in grids:
        group = tile_sizes(spec.tile(grid), *size)[0]
        if group < size[0] and group % 16:
            return f"the CPU kernels need groups that are a multiple of 16, not {group}"
    return library.unsupported_reason()


def rotates(spec: Spec, parts: Iterable[str]) -> bool:
    """Whether the core can rotate this weight's inputs, which it does just before the product."""
    how = spec.activations
    return how is not None and how.hadamard >= 4 and not how.format and "order" not in parts


@functools.lru_cache(maxsize=1024)
def describe(
    spec: Spec, size: tuple[int, int], grids: tuple[tuple[str, np.dtype], ...]
) -> np.ndarray:
    """The `jq_spec` as int64 words, given the name and the type of each grid that there is."""
    scheme, fields = spec.scheme, np.zeros(1, _JQ_SPEC)
    fields["size"], fields["bits"], fields["kind"] = size, scheme.bits, _kind(scheme)
    fields["mantissa_bits"] = scheme.row.mantissa_bits
    fields["hadamard"] = spec.activations.hadamard if spec.activations else 0
    if scheme.bits <= 4:
        fields["table"][0, : 2**scheme.bits] = scheme.table
    if _kind(scheme) == _INT:
        fields["zero_code"] = -scheme.table[0]
    if _kind(scheme) == _TABLE:
        fields["bytes"][0, : 2**scheme.bits], fields["byte_step"] = _as_bytes(scheme.table)
    for name, dtype in grids:
        tile = tile_sizes(spec.tile(name), *size)
        fields["grids"][0, GRIDS.index(name)] = GRID_DTYPES.index(dtype), *tile
    return fields.view(np.int64)


def _kind(scheme: Scheme) -> int:
    return _INT if scheme.row.kind == "int" else _TABLE if scheme.bits <= 4 else _FLOAT


def _as_bytes(table: np.ndarray) -> tuple[np.ndarray, float]:
    """The table as 128 plus int8 multiples of a step. Exact for fp4; nf4 moves by under 0.4%."""
    steps = np.abs(table).max().astype(np.float64) / np.linspace(127, 64, 1009)[:, None]
    multiples = np.rint(table / steps)
    best = np.argmin(np.square(multiples * steps - table).sum(axis=1))
    return multiples[best] + 128, steps[best, 0]
