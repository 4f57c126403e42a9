"""`quantize_model`."""

import warnings
from collections.abc import Iterable
from typing import Any

from jquant.config.config import ConfigLike, as_config
from jquant.formats.activations import NO_CACHE
from torch_bridge.cache import attention_layers
from torch_bridge.conversion import _blank as _blank  # Saved modules name it as here.
from torch_bridge.conversion import convert, plan, set_options
from torch_bridge.floats import Model
from torch_bridge.ops import checked_options


def quantize_model(
    module: Model,
    config: ConfigLike,
    *,
    calibrate: Iterable[Any] | None = None,
    precision: Any = "exact",
    implementation: str = "auto",
) -> Model:
    """Converts each `Linear`, `Embedding`, GPT-2 `Conv1D` and stack of experts, in place.

    A convolution is packed if a rule other than `*` matches it. The logger "torch_bridge" tells at
    level INFO which rule took which layer, and what stays float.

    Args:
        module: On any device. On the meta device, it is made ready for `load_state_dict`.
        config: A `jquant.QuantConfig`, a scheme, a dict or a path. A lone scheme under 6 bits
            leaves a transformers model's output head, and a table tied to it, at int6.
        calibrate: Batches of real inputs, to which the weights and any static activations are
            fitted. Each is the module's one argument, a tuple of them, or a dict of keywords.
        precision, implementation: As in `QuantLinear`, for every packed layer.

    Returns:
        `module` itself.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64))
        >>> model = torch_bridge.quantize_model(model, "int8")
        >>> print(model[0].scheme, model(torch.ones(2, 64)).shape)
        int8-g32-sym torch.Size([2, 64])
    """
    options = checked_options(precision, implementation)
    config = as_config(config)
    schemes, cache = plan(module, config), config._kv_cache
    if cache is not None and not attention_layers(module):
        warnings.warn(NO_CACHE, stacklevel=2)
        cache = None
    if calibrate is None:
        convert(module, schemes, cache)
    else:
        from torch_bridge.jax_calibration import convert_calibrated  # It imports JAX.

        convert_calibrated(module, schemes, cache, calibrate)
    set_options(module, *options)
    return module
