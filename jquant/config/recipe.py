"""How a layer trains in low precision: its scheme, and the rest of a Paddle config."""

import dataclasses
from typing import NamedTuple

from jquant.config.config import ConfigLike, QuantConfig, as_config
from jquant.config.paddle import PaddleConfig
from jquant.formats.activations import Activations
from jquant.formats.scheme import Scheme

TRAINABLE = ("a8w8linear", "a8w4linear", "fp8linear")
_GRADIENT_FORMATS = {"float8_e5m2": "fp8_e5m2", "float8_e4m3fn": "fp8"}


class Recipe(NamedTuple):
    """One layer's settings.

    Attributes:
        online_steps: For how many calls a static scale is each batch's own. It is a moving average
            after that, in which a batch weighs `moving_rate`.
        epsilon: Is added to each scale.
        input_grad: The format of the output's gradient on its way to the input's, or None for
            float. `weight_grad` is the same for the weight's.
    """

    scheme: Scheme
    online_steps: int
    moving_rate: float
    epsilon: float
    input_grad: str | None
    weight_grad: str | None

    @property
    def activations(self) -> Activations:
        return self.scheme.activations or Activations()


def training_config(config: ConfigLike) -> QuantConfig:
    """Takes any config, or the bare name of one of Paddle's trainable algorithms."""
    named = isinstance(config, str) and config.strip().lower() in TRAINABLE
    return as_config(PaddleConfig(config) if named else config)


def recipe_for(config: QuantConfig, scheme: Scheme, kind: str = "linear") -> Recipe:
    """The recipe of a layer that got `scheme` from `config`. The defaults are Paddle's."""
    scheme = scheme if kind == "linear" else dataclasses.replace(scheme, activations=None)
    _check_activations(scheme.activations or Activations())
    paddle = PaddleConfig(**{k: v for k, v in config.to_dict().items() if k in _FIELDS})
    _check_numbers(paddle)
    fp8 = _GRADIENT_FORMATS[paddle.fp8_format["grad_output"]] if scheme.format == "fp8" else None
    return Recipe(
        scheme,
        paddle.apply_online_actscale_step,
        paddle.actscale_moving_rate,
        paddle.scale_epsilon,
        fp8 if paddle.quant_input_grad else None,
        fp8 if paddle.quant_weight_grad else None,
    )


def lone_recipe(config: ConfigLike) -> Recipe:
    """The recipe of a layer that is given a config of its own."""
    config = training_config(config)
    schemes = {rule.scheme for rule in config._rules}
    if len(schemes) != 1 or (scheme := schemes.pop()) is None:
        raise ValueError(
            "A layer's config must have one scheme and leave no layer out. To choose among layers "
            "by name, use prepare_model."
        )
    return recipe_for(config, scheme)


def _check_activations(how: Activations) -> None:
    if how.shift or how.smooth or (how.is_static and how.scale != "abs_max"):
        raise ValueError(
            f"Activations that are {how} need calibration, and cannot be learnt. Training takes "
            "dynamic scales, or the static scale 'abs_max', with or without Hadamard blocks."
        )


def _check_numbers(paddle: PaddleConfig) -> None:
    for name, most in _LIMITS.items():
        if not 0 <= (value := getattr(paddle, name)) <= most:
            raise ValueError(f"{name!r} is {value}, but must be from 0 to {most}.")


_LIMITS = {"apply_online_actscale_step": 2**31 - 1, "actscale_moving_rate": 1, "scale_epsilon": 1}
_FIELDS = (*_LIMITS, "quant_input_grad", "quant_weight_grad", "fp8_format_type")
