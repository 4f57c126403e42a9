"""Layers for `flax.linen`, and the conversion of models that were written without them."""

from jquant.linen.convert import quantize_model
from jquant.linen.layers import QuantDense, QuantEmbed

__all__ = ["QuantDense", "QuantEmbed", "quantize_model"]
