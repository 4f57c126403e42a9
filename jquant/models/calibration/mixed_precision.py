"""`--bits-per-weight`: the best language model of a size, with a scheme for each layer."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jquant.architectures.registry import read_architecture
from jquant.architectures.tensors import KINDS, tensor_infos
from jquant.calibration.fitting import calibrate
from jquant.calibration.joint import packed_bytes
from jquant.calibration.sensitivity import Sensitivity, sensitivity_of
from jquant.checkpoint import hub
from jquant.checkpoint.reader import Checkpoint
from jquant.config import native
from jquant.config.config import as_config
from jquant.config.rules import Rule
from jquant.formats.scheme import Scheme
from jquant.models.calibration.calibrate import calibration_windows, language_model
from jquant.models.calibration.floats import FloatModel
from jquant.models.calibration.folding import fold, norms_of
from jquant.models.calibration.texts import Corpus, is_self
from jquant.models.language_model import LanguageModel
from jquant.models.weights import state_dict
from jquant.utils.errors import naming
from jquant.utils.progress import Progress, share_of

# 8-bit scales lose next to nothing, and the bits that they free do more good in the codes.
LADDER = tuple(
    dataclasses.replace(Scheme.parse(name), double_quant=256)
    for name in ("lloyd2", "lloyd3", "iq4", "int5", "int6", "int8")
)
_WINDOWS = 8


class Budget(NamedTuple):
    """What each rung of the ladder would cost a model's matrices, on some windows of tokens."""

    floats: FloatModel
    windows: np.ndarray
    sensitivity: Sensitivity
    files: Mapping[str, bytes]

    def schemes(self, bits: float) -> dict[str, Scheme]:
        """By layer, those that lose least, if the whole model is to take so many bits a weight."""
        matrices = self.floats.weights
        rungs = allocate(self.sensitivity.costs, _sizes(self.floats), _room(self.floats, bits))
        return {matrix.name: LADDER[rung] for matrix, rung in zip(matrices, rungs, strict=True)}

    def config(self, bits: float) -> dict[str, Any]:
        return native.write([Rule(name, scheme) for name, scheme in self.schemes(bits).items()])

    def fitted(self, bits: float, progress: Progress | None = None) -> LanguageModel:
        """The model with those schemes, calibrated as well as jquant can."""
        floats, schemes = self.floats, list(self.schemes(bits).values())
        batches, couplings = list(self.windows[:, None]), self.sensitivity.couplings
        packed = calibrate(floats, floats.weights, schemes, batches, None, progress, couplings)
        params = fold(floats.model, floats.params(packed))
        return language_model(floats.model, params, "fast", self.files)


def budget_for(
    source: hub.Source, corpus: Corpus, bits: float = 8, progress: Progress | None = None
) -> Budget:
    """Raises at once if `bits` is too few."""
    with naming(f"The config of {source}"):
        model = read_architecture(hub.model_config(source))
    tensors = Checkpoint(hub.weights_path(source))
    if "quantization_config" in tensors.config:
        raise ValueError(f"{source} is quantized already. Start from the float model.")
    floats = FloatModel(model, tensors, state_dict.plan(model, as_config("int8")))
    _room(floats, bits)
    writing = 0.25 if is_self(corpus) else 0
    windows = calibration_windows(corpus, model, tensors, share_of(progress, writing))
    batches = list(windows[:: -(-len(windows) // _WINDOWS), None])
    sensitivity = sensitivity_of(
        floats, floats.weights, batches, LADDER, share_of(progress, 1 - writing)
    )
    return Budget(floats, windows, sensitivity, tensors.listed_files() | tensors.files())


def allocate(costs: np.ndarray, sizes: np.ndarray, limit: float) -> np.ndarray:
    """A column for each row. From the first, takes the step that fits and saves most for a byte."""
    rows, chosen = np.arange(len(costs)), np.zeros(len(costs), int)
    while True:
        saving, growth = costs[rows, chosen, None] - costs, sizes - sizes[rows, chosen, None]
        possible = (saving > 0) & (growth <= limit - sizes[rows, chosen].sum())
        if not possible.any():
            return chosen
        worth = np.where(possible, saving / np.maximum(growth, 1), 0)
        row, column = np.unravel_index(worth.argmax(), worth.shape)
        chosen[row] = column


def _room(floats: FloatModel, bits: float) -> float:
    """The bytes that the matrices' codes and scales may take."""
    matrices, vectors = floats.weights, floats.others.values()
    count = sum(each.like.size for each in matrices) + sum(each.size for each in vectors)
    taken = sum(each.nbytes for each in vectors) + _input_scale_bytes(floats)
    least = math.ceil(800 * (_sizes(floats)[:, 0].sum() + taken) / count) / 100
    if not least <= bits < math.inf:
        raise ValueError(
            f"{bits:g} bits a weight cannot be met. Give a number from {least} up, which is the "
            "least that this model takes with its scales."
        )
    return bits * count / 8 - taken


def _input_scale_bytes(floats: FloatModel) -> int:
    """Of the layers whose scales no norm will take over."""
    kernels = {info.keys[:-1]: info for info in tensor_infos(floats.model) if info.kind in KINDS}
    fed = [layers for _, layers in norms_of(floats.model) if kernels.keys() >= set(layers)]
    folded = {kernels[keys].layer for layers in fed for keys in layers}
    return sum(4 * m.size[0] * m.members for m in floats.weights if m.name not in folded)


def _sizes(floats: FloatModel) -> np.ndarray:
    return np.array(
        [[packed_bytes(*m.size, each) * m.members for each in LADDER] for m in floats.weights]
    )
