"""Rules from layer names to schemes. No JAX."""

from jquant.config.config import QuantConfig

__all__ = ["QuantConfig"]
