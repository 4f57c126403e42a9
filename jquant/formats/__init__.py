"""What a packed weight is: its codes' values, its tiles, its parts and their layouts. No JAX."""

from jquant.formats.table import FORMATS, Format

__all__ = ["FORMATS", "Format"]
