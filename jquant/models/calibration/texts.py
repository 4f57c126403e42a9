"""Windows of token ids: cut from text, or written by the model itself."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jquant.models.generation.requests import checked_ids
from jquant.models.generation.tokenizer import Tokenizer
from jquant.models.language_model import LanguageModel
from jquant.utils.progress import Progress
from jquant.utils.textfiles import read_text

# A file, a list of texts, or token ids [windows, length].
Corpus = str | os.PathLike[str] | Sequence[str] | np.ndarray

WINDOW = 512
_FEWEST_TOKENS = 16
_AT_ONCE = 16
_PIECE, _WARM = 64, 1.2
# The characters that are tokenized at once, in over a hundred times as many bytes.
_SLICE = 2**20


def is_quick(corpus: object) -> bool:
    return isinstance(corpus, str) and corpus == "quick"


def is_self(corpus: object) -> bool:
    return isinstance(corpus, str) and corpus == "self"


def is_text(corpus: object) -> bool:
    strings = isinstance(corpus, Sequence) and all(isinstance(each, str) for each in corpus)
    return strings or isinstance(corpus, os.PathLike)


def checked_windows(corpus: Any, vocabulary: int, context: int) -> np.ndarray:
    try:
        ids = np.asarray(corpus)
    except ValueError:
        ids = np.array(None)
    if ids.ndim != 2 or ids.dtype.kind not in "iu" or not ids.size or ids.shape[1] > context:
        raise ValueError(
            f"Cannot calibrate on {corpus!r:.80}. Give 'quick', 'self', a text file, a list of "
            f"strings, or token ids [windows, length], with a length of up to {context}."
        )
    return checked_ids(ids, vocabulary)


def tokens_of(corpus: Corpus, tokenizer: Tokenizer) -> np.ndarray:
    """The whole text as ids, with no special tokens added."""
    if isinstance(corpus, str | os.PathLike):
        if not os.path.isfile(corpus):
            raise FileNotFoundError(
                f"There is no text file {os.fspath(corpus)!r:.80}. In Python, text itself goes in "
                "a list."
            )
        source, parts = os.fspath(corpus), [read_text(Path(corpus))]
    else:
        source, parts = "The text", list(corpus)
    if "\0" in (joined := "\n\n".join(parts)):
        raise ValueError(f"{source} holds a NUL, so it is not text. Give plain text, in UTF-8.")
    starts = range(0, len(joined) if joined.strip() else 0, _SLICE)
    ids = [token for start in starts for token in tokenizer.tokens(joined[start : start + _SLICE])]
    if len(ids) < _FEWEST_TOKENS:
        raise ValueError(f"{source} has only {len(ids)} tokens. Give some pages of text.")
    return np.array(ids, np.int32)


def text_windows(corpus: Corpus, tokenizer: Tokenizer, length: int) -> np.ndarray:
    """Each begins as a prompt does, since the BOS token has by far the largest activations."""
    start = tokenizer.start_ids()[: length - 1]
    return _led_by(start, windows_of(tokens_of(corpus, tokenizer), length - len(start)))


def windows_of(ids: np.ndarray, length: int) -> np.ndarray:
    """All the whole windows, or else one that is shorter."""
    length = min(length, len(ids))
    return ids[: len(ids) // length * length].reshape(-1, length)


def spread(windows: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of the windows, evenly from the first to the last."""
    if windows.size < 8 * WINDOW:
        warnings.warn(
            f"The calibration text gives only {windows.size} tokens; up to {count * WINDOW} would "
            "be used. Add text, or let the model write its own with 'self'.",
            stacklevel=2,
        )
    return windows[np.linspace(0, len(windows) - 1, min(count, len(windows))).astype(int)]


def written_by(
    lm: LanguageModel, count: int, length: int, start: Sequence[int], progress: Progress | None
) -> np.ndarray:
    """Samples of the model's own distribution. After `start`, a random token sets each subject.

    Every other pair of windows is made of short pieces at a higher temperature. They have more
    subjects and rarer words, as people's text does, and end before they can turn to nonsense.
    """
    subjects, size = np.random.default_rng(0), length - len(start)
    is_varied = np.arange(count) % 4 >= 2  # Calibration compares the even windows with the odd.

    def windows(count: int, piece: int, temperature: float) -> np.ndarray:
        pieces, written = count * -(-size // piece), []
        firsts = subjects.integers(lm._model.vocabulary, size=(pieces, 1), dtype=np.int32)
        for seed, own in enumerate(np.split(firsts, range(_AT_ONCE, pieces, _AT_ONCE))):
            rest = lm.generate_ids(
                _led_by(start, own), piece - 1, temperature=temperature, seed=seed
            )
            written.append(np.hstack([own, rest]))
            if progress is not None:
                progress("writing text", written[-1].size, len(is_varied) * size)
        return np.vstack(written).reshape(count, -1)[:, :size]

    ids = np.empty((count, size), np.int32)
    ids[~is_varied] = windows((~is_varied).sum(), size, 1.0)
    ids[is_varied] = windows(is_varied.sum(), min(_PIECE, size), _WARM)
    return _led_by(start, ids)


def _led_by(start: Sequence[int], windows: np.ndarray) -> np.ndarray:
    return np.hstack([np.tile(np.array(start, np.int32), (len(windows), 1)), windows])
