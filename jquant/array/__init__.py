"""`QuantArray`, the one array type, and its ops.

Whoever has the class has `x @ q` and its serialization too, even from a pickle, as both load here.
"""

import jquant.array.ops.matmul  # noqa: F401
from jquant.array.quant_array import (
    QuantArray,
    check,
    float_dtype,
    has_inputs,
    has_packed,
    input_parts,
    is_packed,
    matrix_size,
    parts,
    refuse_adapter,
    with_spec,
    without_inputs,
)
from jquant.array.serialization import from_plain, to_plain

__all__ = [
    "QuantArray",
    "check",
    "float_dtype",
    "from_plain",
    "has_inputs",
    "has_packed",
    "input_parts",
    "is_packed",
    "matrix_size",
    "parts",
    "refuse_adapter",
    "to_plain",
    "with_spec",
    "without_inputs",
]
