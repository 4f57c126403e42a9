"""What is asked of generation, checked."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jquant.architectures.description import Architecture
from jquant.models.generation.sampling import checked_integer
from jquant.utils.errors import naming


@dataclasses.dataclass
class Request:
    """A prompt and its answer.

    Attributes:
        count: The most tokens that the answer may have.
        cached: How many of the prompt's first tokens are in the cache already.
    """

    prompt: list[int]
    count: int
    cached: int = 0
    answer: list[int] = dataclasses.field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.answer

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)

    @property
    def left(self) -> int:
        return self.count - len(self.answer)

    def end(self) -> None:
        """Frees its row, and keeps the answer as it is."""
        self.count = len(self.answer)


def requests_of(model: Architecture, ids: Any, max_new_tokens: Any) -> list[Request]:
    ids = list(ids) if isinstance(ids, Iterator) else ids
    prompts = [as_array(prompt) for prompt in ids] if np.iterable(ids) else []
    if not prompts or any(prompt.ndim != 1 or not prompt.size for prompt in prompts):
        raise ValueError(
            f"Give a batch of prompts, none empty, such as [[1, 2, 3]]; got {ids!r:.80}."
        )

    def request(prompt: np.ndarray, count: int) -> Request:
        check_length(model, len(prompt), count)
        return Request(checked_ids(prompt, model.vocabulary).tolist(), count)

    return for_each_prompt(request, prompts, _counts(max_new_tokens, len(prompts)))


def for_each_prompt(read: Callable[..., Any], prompts: Sequence[Any], *rest: Any) -> list[Any]:
    """As `map`. Among several prompts, an error tells which is at fault."""
    results = []
    for number, arguments in enumerate(zip(prompts, *rest, strict=True)):
        with naming(f"The prompt at index {number}" if len(prompts) > 1 else ""):
            results.append(read(*arguments))
    return results


def listed_ids(name: str, ids: Any, vocabulary: int, padding: int | None = None) -> list[int]:
    array = as_array(list(ids) if np.iterable(ids) and not hasattr(ids, "shape") else ids)
    if array.ndim != 1:
        raise ValueError(f"{name} must list ids, such as [2] or (), not be {ids!r:.80}.")
    return checked_ids(array[array != padding], vocabulary).tolist()


def checked_ids(ids: np.ndarray, vocabulary: int) -> np.ndarray:
    if ids.size and not np.issubdtype(ids.dtype, np.integer):
        raise ValueError(f"Token ids must be integers, not {ids.dtype}.")
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise ValueError(
            f"The token id {outside[0]} is outside the model's vocabulary, 0 to {vocabulary - 1}. "
            "Use the model's own tokenizer."
        )
    return ids.astype(np.int32)


def check_length(model: Architecture, length: int, new: int = 0) -> None:
    if length + new > model.context:
        raise ValueError(
            f"A prompt of {length} tokens{f' and {new} new ones' if new else ''} would exceed "
            f"the model's context of {model.context}. Shorten it"
            f"{', or ask for fewer new tokens' if new else ''}."
        )


def as_array(value: Any) -> np.ndarray:
    """Ragged lists give an array of no axis, as do None and text."""
    try:
        return np.asarray(value)
    except ValueError:
        return np.array(None)


def _counts(given: Any, prompts: int) -> Sequence[int]:
    is_listed = np.iterable(given) and not isinstance(given, str | Mapping | set)
    counts = list(given) if is_listed else [given] * prompts
    if len(counts) != prompts:
        raise ValueError(
            f"max_new_tokens has {len(counts)} numbers for {prompts} prompts. Give one number, or "
            "one for each prompt."
        )
    return [checked_integer("max_new_tokens", count, least=0) for count in counts]
