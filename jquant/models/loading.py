"""`load_model`."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jquant.array import float_dtype
from jquant.checkpoint.reader import Checkpoint
from jquant.config.config import ConfigLike, as_config
from jquant.errors import naming
from jquant.models import hub, weights
from jquant.models.architecture import read_architecture
from jquant.models.decoder import Decoder
from jquant.models.language_model import LanguageModel
from jquant.models.parts import Settings
from jquant.ops.matmul import Precision, check_options


def load_model(
    source: hub.Source,
    config: ConfigLike | None = None,
    dtype: DTypeLike | None = None,
    mesh: jax.sharding.Mesh | None = None,
    precision: Precision = "fast",
    *,
    implementation: str = "auto",
    activations: bool = False,
    progress: weights.Progress | None = None,
) -> LanguageModel:
    """Loads a llama, mistral, qwen2, qwen3 or gpt2 model, quantizing it tensor by tensor.

    Args:
        source: A name on the Hugging Face Hub, a folder, a safetensors file in one, or a GGUF
            file. Weights that another library quantized stay packed.
        config: A `QuantConfig`, a scheme, a dict or a path; None keeps the weights as they are. A
            lone scheme under 6 bits leaves the output head, and a table tied to it, at int6.
        dtype: The type of the activations. None is float32 on a CPU, and bfloat16 elsewhere.
        mesh: Must be None: a model runs on one device.
        precision: As in `jquant.matmul`, and so is `implementation`.
        activations: Whether to round activations and the cache as another library's checkpoint
            asks. They otherwise stay float, which is more accurate.
        progress: Is called with each layer's name, its number of weights, and the model's.
    """
    if mesh is not None:
        raise ValueError("load_model does not shard a model over a mesh. Leave `mesh` out.")
    check_options(implementation, precision)
    config = None if config is None else as_config(config)
    default = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    dtype = float_dtype(default if dtype is None else dtype)

    fields = hub.model_config(source)
    with naming(f"The config of {source}"):
        model = read_architecture(fields)
    schemes = {} if config is None else weights.plan(model, config)

    tensors = Checkpoint(hub.weights_path(source), rounded=activations)
    if cache := (config and config._kv_cache) or tensors.kv_cache:
        cache.check_fit(model.layers, model.kv_heads)
    settings = Settings(dtype, precision, implementation, cache)
    params = weights.read_params(model, tensors, schemes, settings.dtype, progress)
    return LanguageModel(Decoder(model, settings), params, tensors.files())
