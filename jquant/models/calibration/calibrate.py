"""Calibrates a language model straight from its checkpoint, which is never whole in memory."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jquant.architectures.description import Architecture
from jquant.architectures.tensors import KINDS, TensorInfo, tensor_infos
from jquant.array.views import View
from jquant.calibration.fitting import calibrate
from jquant.checkpoint.experts import FloatStack
from jquant.checkpoint.mapped import mapped
from jquant.checkpoint.reader import Checkpoint, Tensor
from jquant.config.config import QuantConfig, as_config
from jquant.formats.activations import CacheRounding
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme
from jquant.models.calibration import texts
from jquant.models.calibration.folding import finish
from jquant.models.generation.tokenizer import Tokenizer
from jquant.models.generation.tokenizer_files import has_tokenizer
from jquant.models.language_model import LanguageModel
from jquant.models.network.decoder import Decoder
from jquant.models.network.layers import Settings
from jquant.models.weights import state_dict
from jquant.models.weights.readers import readers_of
from jquant.tracing.members import Weight
from jquant.utils.errors import naming
from jquant.utils.progress import Progress

_WINDOWS = 32
_FLOAT32 = np.dtype(np.float32)


class FloatModel:
    """A checkpoint's model in float32, as a function of the weights that have a scheme.

    Attributes:
        weights: Those that are not packed already. Each is read whenever it is needed.
        schemes: Theirs.
        others: The rest of the parameters.
    """

    def __init__(
        self, model: Architecture, tensors: Checkpoint, schemes: Mapping[str, Scheme | None]
    ) -> None:
        self._model, infos = model, tensor_infos(model)
        self._readers = readers_of(model, infos, mapped(tensors) if model.experts else tensors)
        self.others: dict[tuple[str, ...], Any] = {}
        self.weights, self.schemes, self._keys = [], [], []
        for info in infos:
            scheme = schemes.get(info.layer) if info.kind in KINDS else None
            if scheme is not None and not isinstance(self._readers[info.name](), PlainTensor):
                self.weights.append(self._weight(info))
                self.schemes.append(scheme)
                self._keys.append(info.keys)
            else:
                self.others[info.keys] = self._read(info, scheme)

    def __call__(self, arrays: Sequence[jax.Array], ids: jax.Array) -> jax.Array:
        return float_logits(self._model, self.params(arrays), ids)

    def params(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return traverse_util.unflatten_dict(
            self.others | dict(zip(self._keys, arrays, strict=True))
        )

    def _weight(self, info: TensorInfo) -> Weight:
        shape = (*info.shape[:-2], *info.shape[:-3:-1]) if info.kind == "linear" else info.shape
        kind, like = KINDS[info.kind], jax.ShapeDtypeStruct(shape, _FLOAT32)
        view = View.plain(shape, -1 if kind == "embedding" else -2)
        read = functools.partial(self._stack if info.is_stack else self._read, info)
        return Weight(info.layer, kind, like, read, view)

    def _stack(self, info: TensorInfo) -> FloatStack:
        stack = self._readers[info.name]()
        with naming(info.name):
            state_dict.check_tensor(info, stack)
        return FloatStack(info.shape[0], lambda number: state_dict.turned(info, stack[number]))

    def _read(self, info: TensorInfo, scheme: Scheme | None = None) -> Any:
        param = state_dict.to_param(info, self._readers[info.name](), scheme)
        return (jnp.asarray(param) if isinstance(param, np.ndarray) else param).astype(_FLOAT32)


def float_logits(model: Architecture, params: Any, ids: jax.Array) -> jax.Array:
    decoder = Decoder(model, Settings(_FLOAT32, "exact", "auto", followed=True))
    output: Any = decoder.apply({"params": params}, ids, jnp.ones(ids.shape, bool), None)
    return output[0]


def calibrated(
    model: Architecture,
    tensors: Checkpoint,
    config: QuantConfig | None,
    corpus: texts.Corpus,
    progress: Progress | None = None,
) -> tuple[dict[str, Tensor], CacheRounding | None]:
    """All the tensors of the calibrated model, as a checkpoint would hold them, and its cache."""
    if config is None:
        raise ValueError("Calibration needs a config to quantize by, such as 'nf4'.")
    schemes = state_dict.plan(model, config)
    floats = FloatModel(model, tensors, schemes)
    if not floats.weights and config._kv_cache is None:
        raise ValueError(f"{tensors.path} has no float weight to calibrate. Start from floats.")
    batches = list(calibration_windows(corpus, model, tensors)[:, None])
    params = floats.params(
        calibrate(floats, floats.weights, floats.schemes, batches, None, progress)
    )
    lm = finish(_language_model(model, params, "exact"), config, batches)
    return dict(state_dict.to_state_dict(model, lm.params)), lm._decoder.settings.kv_cache


def calibration_windows(
    corpus: texts.Corpus, model: Architecture, tensors: Checkpoint
) -> np.ndarray:
    """Token ids [windows, length]."""
    length = min(texts.WINDOW, model.context)
    if isinstance(corpus, str) and corpus == "self":
        start = Tokenizer(files).start_ids() if has_tokenizer(files := tensors.files()) else []
        return texts.written_by(_writer(model, tensors), _WINDOWS, length, model.vocabulary, start)
    if texts.is_text(corpus):
        windows = texts.text_windows(corpus, Tokenizer(tensors.files()), length)
        corpus = texts.spread(windows, _WINDOWS)
    return texts.checked_windows(corpus, model.vocabulary, model.context)


def _language_model(model: Architecture, params: Any, precision: str) -> LanguageModel:
    return LanguageModel(Decoder(model, Settings(_FLOAT32, precision, "auto")), params, {})


def _writer(model: Architecture, tensors: Checkpoint) -> LanguageModel:
    """At int8 the model writes the same kind of text, sooner and in a quarter of the memory."""
    schemes = (
        {} if "quantization_config" in tensors.config else state_dict.plan(model, as_config("int8"))
    )
    return _language_model(model, state_dict.read_params(model, tensors, schemes, _FLOAT32), "fast")
