"""A language model's prefill and decoding, in tokens a second."""

import numpy as np

from jquant.bench.timing import Contender
from jquant.models.generation.steps import LONGEST_RUN
from jquant.models.language_model import LanguageModel

# The steps that one turn decodes. The context grows by this much a round.
STEPS = LONGEST_RUN


def prompts(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 64, (batch, length), dtype=np.int32)


def prefill(lm: LanguageModel, batch: int, length: int) -> Contender:
    ids = prompts(batch, length)

    def run() -> float:
        lm.generate_ids(ids, max_new_tokens=1, max_batch=batch)
        return ids.size

    return run


def decode(lm: LanguageModel, batch: int, context: int, rounds: int) -> Contender:
    """Greedy decoding, as `generate_ids` does it."""
    requests = lm._requests(prompts(batch, context), 1 + (1 + rounds) * STEPS)
    runs = iter(lm._batch(requests, (), {}, batch))
    next(runs)
    return lambda: sum(map(len, next(runs).values()))
