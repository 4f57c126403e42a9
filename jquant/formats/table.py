"""What a code means: one row per format."""

import dataclasses
import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

import ml_dtypes
import numpy as np


@dataclasses.dataclass(frozen=True)
class Format:
    """A code of `bits` bits, and the value that each code stands for.

    Attributes:
        name: How a scheme string names the format.
        bits: The width of a code, in memory and on disk.
        kind: `"int"` for consecutive integers; `"float"` for a sign, an exponent and a mantissa,
            with subnormals; `"table"` for any other values.
        mantissa_bits: Of a float.
        reserved: How many of a float's largest magnitudes mean infinity or NaN.
        values: Of a table, in the order of their codes.
        group: The group size of a scheme that names none.
        scale_dtype: The type in which `quantize` stores scales.
        two_level: Whether those scales are relative to one float32 per matrix.
    """

    name: str
    bits: int
    kind: Literal["int", "float", "table"]
    mantissa_bits: int = 0
    reserved: int = 0
    values: tuple[float, ...] = ()
    group: int = 32
    scale_dtype: type = ml_dtypes.bfloat16
    two_level: bool = False

    @property
    def exponent_bias(self) -> int:
        return 2 ** (self.bits - self.mantissa_bits - 2) - 1

    @functools.cached_property
    def table(self) -> np.ndarray:
        """The float32 value of every code. Codes that are not finite read as NaN."""
        if self.kind == "int":
            values = np.arange(2**self.bits) - 2 ** (self.bits - 1)
        else:
            values = self._floats() if self.kind == "float" else np.array(self.values)
        table = values.astype(np.float32)
        table.flags.writeable = False
        return table

    def _floats(self) -> np.ndarray:
        count = 2 ** (self.bits - 1)
        exponent, mantissa = np.divmod(np.arange(count), 2**self.mantissa_bits)
        significand = mantissa / 2**self.mantissa_bits + (exponent > 0)
        magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - self.exponent_bias)
        magnitudes[count - self.reserved :] = np.nan
        return np.concatenate([magnitudes, -magnitudes])


# Quantiles of the normal distribution, from QLoRA (Dettmers et al., 2023).
_NF4 = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
# bitsandbytes' "fp4", which is not E2M1.
_BNB_FP4 = tuple(sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3))
# GGUF's IQ4_NL and IQ4_XS.
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Lloyd's algorithm gives these for groups of 32 normal weights, each with its best signed scale.
# They are lopsided because a group's one largest weight is put at either end, by that sign.
_LLOYD2 = (-127, -44, 18, 89)
_LLOYD3 = (-127, -77, -45, -18, 7, 33, 63, 103)

_ROWS = (
    *(Format(f"int{bits}", bits, "int") for bits in (2, 3, 4, 5, 6, 8)),
    Format("nf4", 4, "table", values=_NF4),
    Format("fp4", 4, "float", mantissa_bits=1),
    Format("fp6", 6, "float", mantissa_bits=2),
    Format("fp8", 8, "float", mantissa_bits=3, reserved=1),
    Format("fp8_e5m2", 8, "float", mantissa_bits=2, reserved=4),
    Format("fp12", 12, "float", mantissa_bits=7),
    Format("mxfp4", 4, "float", mantissa_bits=1, scale_dtype=ml_dtypes.float8_e8m0fnu),
    Format(
        "nvfp4",
        4,
        "float",
        mantissa_bits=1,
        group=16,
        scale_dtype=ml_dtypes.float8_e4m3fn,
        two_level=True,
    ),
    Format("bnb_fp4", 4, "table", values=_BNB_FP4),
    Format("iq4", 4, "table", values=_IQ4),
    Format("lloyd2", 2, "table", values=_LLOYD2),
    Format("lloyd3", 3, "table", values=_LLOYD3),
    # DeepSpeed's 8-bit floats, in which every code is finite.
    Format("ds_fp8", 8, "float", mantissa_bits=3),
    Format("ds_fp8_e5m2", 8, "float", mantissa_bits=2),
)

FORMATS: Mapping[str, Format] = MappingProxyType({row.name: row for row in _ROWS})
"""Every format by its name, such as `"int4"`."""
