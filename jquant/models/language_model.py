"""What `load_model` returns."""

import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jquant.architectures.registry import read_architecture, text_config
from jquant.architectures.tensors import ties_of
from jquant.array import has_packed
from jquant.checkpoint.reader import CONFIG
from jquant.checkpoint.writer import QUANTIZATION_CONFIG, write_checkpoint
from jquant.formats.activations import CacheRounding
from jquant.models import step
from jquant.models.generation.answers import Answer, Stop, checked_stops, pieces_of
from jquant.models.generation.batching import STREAM_RUN, Batch
from jquant.models.generation.chat import Chat
from jquant.models.generation.requests import Request, for_each_prompt, listed_ids, requests_of
from jquant.models.generation.sampling import checked_integer, make_sampler
from jquant.models.generation.steps import LONGEST_RUN, NONE
from jquant.models.generation.tokenizer import Arguments, Prompt, Tokenizer
from jquant.models.network.cache import Cache
from jquant.models.network.decoder import Decoder
from jquant.models.weights import state_dict
from jquant.models.weights.readers import own_notes
from jquant.params import hosts
from jquant.utils.textfiles import parse_json


class LanguageModel:
    """A causal language model in Flax, with its parameters and its tokenizer.

    Attributes:
        params: The parameters, nested by transformers' names. A tied head has none of its own.
    """

    def __init__(
        self,
        decoder: Decoder,
        params: dict[str, Any],
        files: Mapping[str, bytes],
        offload: object = None,
    ):
        # Offloaded parameters last only as long as this reference.
        self.params, self._offload = params, offload
        self._decoder, self._model, self._files = decoder, decoder.model, files
        self._ties = ties_of(self._model)

    def apply(
        self,
        params: Any,
        ids: ArrayLike,
        cache: Cache | None = None,
        mask: ArrayLike | None = None,
        *,
        output: str = "logits",
    ) -> tuple[jax.Array, Cache | None]:
        """Runs the model as a pure function, for your own `jit`, `scan` or `grad`.

        Args:
            params: `self.params`, or a tree like it.
            ids: Integers [batch, length].
            cache: From `init_cache` or an earlier call. Under `jit`, a row that it or the
                context cannot hold gives NaN, and spoils no other row.
            mask: Shaped as `ids`; false or zero at padding, which may be on either side.
            output: `"logits"`, as float32 [batch, length, vocabulary]; `"last"`, those of each
                row's last token alone, as [batch, 1, vocabulary]; or `"hidden"`, the final states
                [batch, length, width], after the last norm. To `jit` it is a static argument.

        Returns:
            That output, and the cache with each row's `ids` added, or None if none was given.
        """
        return step.apply(self._decoder, params, ids, cache, mask, output)

    def init_cache(self, batch: int, length: int) -> Cache:
        """Makes a cache of keys and values, for `apply`.

        Args:
            batch: The number of sequences.
            length: The most tokens that each will hold. Padding takes no room.

        Returns:
            An empty cache: a pytree with `lengths`, and the methods `truncate`, `take` and `put`.
        """
        batch, length = checked_integer("batch", batch), checked_integer("length", length)
        if batch < 1 or length < 1:
            raise ValueError(f"A cache needs a positive batch and length, not {batch}, {length}.")
        return self._decoder.empty_cache(self.params, batch, length)

    def logits(self, ids: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
        """Runs the model on whole sequences, with its own parameters and no cache.

        Args:
            ids: Integers [batch, length].
            mask: Shaped as `ids`; false or zero at padding, which may be on either side.

        Returns:
            Float32 logits [batch, length, vocabulary].
        """
        return hosts.block_if_multihost(lambda: self.apply(self.params, ids, mask=mask)[0])

    def encode(
        self, prompt: Prompt, *, chat: bool | None = None, template: Arguments = None
    ) -> list[int]:
        """Tokenizes a prompt as `generate` does.

        Args:
            prompt: A string, or a list of messages with a `role` and a `content`.
            chat, template: As in `generate`.

        Returns:
            Its ids. There may be more than the context holds.
        """
        return self._tokenizer.encode(prompt, chat, None, template)

    def decode(self, ids: ArrayLike | Sequence[int]) -> str:
        """Turns token ids into text.

        Args:
            ids: One sequence, as a list or an array.

        Returns:
            Its text, in which special tokens and the -1 of `generate_ids` print nothing.
        """
        ids = listed_ids("ids", ids, self._model.vocabulary, padding=NONE)
        return "".join(self._tokenizer.decode(ids))

    @property
    def stop_ids(self) -> list[int]:
        """The ids that end an answer, by the tokenizer, the config and the generation config."""
        return list(self._stop_ids)

    def generate_ids(
        self,
        ids: Any,
        max_new_tokens: int | Sequence[int] = 64,
        stop_ids: Sequence[int] = (),
        *,
        max_batch: int | None = None,
        **sampling: Any,
    ) -> np.ndarray:
        """Continues prompts that are token ids. It needs no tokenizer.

        Args:
            ids: A batch of prompts, which may differ in length, such as `[[1, 2, 3], [4]]`.
            max_new_tokens, max_batch, **sampling: As in `generate`.
            stop_ids: Each ends a sequence.

        Returns:
            The new ids only, as a NumPy array [batch, new]. A sequence that stops before the
            longest repeats its stop id. One that reaches a number of its own is padded with -1.
        """
        requests = self._requests(ids, max_new_tokens)
        stops = listed_ids("stop_ids", stop_ids, self._model.vocabulary)
        list(self._batch(requests, stops, sampling, max_batch))
        rows, width = [r.answer for r in requests], max(len(r.answer) for r in requests)
        pads = (row[-1] if row and row[-1] in stops else NONE for row in rows)
        padded = [row + [pad] * (width - len(row)) for row, pad in zip(rows, pads, strict=True)]
        return np.array(padded, np.int32)

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int | Sequence[int] = 64,
        *,
        chat: bool | None = None,
        template: Arguments = None,
        stop: Stop = None,
        max_batch: int | None = None,
        **sampling: Any,
    ) -> Any:
        """Answers a prompt, or a list of them.

        Args:
            prompt: A string, a list of messages with a `role` and a `content`, or a list of such
                prompts.
            max_new_tokens: The most to add: one number, or one for each prompt. With its prompt,
                each must fit the context.
            chat: Whether a string goes through the chat template, or is continued as it is. By
                default it does if the model has one.
            template: Arguments for the chat template, such as `tools` and `enable_thinking`.
            stop: A string, or a list of them. An answer ends before the first that it would hold.
            max_batch: The most prompts to answer at once: by default 64 on a CPU, and 256 on a GPU.
                As soon as one ends, another takes its place.
            **sampling: Decoding is greedy unless `temperature` is above 0. Then `top_k` keeps that
                many of the likeliest tokens, `top_p` the fewest whose chances add up to it, and
                `min_p` those with that share of the likeliest one's chance; an integer `seed`
                makes the draws repeatable. Greedy or not, a `repetition_penalty` above 1 lowers
                the logits of the tokens that are in the prompt or in the answer so far.

        Returns:
            The answer as text, without the prompt; or, for a list of prompts, a list of answers.
            A continuation keeps its first space, so that it can be added to the prompt.

        Examples:
            >>> lm = jquant.load_model("tiny-llama", "int8")  # A folder, or a name on the Hub.
            >>> answer = lm.generate("Why is the sky blue?", max_new_tokens=4)
            >>> type(answer)
            <class 'str'>
        """
        alone = not isinstance(prompt, list | tuple) or any(isinstance(p, Mapping) for p in prompt)
        prompts: Any = [prompt] if alone or not prompt else prompt
        encoded = for_each_prompt(lambda each: self._encode(each, chat, template), prompts)
        ids, continued = zip(*encoded, strict=True)
        requests, stops = self._requests(ids, max_new_tokens), checked_stops(stop)
        run = STREAM_RUN if stops else LONGEST_RUN  # Only the host can see a stop string.
        batch = self._batch(requests, self._stop_ids, sampling, max_batch, run)
        answers = [self._answer(*each, stops) for each in zip(requests, continued, strict=True)]
        texts = [""] * len(answers)
        for number, piece in pieces_of(batch, answers):
            texts[number] += piece
        return texts[0] if alone else texts

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        *,
        chat: bool | None = None,
        template: Arguments = None,
        stop: Stop = None,
        **sampling: Any,
    ) -> Iterator[str]:
        """As `generate` for one prompt, yielding the text as it comes.

        Args:
            prompt: A string, or a list of messages with a `role` and a `content`.
            max_new_tokens, chat, template, **sampling: As in `generate`.
            stop: As in `generate`. Text that may be the start of one waits.

        Returns:
            An iterator over the pieces of the answer.
        """
        ids, continued = self._encode(prompt, chat, template)
        return self._stream(self._requests([ids], max_new_tokens)[0], continued, stop, sampling)[1]

    def chat(self, system: str | None = None, *, template: Arguments = None) -> Chat:
        """Starts a conversation, which keeps its cache between turns.

        Args:
            system: The system message. By default the chat template chooses, or has none.
            template: As in `generate`, for every turn.

        Returns:
            A chat, with the methods `send` and `stream`, and its `messages`.
        """
        return Chat(self, system, template)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a Hugging Face folder, with the tokenizer's files, that `load_model` opens.

        Args:
            path: The folder. An older checkpoint there is replaced whole or not at all.
        """
        files = saved_files(self._files, has_packed(self.params), self._decoder.settings.kv_cache)
        tensors = state_dict.to_state_dict(self._model, self.params, self._decoder.settings.split)
        hosts.save(functools.partial(write_checkpoint, path, files=files), tensors, self.params)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._files)

    @functools.cached_property
    def _stop_ids(self) -> list[int]:
        return [end for end in self._tokenizer.stop_ids() if 0 <= end < self._model.vocabulary]

    def _encode(
        self, prompt: Prompt, chat: bool | None, template: Arguments = None
    ) -> tuple[list[int], list[int]]:
        """A prompt's ids; and those whose text the answer continues, which in a chat are none."""
        ids = self._tokenizer.encode(prompt, chat, self._model.context, template)
        return ids, [] if self._tokenizer.is_chat(prompt, chat) else ids

    def _requests(self, ids: Any, max_new_tokens: Any) -> list[Request]:
        return requests_of(self._model, ids, max_new_tokens)

    def _answer(self, request: Request, continued: list[int], stops: list[str]) -> Answer:
        return Answer(request, self._tokenizer, continued, self._stop_ids, stops)

    def _stream(
        self, request: Request, continued: list[int], stop: Stop, sampling: Mapping[str, Any]
    ) -> tuple[Batch, Iterator[str]]:
        """Nothing runs until the first piece is asked for."""
        answer = self._answer(request, continued, checked_stops(stop))
        batch = self._batch([request], self._stop_ids, sampling, run=STREAM_RUN)
        return batch, (piece for _, piece in pieces_of(batch, [answer]))

    def _batch(
        self,
        requests: Sequence[Request],
        stop_ids: Sequence[int],
        sampling: Mapping[str, Any],
        max_batch: int | None = None,
        run: int = LONGEST_RUN,
    ) -> Batch:
        width = None if max_batch is None else checked_integer("max_batch", max_batch, 1)
        sampler = make_sampler(**sampling)
        if sampler.temperature and hosts.spans_hosts(self.params):
            sampler = sampler._replace(seed=hosts.broadcast(sampler.seed))
        return Batch(self._decoder, self.params, requests, sampler, stop_ids, width, run)


def saved_files(
    files: Mapping[str, bytes], packed: bool, kv_cache: CacheRounding | None
) -> dict[str, bytes]:
    """A model's files, with what is quantized in its config.json."""
    config = text_config(parse_json(files[CONFIG]))
    if notes := (config.get("quantization_config") or {}).get("activations"):
        config["quantization_config"]["activations"] = own_notes(read_architecture(config), notes)
    if packed or kv_cache:
        entry = config.get("quantization_config") or QUANTIZATION_CONFIG
        config["quantization_config"] = entry | (
            {"kv_cache": kv_cache.to_dict()} if kv_cache else {}
        )
    return {**files, CONFIG: json.dumps(config, indent=2).encode()}
