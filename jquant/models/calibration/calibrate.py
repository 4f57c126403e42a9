"""Calibrates a language model straight from its checkpoint, which is never whole in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jquant.architectures.description import Architecture
from jquant.calibration.fitting import calibrate
from jquant.checkpoint.reader import Checkpoint, Tensor
from jquant.config.config import QuantConfig, as_config
from jquant.formats.activations import CacheRounding
from jquant.models.calibration import texts
from jquant.models.calibration.floats import FLOAT32, FloatModel
from jquant.models.calibration.folding import finish
from jquant.models.calibration.quick import check_quick, quick_reader
from jquant.models.generation.tokenizer import Tokenizer
from jquant.models.generation.tokenizer_files import has_tokenizer
from jquant.models.language_model import LanguageModel
from jquant.models.network.decoder import Decoder
from jquant.models.network.layers import Settings
from jquant.models.weights import state_dict
from jquant.utils.progress import Progress

_WINDOWS = 32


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
    if texts.is_quick(corpus):
        check_quick(schemes, config._kv_cache)
        with quick_reader(model, tensors, schemes, progress) as reader:
            names = (info.name for info in reader.infos)
            return dict(zip(names, reader.each(reader.infos), strict=True)), config._kv_cache
    floats = FloatModel(model, tensors, schemes)
    if not floats.weights and config._kv_cache is None:
        raise ValueError(f"{tensors.path} has no float weight to calibrate. Start from floats.")
    batches = list(calibration_windows(corpus, model, tensors)[:, None])
    params = floats.params(
        calibrate(floats, floats.weights, floats.schemes, batches, None, progress)
    )
    lm = finish(language_model(model, params, "exact"), config, batches)
    return dict(state_dict.to_state_dict(model, lm.params)), lm._decoder.settings.kv_cache


def calibration_windows(
    corpus: texts.Corpus, model: Architecture, tensors: Checkpoint, progress: Progress | None = None
) -> np.ndarray:
    """Token ids [windows, length]."""
    length = min(texts.WINDOW, model.context)
    if texts.is_self(corpus):
        start = Tokenizer(files).start_ids() if has_tokenizer(files := tensors.files()) else []
        return texts.written_by(_writer(model, tensors), _WINDOWS, length, start, progress)
    if texts.is_text(corpus):
        windows = texts.text_windows(corpus, Tokenizer(tensors.files()), length)
        corpus = texts.spread(windows, _WINDOWS)
    return texts.checked_windows(corpus, model.vocabulary, model.context)


def language_model(
    model: Architecture, params: Any, precision: str, files: Mapping[str, bytes] = {}
) -> LanguageModel:
    return LanguageModel(Decoder(model, Settings(FLOAT32, precision, "auto")), params, files)


def _writer(model: Architecture, tensors: Checkpoint) -> LanguageModel:
    """At int8 the model writes the same kind of text, sooner and in a quarter of the memory."""
    schemes = (
        {} if "quantization_config" in tensors.config else state_dict.plan(model, as_config("int8"))
    )
    return language_model(model, state_dict.read_params(model, tensors, schemes, FLOAT32), "fast")
