"""`load_model`."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jquant.architectures.registry import read_architecture
from jquant.array import float_dtype
from jquant.array.ops.matmul import Precision, check_options
from jquant.checkpoint import changes, hub
from jquant.checkpoint.reader import Checkpoint, Tensor
from jquant.config.config import ConfigLike, as_config
from jquant.models.calibration.calibrate import calibrated
from jquant.models.calibration.texts import Corpus
from jquant.models.language_model import LanguageModel
from jquant.models.network.decoder import Decoder
from jquant.models.network.layers import Settings
from jquant.models.network.mesh_decoder import MeshDecoder
from jquant.models.placement.mesh import split_for
from jquant.models.weights import offload_options, state_dict
from jquant.utils.errors import naming
from jquant.utils.progress import Progress


def load_model(
    source: hub.Source,
    config: ConfigLike | None = None,
    dtype: DTypeLike | None = None,
    mesh: jax.sharding.Mesh | None = None,
    precision: Precision = "fast",
    *,
    implementation: str = "auto",
    calibrate: Corpus | None = None,
    activations: bool = False,
    memory_budget: offload_options.Size | None = None,
    offload: offload_options.Place | None = None,
    progress: Progress | None = None,
) -> LanguageModel:
    """Loads a causal language model, a tensor at a time.

    Args:
        source: A name on the Hugging Face Hub, a folder, a safetensors file in one, or a GGUF
            file. Weights that another library quantized stay packed.
        config: A `QuantConfig`, a scheme, a dict or a path; None keeps the weights as they are. A
            lone scheme under 6 bits leaves the output head, and a table tied to it, at int6.
        dtype: The type of the activations. None is float32 on a CPU, and bfloat16 elsewhere.
        mesh: Its axis `model` splits the layers, `fsdp` spreads their storage, and any other
            splits the batch. Each process reads only what its own devices hold.
        precision, implementation: As in `jquant.matmul`, but fast by default.
        calibrate: Fits the weights to text: a file, a list of strings, token ids [windows, length],
            or `"self"`, for text that the model writes. Those take minutes. `"quick"` takes seconds
            and no text: it scales and rotates each layer's inputs, and about halves the loss.
        activations: Whether to round activations and the cache as another library's checkpoint
            asks. They otherwise stay float, which is more accurate.
        memory_budget: The most of the weights to keep on the device, in bytes or as `"2GB"`.
        offload: Where the rest stream in from: `"host"`, `"disk"`, or a folder that exists. With a
            budget, the default is `"disk"` on a CPU, and `"host"` elsewhere.
        progress: Is called with each layer's name, its number of weights, and the model's.

    Returns:
        A model with `params`, and the methods `generate`, `stream`, `chat`, `generate_ids`,
        `encode`, `decode`, `logits`, `apply`, `init_cache` and `save`.

    Examples:
        >>> lm = jquant.load_model("tiny-llama", "int8")  # A folder, or a name on the Hub.
        >>> lm.params["model"]["layers_0"]["mlp"]["up_proj"]["kernel"]
        QuantArray(int8-g32-sym, float32[64, 64])
    """
    check_options(implementation, precision)
    config = None if config is None else as_config(config)
    offloading = offload_options.offload_for(memory_budget, offload, config, mesh)
    if offloading and calibrate is not None:
        raise ValueError("An offloaded model cannot be calibrated. Calibrate and save it first.")
    default = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    dtype = float_dtype(default if dtype is None else dtype)

    with changes.unchanged(source):
        fields = hub.model_config(source)
        with naming(f"The config of {source}"):
            model = read_architecture(fields)
        fully_sharded = config is not None and config._placement.fully_sharded and not offloading
        split = split_for(model, mesh, fully_sharded)
        schemes = {} if config is None else state_dict.plan(model, config)

        checkpoint = Checkpoint(hub.weights_path(source), rounded=activations)
        tensors: Mapping[str, Tensor] = checkpoint
        cache = config._kv_cache if config else None
        if calibrate is not None:
            tensors, cache = calibrated(model, checkpoint, config, calibrate, progress)
            schemes, progress = {}, None
        if cache := cache or checkpoint.kv_cache:
            cache.check_fit(model.layers, model.kv_heads)
        settings = Settings(dtype, precision, implementation, cache, split)
        read = (
            offloading.read_params if offloading else partial(state_dict.read_params, split=split)
        )
        params = read(model, tensors, schemes, settings.dtype, progress)
        decoder = (Decoder if split is None else MeshDecoder)(model, settings)
        files = checkpoint.listed_files() | checkpoint.files()
        return LanguageModel(decoder, params, files, offloading)
