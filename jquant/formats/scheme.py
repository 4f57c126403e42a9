"""How a tensor is grouped, and how its codes are chosen."""

import dataclasses
import re

import numpy as np

from jquant.formats.activations import Activations
from jquant.formats.table import FORMATS, Format
from jquant.utils.errors import briefly, check_choice

# Other libraries' methods, each with its own scales and rounding.
FOREIGN_METHODS = ("deepspeed", "paddle")
METHODS = ("search", "minmax", *FOREIGN_METHODS)
ROUNDINGS = ("ties-to-even", "ties-away", "stochastic")

# The inputs and the outputs that share one scale. None spans the whole axis.
Tile = tuple[int | None, int | None]

_NAMED_TILES: dict[str, Tile] = {"channel": (None, 1), "tensor": (None, None)}
_SYNTAX = re.compile(
    r"(?P<format>\w+)"
    r"(?:-g(?P<group>\d{1,9})|-(?P<named>channel|tensor)|-b(?P<rows>\d{1,9})x(?P<cols>\d{1,9}))?"
    r"(?:-(?P<symmetry>sym|asym))?",
    re.ASCII,
)
# Such as 4bit, Q4_K_M and W4A16, whose nearest spelling among our formats has another width.
_OTHERS_NAMES = re.compile(r"[qw]?([2-68])(?:bits?|_\w+|a16)?")


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A format, and the tile of weights that share a scale. `Scheme.parse` builds one from text.

    Attributes:
        format: A key of `FORMATS`.
        tile: How many inputs and outputs share a scale; None spans the whole axis.
        symmetric: False adds an offset to each tile. Integer formats only.
        method: `"search"` or `"minmax"`. None searches, unless the rounding is stochastic.
            `"deepspeed"` and `"paddle"` give those libraries' codes.
        rounding: `"ties-to-even"`, `"ties-away"` or `"stochastic"`.
        double_quant: If not zero, scales take 8 bits, and up to this many share a float32 factor.
        activations: What happens to the layer's inputs. A config's rule sets it.

    Examples:
        >>> jquant.Scheme.parse("int4-g64") == jquant.Scheme("int4", tile=(64, 1))
        True
        >>> print(jquant.Scheme("int8", tile=(None, 1), symmetric=False))
        int8-channel-asym
    """

    format: str
    tile: Tile
    symmetric: bool = True
    method: str | None = None
    rounding: str = "ties-to-even"
    double_quant: int = 0
    activations: Activations | None = None

    def __post_init__(self) -> None:
        check_choice("format", self.format, FORMATS)
        check_choice("rounding", self.rounding, ROUNDINGS)
        if self.method is not None:
            check_choice("method", self.method, METHODS)
        _check_tile(self.tile)
        _check_options(self)
        if not self.symmetric and self.row.kind != "int":
            raise ValueError(
                f"{self.format} cannot be asymmetric: only integer formats store an offset. "
                "Drop '-asym', or choose an integer format."
            )

    @classmethod
    def parse(cls, text: "str | Scheme") -> "Scheme":
        """Reads a scheme from text, such as `"int4-g32"`.

        Args:
            text: `FORMAT[-gN | -channel | -tensor | -bRxC][-sym | -asym]`, in any letter case. One
                scale serves N inputs of an output, a whole output, the matrix, or R inputs of C
                outputs. By default it is symmetric, in groups of 32 (16 for nvfp4).

        Returns:
            The scheme. One that is a `Scheme` already is returned as it is.
        """
        if isinstance(text, Scheme):
            return text
        match = _SYNTAX.fullmatch(text.strip().lower()) if isinstance(text, str) else None
        if match is None:
            raise ValueError(
                f"Cannot read {briefly(text)} as a scheme. Write "
                "FORMAT[-gN | -channel | -tensor | -bRxC][-sym | -asym], such as 'int4-g32'."
            )
        if width := _OTHERS_NAMES.fullmatch(match["format"]):
            raise ValueError(f"{text!r} is another library's name. Try 'int{width[1]}'.")
        check_choice("format", match["format"], FORMATS)
        return cls(match["format"], _parse_tile(match), symmetric=match["symmetry"] != "asym")

    def __str__(self) -> str:
        inputs, outputs = self.tile
        names = {tile: name for name, tile in _NAMED_TILES.items()}
        tile = names.get(self.tile, f"g{inputs}" if outputs == 1 else f"b{inputs}x{outputs}")
        return f"{self.format}-{tile}-{'sym' if self.symmetric else 'asym'}"

    @property
    def row(self) -> Format:
        """The format's row of `FORMATS`."""
        return FORMATS[self.format]

    @property
    def bits(self) -> int:
        """The width of one code."""
        return self.row.bits

    @property
    def table(self) -> np.ndarray:
        """The value of every code. Asymmetric integers count up from zero."""
        return self.row.table if self.symmetric else self.row.table - self.row.table[0]


def stored(scheme: Scheme) -> Scheme:
    """The part of a scheme that decoding needs, without how the codes were chosen."""
    return Scheme(scheme.format, scheme.tile, scheme.symmetric)


def needs_data(scheme: Scheme) -> bool:
    return scheme.activations is not None and scheme.activations.needs_data


def tile_sizes(tile: Tile, inputs: int, outputs: int) -> tuple[int, int]:
    """The sides of a tile, within a matrix of the given size."""
    return min(tile[0] or inputs, inputs), min(tile[1] or outputs, outputs)


def grid_shape(tile: Tile, inputs: int, outputs: int) -> tuple[int, int]:
    """How many tiles cover the inputs and the outputs. The last of each may be partial."""
    rows, columns = tile_sizes(tile, inputs, outputs)
    return -(-inputs // rows), -(-outputs // columns)


def _parse_tile(match: re.Match[str]) -> Tile:
    if match["named"]:
        return _NAMED_TILES[match["named"]]
    if match["rows"]:
        return int(match["rows"]), int(match["cols"])
    return int(match["group"] or FORMATS[match["format"]].group), 1


def _check_options(scheme: Scheme) -> None:
    if not isinstance(scheme.activations, Activations | None):
        raise ValueError(
            f"activations={scheme.activations!r:.80} belongs in a config's rule. Take the scheme "
            "from QuantConfig.scheme_for."
        )
    if scheme.method in FOREIGN_METHODS and scheme.rounding != ROUNDINGS[0]:
        raise ValueError(f"The method {scheme.method!r} has its own rounding. Leave that out.")
    if type(scheme.double_quant) is not int or scheme.double_quant < 0:
        raise ValueError(f"double_quant is a count, such as 256, not {scheme.double_quant!r}.")
    if scheme.double_quant and np.dtype(scheme.row.scale_dtype).itemsize == 1:
        raise ValueError(f"The scales of {scheme.format} take 8 bits already. Drop double_quant.")


def _check_tile(tile: object) -> None:
    if tile in _NAMED_TILES.values():
        return
    if not (isinstance(tile, tuple) and len(tile) == 2):
        raise ValueError(f"A tile is a pair (inputs, outputs), not {tile!r}.")
    if not all(type(side) is int and side > 0 for side in tile):
        raise ValueError(
            f"The sides of a group or block must be positive integers, not {tile!r}. "
            "For one scale per output or per matrix, write '-channel' or '-tensor'."
        )
