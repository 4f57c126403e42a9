"""From a request's ids to its text, which ends at a stop id or a stop string."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jquant.models.generation.requests import Request
from jquant.models.generation.tokenizer import Decoding, Tokenizer

Stop = str | Sequence[str] | None


class Answer:
    """Takes ids as they come. Text that may be the start of a stop string waits.

    Args:
        continued: The ids whose text the answer continues. In a chat there are none.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        continued: Sequence[int],
        stop_ids: Collection[int],
        stops: Sequence[str],
    ) -> None:
        self._request, self._decoding = request, Decoding(tokenizer, continued)
        # A special token prints nothing, so as a stop string it is known by its id.
        self._stop_ids, self._stops = {*stop_ids, *tokenizer.special_ids(stops)}, stops
        self._waiting, self._has_ended = "", False

    def add(self, ids: Iterable[int]) -> Iterator[str]:
        """The pieces of text that these make sure of."""
        for token in ids:
            if token in self._stop_ids:
                yield from self.finish()
            elif not self._has_ended:
                yield from self._release(self._decoding.add(token))

    def finish(self) -> Iterator[str]:
        if not self._has_ended:
            yield from self._release(self._decoding.rest(), is_last=True)

    def _release(self, piece: str, is_last: bool = False) -> Iterator[str]:
        text = self._waiting + piece
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found or is_last:
            self._has_ended, end = True, min(found, default=len(text))
            self._request.end()
        else:
            starts = (at for at in range(len(text)) if self._may_stop(text[at:]))
            end = next(starts, len(text))
        self._waiting = text[end:]
        if end:
            yield text[:end]

    def _may_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


def pieces_of(
    runs: Iterable[Mapping[int, Sequence[int]]], answers: Sequence[Answer]
) -> Iterator[tuple[int, str]]:
    """Each piece of text, with the number of its answer."""
    for run in runs:
        for number, ids in run.items():
            yield from ((number, piece) for piece in answers[number].add(ids))
    for number, answer in enumerate(answers):
        yield from ((number, piece) for piece in answer.finish())


def checked_stops(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else () if stop is None else stop
    stops = list(stops) if isinstance(stops, Iterable) else [stops]
    if not all(isinstance(each, str) and each for each in stops):
        raise ValueError(
            f"stop must be a string or a list of them, none empty, not {stop!r:.80}. For ids, use "
            "generate_ids."
        )
    return stops
