"""Chooses a scheme for each layer of a language model, to fit a size."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.architectures.registry import read_architecture
from jquant.calibration.sensitivity import predicted_costs
from jquant.checkpoint import hub
from jquant.checkpoint.reader import Checkpoint
from jquant.config import native
from jquant.config.config import as_config
from jquant.config.rules import Rule
from jquant.formats.scheme import Scheme
from jquant.models.calibration.calibrate import FloatModel, calibration_windows
from jquant.models.calibration.texts import Corpus
from jquant.models.weights import state_dict
from jquant.quantizer.quantize import quantize
from jquant.tracing.members import Weight
from jquant.utils.errors import naming
from jquant.utils.progress import Progress

# 8-bit scales lose next to nothing, and the bits that they free do more good in the codes.
LADDER = tuple(
    dataclasses.replace(Scheme.parse(name), double_quant=256)
    for name in ("int2", "int3", "nf4", "int5", "int6", "int8")
)
_WINDOWS = 8


class Budget(NamedTuple):
    """What each rung of the ladder would cost a model's matrices, in KL divergence and in bytes.

    Attributes:
        costs: [matrices, rungs].
        vectors: The parameters that stay float, and count toward the size.
    """

    matrices: Sequence[Weight]
    costs: np.ndarray
    vectors: Sequence[jax.Array]

    def config(self, bits: float) -> dict[str, Any]:
        sizes = _sizes(self.matrices)
        rungs = allocate(self.costs, sizes, _room(self.matrices, self.vectors, bits))
        pairs = zip(self.matrices, rungs, strict=True)
        return native.write([Rule(matrix.name, LADDER[rung]) for matrix, rung in pairs])


def budget_for(
    source: hub.Source, corpus: Corpus, bits: float = 8, progress: Progress | None = None
) -> tuple[Budget, np.ndarray]:
    """The model's budget, and the corpus as token ids. Raises at once if `bits` is too few."""
    with naming(f"The config of {source}"):
        model = read_architecture(hub.model_config(source))
    tensors = Checkpoint(hub.weights_path(source))
    if "quantization_config" in tensors.config:
        raise ValueError(f"{source} is quantized already. Start from the float model.")
    floats = FloatModel(model, tensors, state_dict.plan(model, as_config("int8")))
    vectors = list(floats.others.values())
    _room(floats.weights, vectors, bits)
    windows = calibration_windows(corpus, model, tensors)
    batches = list(windows[:: -(-len(windows) // _WINDOWS), None])
    costs = predicted_costs(floats, floats.weights, batches, LADDER, progress)
    return Budget(floats.weights, costs, vectors), windows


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


def _room(matrices: Sequence[Weight], vectors: Sequence[jax.Array], bits: float) -> float:
    """The bytes that the matrices may take."""
    count = sum(each.like.size for each in matrices) + sum(each.size for each in vectors)
    taken = sum(each.nbytes for each in vectors)
    least = math.ceil(800 * (_sizes(matrices)[:, 0].sum() + taken) / count) / 100
    if not least <= bits < math.inf:
        raise ValueError(
            f"{bits:g} bits a weight cannot be met. Give a number from {least} up, which is the "
            "least that this model takes with its scales."
        )
    return bits * count / 8 - taken


def _sizes(matrices: Sequence[Weight]) -> np.ndarray:
    return np.array([[_nbytes(m.size, scheme) * m.members for scheme in LADDER] for m in matrices])


@functools.cache
def _nbytes(size: Sequence[int], scheme: Scheme) -> int:
    like = jax.ShapeDtypeStruct(size, jnp.float32)
    return jax.eval_shape(functools.partial(quantize, scheme=scheme), like).nbytes
