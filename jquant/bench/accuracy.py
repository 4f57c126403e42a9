"""How far a quantized model's predictions are from the float model's."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.models.calibration.texts import Corpus, text_windows
from jquant.models.language_model import LanguageModel
from jquant.params.report import rows


class Accuracy(NamedTuple):
    """Means over all tokens.

    Attributes:
        kl: The divergence of the next token's distribution from the float model's, in nats.
        top1: How often the two put the same token first.
    """

    perplexity: float
    kl: float
    top1: float


class Reference:
    """A float model's logits on windows of token ids [windows, length]."""

    def __init__(self, lm: LanguageModel, windows: np.ndarray) -> None:
        self._windows = windows
        self._logits = [lm.logits(ids[None]).block_until_ready() for ids in windows]
        self.accuracy = self._mean(self._logits)

    def compare(self, lm: LanguageModel) -> Accuracy:
        if lm._model.vocabulary != self._logits[0].shape[-1]:
            raise ValueError(
                f"A model of {lm._model.vocabulary} tokens cannot be compared with one of "
                f"{self._logits[0].shape[-1]}. Give a quantized copy of the same model."
            )
        return self._mean(lm.logits(ids[None]) for ids in self._windows)

    def _mean(self, logits: Iterable[jax.Array]) -> Accuracy:
        scores = [np.asarray(each) for each in map(_score, logits, self._logits, self._windows)]
        loss, kl, top1 = np.array(scores, np.float64).mean(0).tolist()
        return Accuracy(float(np.exp(loss)), kl, top1)


def evaluation_windows(lm: LanguageModel, text: Corpus, count: int, length: int) -> np.ndarray:
    """The first windows of a text, each after the BOS token if prompts have one."""
    windows = text_windows(text, lm._tokenizer, min(length, lm._model.context))[:count]
    if windows.shape != (count, length):
        warnings.warn(
            f"The text and the model's context allow {len(windows)} windows of {windows.shape[1]} "
            f"tokens, not {count} of {length}.",
            stacklevel=2,
        )
    return windows


def bits_per_weight(lm: LanguageModel) -> float:
    """In memory, with scales, padding and the parameters that are float."""
    table = rows(lm)
    return 8 * sum(row.bytes for row in table) / sum(row.weights for row in table)


@jax.jit
def _score(logits: jax.Array, reference: jax.Array, ids: jax.Array) -> jax.Array:
    ours, theirs = jax.nn.log_softmax(logits[0]), jax.nn.log_softmax(reference[0])
    loss = -jnp.take_along_axis(ours[:-1], ids[1:, None], axis=1).mean()
    kl = (jnp.exp(theirs) * (theirs - ours)).sum(-1).mean()
    return jnp.stack([loss, kl, (ours.argmax(-1) == theirs.argmax(-1)).mean()])
