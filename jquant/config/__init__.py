"""Rules from layer names to schemes, in jquant's dialect and in other libraries'. No JAX."""

from jquant.config.config import QuantConfig
from jquant.config.paddle import PaddleConfig

__all__ = ["PaddleConfig", "QuantConfig"]
