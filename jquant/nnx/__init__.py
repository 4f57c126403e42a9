"""Layers for `flax.nnx`, and the conversion of models that were written without them."""

from jquant.nnx.convert import quantize_model
from jquant.nnx.layers import Packed, QuantEmbed, QuantLinear

__all__ = ["Packed", "QuantEmbed", "QuantLinear", "quantize_model"]
