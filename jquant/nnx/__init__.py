"""Layers for `flax.nnx`, and the conversion of models that were written without them."""

import flax
import jax

try:
    import flax.nnx
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"jquant's NNX layers need flax.nnx, and that of flax {flax.__version__} does not import "
        f"with jax {jax.__version__}. Install jquant again to get a pair that works, such as flax "
        "0.12.12 with jax 0.12.1. Linen, the language models and the command line need no NNX."
    ) from error

from jquant.nnx.convert import quantize_model
from jquant.nnx.layers import Packed, QuantEmbed, QuantLinear

__all__ = ["Packed", "QuantEmbed", "QuantLinear", "quantize_model"]
