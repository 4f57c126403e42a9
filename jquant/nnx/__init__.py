"""Layers for `flax.nnx`."""

from jquant.nnx.layers import QuantEmbed, QuantLinear

__all__ = ["QuantEmbed", "QuantLinear"]
