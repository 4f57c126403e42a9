"""A conversation that keeps its cache between turns."""

import contextlib
import itertools
import warnings
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jquant.models.generation.answers import Stop
from jquant.models.generation.batching import Batch, slots_for
from jquant.models.generation.requests import Request
from jquant.models.generation.sampling import checked_integer
from jquant.models.network.cache import Cache

if TYPE_CHECKING:
    from jquant.models.language_model import LanguageModel

# A cache that grows compiles new programs, so a chat starts with room for many turns.
_FIRST_SLOTS = 4096


class ContextFullError(ValueError):
    """The conversation leaves no room for an answer."""


class Chat:
    """A conversation, from `lm.chat()`. A turn reads only what the cache does not hold yet.

    Attributes:
        messages: Dicts with a `role` and a `content`. Edit the list freely: the cache is kept up to
            the first token that differs.
    """

    def __init__(
        self, lm: "LanguageModel", system: str | None, template: Mapping[str, Any] | None
    ) -> None:
        if not isinstance(system, str | None):
            raise ValueError(f"system must be text or None, not {system!r:.80}.")
        self.messages: list[dict[str, Any]] = []
        self.messages += [] if system is None else [{"role": "system", "content": system}]
        self._lm, self._template = lm, template
        self._last: tuple[Request, Batch] | None = None
        self._turn: Generator[str] | None = None
        lm._tokenizer.checked_template(template)

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads the conversation again, as a cache is donated and so cannot be shared."""
        return vars(self) | {"messages": list(self.messages), "_last": None, "_turn": None}

    def send(self, text: str, max_new_tokens: int = 256, **options: Any) -> str:
        """Adds a user's message and the model's answer to `messages`.

        Args:
            text: The user's message.
            max_new_tokens: The most to add. If the context ends first, a warning says so.
            **options: `stop` and the settings for sampling, as in `lm.generate`.

        Returns:
            The answer.

        Raises:
            ValueError: If the context is full. `messages` then stays as it was.
        """
        return "".join(self.stream(text, max_new_tokens, **options))

    def stream(
        self, text: str, max_new_tokens: int = 256, *, stop: Stop = None, **sampling: Any
    ) -> Iterator[str]:
        """As `send`, yielding the text as it comes. An answer that is left early is kept so far.

        Args:
            text, max_new_tokens: As in `send`.
            stop, **sampling: As in `lm.generate`.

        Returns:
            An iterator over the pieces of the answer. The next turn ends it.
        """
        if not isinstance(text, str):
            raise ValueError(f"A chat takes text, not {text!r:.80}. Add others to chat.messages.")
        if self._turn is not None:
            self._turn.close()
        count = checked_integer("max_new_tokens", max_new_tokens, least=0)
        question = {"role": "user", "content": text}
        request = self._request([*self.messages, question], count)
        batch, pieces = self._lm._stream(request, [], stop, sampling)
        self._turn = self._answer(question, request, batch, pieces, request.count < count)
        return self._turn

    def _request(self, messages: list[Any], count: int) -> Request:
        context = self._lm._model.context
        prompt = self._lm._tokenizer.encode(messages, True, None, self._template)
        if len(prompt) >= context:
            raise ContextFullError(
                f"The context is full: with this message the conversation has {len(prompt)} "
                f"tokens, and the model holds {context}. Delete some of chat.messages, or start a "
                "new chat."
            )
        return self._lm._requests([prompt], min(count, context - len(prompt)))[0]

    def _answer(
        self, question: Any, request: Request, batch: Batch, pieces: Iterator[str], is_short: bool
    ) -> Generator[str]:
        if request.count:
            batch.cache, request.cached = self._cache_for(request)
            self._last = request, batch
        answer, room = {"role": "assistant", "content": ""}, request.count
        with self._unless_failed(question, answer):
            for piece in pieces:
                answer["content"] += piece
                yield piece
        if is_short and self._wrote(room):
            warnings.warn("The context is full, and cuts this answer short.", stacklevel=2)

    def _wrote(self, count: int) -> bool:
        """Whether the last answer took so many tokens, and did not end by itself."""
        answer = self._last[0].answer if self._last else []
        return len(answer) == count and answer[-1] not in self._lm.stop_ids

    @contextlib.contextmanager
    def _unless_failed(self, *messages: dict[str, Any]) -> Iterator[None]:
        """Adds them, but takes them back on an error. Ctrl-C is none."""
        self.messages.extend(messages)
        try:
            yield
        except Exception:
            del self.messages[-len(messages) :]
            raise

    def _cache_for(self, request: Request) -> tuple[Cache, int]:
        """With room for the request; and how many of its first tokens are there."""
        lm, length = self._lm, len(request.prompt) + request.count
        slots = slots_for(min(max(length, _FIRST_SLOTS), lm._model.context))
        # Ctrl-C may have come while a step owned the cache.
        if self._last is None or (cache := self._last[1].cache) is None or cache.real.is_deleted():
            return lm.init_cache(1, slots), 0
        last = self._last[0]
        if cache.slots < length:
            cache = lm.init_cache(1, slots).put(0, cache)
        rope, reached = lm._model.rope, last.length - bool(last.answer)
        turns_alike = rope is None or rope.turns_alike(reached, len(request.prompt))
        if not turns_alike or self._last[1].params is not lm.params:
            return cache, 0
        held = last.tokens[:-1] if last.answer else last.prompt[: last.cached]
        # The last token is always read, for its logits.
        pairs = zip(held, request.prompt[:-1], strict=False)
        return cache, len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
