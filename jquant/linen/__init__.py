"""Layers for `flax.linen`."""

from jquant.linen.layers import QuantDense, QuantEmbed

__all__ = ["QuantDense", "QuantEmbed"]
