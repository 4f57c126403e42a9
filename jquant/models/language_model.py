"""What `load_model` returns."""

import functools
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jquant.architectures.tensors import ties_of
from jquant.array import has_packed
from jquant.checkpoint.reader import CONFIG
from jquant.checkpoint.writer import QUANTIZATION_CONFIG, write_checkpoint
from jquant.formats.activations import CacheRounding
from jquant.models.generation import loop
from jquant.models.generation.sampling import checked_integer, make_sampler
from jquant.models.generation.tokenizer import Prompt, Tokenizer
from jquant.models.network.cache import Cache
from jquant.models.network.decoder import Decoder
from jquant.models.weights import state_dict
from jquant.params import hosts
from jquant.utils.forks import check_not_forked
from jquant.utils.textfiles import parse_json


class LanguageModel:
    """A causal language model in Flax, with its parameters and its tokenizer.

    The `generate` methods decode greedily, unless they are given a `temperature`. With one, they
    also take `top_k`, `top_p` and a `seed`.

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
    ) -> tuple[jax.Array, Cache | None]:
        """Runs the model as a pure function, for your own `jit`, `scan` or `grad`.

        Args:
            params: `self.params`, or a tree like it.
            ids: Integers [batch, length].
            cache: From `init_cache` or an earlier call. Overfilling it gives NaN under `jit`.
            mask: Shaped as `ids`; false or zero at padding, which may be on either side.

        Returns:
            Float32 logits [batch, length, vocabulary], and the cache with `ids` added, or None if
            none was given.
        """
        check_not_forked()
        _check_arguments(ids, mask, cache)
        real = jnp.ones(np.shape(ids), bool) if mask is None else jnp.asarray(mask, bool)
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((ids, mask)))
        if not traced and real.shape == np.shape(ids):
            ids = self._checked_ids(np.where(True if mask is None else mask, ids, 0))
        ids = jnp.asarray(ids)
        if ids.ndim != 2 or ids.size == 0 or real.shape != ids.shape:
            raise ValueError(
                f"ids must be [batch, length] and not empty, and a mask must match; got "
                f"{ids.shape} and {real.shape}."
            )
        self._check_length(ids.shape[1])
        if cache is not None:
            _check_room(cache, ids.shape)
        return _apply(self._decoder, params, ids, real, cache)

    def init_cache(self, batch: int, length: int) -> Cache:
        """Makes a cache of keys and values, for `apply`.

        Args:
            batch: The number of sequences.
            length: The most tokens that each will hold, padding included.

        Returns:
            An empty cache, which is a pytree.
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

    def generate_ids(
        self, ids: Any, max_new_tokens: int = 64, stop_ids: Sequence[int] = (), **sampling: Any
    ) -> np.ndarray:
        """Continues prompts that are token ids. It needs no tokenizer.

        Args:
            ids: A batch of prompts, which may differ in length, such as `[[1, 2, 3], [4]]`.
            max_new_tokens: The most to add. With the longest prompt, they must fit the context.
            stop_ids: A sequence that reaches one of these repeats it until all have stopped.
            **sampling: `temperature`, `top_k`, `top_p` and `seed`, as in `generate`.

        Returns:
            The new ids only, as a NumPy array [batch, new].
        """
        ids = list(ids) if isinstance(ids, Iterator) else ids
        runs = list(self._runs(ids, max_new_tokens, stop_ids, **sampling))
        return np.concatenate([np.zeros((len(ids), 0), np.int32), *runs], axis=1)

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int = 64,
        *,
        chat: bool | None = None,
        **sampling: Any,
    ) -> Any:
        """Answers a prompt, or a list of them as one batch.

        Args:
            prompt: A string, a list of messages with a `role` and a `content`, or a list of such
                prompts.
            max_new_tokens: The most to add. With the longest prompt, they must fit the context.
            chat: Whether a string goes through the chat template, or is continued as it is. By
                default it does if the model has one.
            **sampling: Decoding is greedy unless `temperature` is above 0. Then `top_k` keeps that
                many of the likeliest tokens, `top_p` keeps the fewest whose chances add up to it,
                and an integer `seed` makes the draws repeatable.

        Returns:
            The answer as text, without the prompt; or, for a list of prompts, a list of answers.
            A continuation keeps its first space, so that it can be added to the prompt.

        Example:
            >>> lm = jquant.load_model("tiny-llama", "int8")  # A folder, or a name on the Hub.
            >>> answer = lm.generate("Why is the sky blue?", max_new_tokens=4)
            >>> type(answer)
            <class 'str'>
        """
        alone = not isinstance(prompt, list | tuple) or any(isinstance(p, Mapping) for p in prompt)
        prompts: Any = [prompt] if alone or not prompt else prompt
        ids, continued = zip(*(self._encode(each, chat) for each in prompts), strict=True)
        rows = self.generate_ids(ids, max_new_tokens, self._stop_ids, **sampling).tolist()
        answers = ["".join(pieces) for pieces in map(self._decode, rows, continued)]
        return answers[0] if alone else answers

    def stream(
        self, prompt: Prompt, max_new_tokens: int = 64, *, chat: bool | None = None, **sampling: Any
    ) -> Iterator[str]:
        """As `generate` for one prompt, yielding the text as it comes.

        Args:
            prompt: A string, or a list of messages with a `role` and a `content`.
            max_new_tokens, chat: As in `generate`.
            **sampling: `temperature`, `top_k`, `top_p` and `seed`, as in `generate`.

        Returns:
            An iterator over the pieces of the answer.
        """
        ids, continued = self._encode(prompt, chat)
        return self._decode(self._stream_ids(ids, max_new_tokens, **sampling), continued)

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

    def _encode(self, prompt: Prompt, chat: bool | None) -> tuple[list[int], list[int]]:
        """A prompt's ids; and those whose text the answer continues, which in a chat are none."""
        ids = self._tokenizer.encode(prompt, chat, self._model.context)
        return ids, [] if self._tokenizer.is_chat(prompt, chat) else ids

    def _decode(self, ids: Iterable[int], continued: list[int]) -> Iterator[str]:
        answer = itertools.takewhile(lambda token: token not in self._stop_ids, ids)
        return self._tokenizer.decode(answer, continued)

    def _stream_ids(self, prompt: list[int], count: int, **sampling: Any) -> Iterator[int]:
        runs = self._runs([prompt], count, self._stop_ids, loop.STREAM_RUN, **sampling)
        return (token for run in runs for token in run[0].tolist())

    def _runs(
        self,
        ids: Any,
        count: int,
        stop_ids: Sequence[int],
        run: int = loop.LONGEST_RUN,
        /,
        **sampling: Any,
    ) -> Iterator[np.ndarray]:
        count = checked_integer("max_new_tokens", count, least=0)
        if (stops := _as_array(list(stop_ids) if np.iterable(stop_ids) else None)).ndim != 1:
            raise ValueError(f"stop_ids must list ids, such as [2] or (), not be {stop_ids!r:.80}.")
        prompts = [_as_array(prompt) for prompt in ids] if np.iterable(ids) else []
        if not prompts or any(prompt.ndim != 1 or not prompt.size for prompt in prompts):
            raise ValueError(
                f"Give a batch of prompts, none empty, such as [[1, 2, 3]]; got {ids!r:.80}."
            )
        self._check_length(max(map(len, prompts)), count)
        sampler = make_sampler(**sampling)
        if sampler is not None and hosts.spans_hosts(self.params):
            sampler = sampler._replace(seed=hosts.broadcast(sampler.seed))
        runs = loop.generate(
            self._decoder,
            self.params,
            [self._checked_ids(prompt) for prompt in prompts],
            count=count,
            stop_ids=self._checked_ids(stops).tolist(),
            sampler=sampler,
            run=run,
        )
        return hosts.noticing_lost_hosts(runs)

    def _checked_ids(self, ids: np.ndarray) -> np.ndarray:
        return checked_ids(ids, self._model.vocabulary)

    def _check_length(self, length: int, new: int = 0) -> None:
        if length + new > self._model.context:
            raise ValueError(
                f"A prompt of {length} tokens{f' and {new} new ones' if new else ''} would exceed "
                f"the model's context of {self._model.context}. Shorten it"
                f"{', or ask for fewer new tokens' if new else ''}."
            )


def checked_ids(ids: np.ndarray, vocabulary: int) -> np.ndarray:
    if ids.size and not np.issubdtype(ids.dtype, np.integer):
        raise ValueError(f"Token ids must be integers, not {ids.dtype}.")
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise ValueError(
            f"The token id {outside[0]} is outside the model's vocabulary, 0 to {vocabulary - 1}. "
            "Use the model's own tokenizer."
        )
    return ids.astype(np.int32)


def saved_files(
    files: Mapping[str, bytes], packed: bool, kv_cache: CacheRounding | None
) -> dict[str, bytes]:
    """A model's files, with what is quantized in its config.json."""
    config = parse_json(files[CONFIG])
    if packed or kv_cache:
        entry = config.get("quantization_config") or QUANTIZATION_CONFIG
        config["quantization_config"] = entry | (
            {"kv_cache": kv_cache.to_dict()} if kv_cache else {}
        )
    return {**files, CONFIG: json.dumps(config, indent=2).encode()}


@functools.partial(jax.jit, static_argnums=0)
def _apply(decoder: Decoder, params: Any, *args: Any) -> Any:
    return decoder.apply({"params": params}, *args)


def _as_array(value: Any) -> np.ndarray:
    """Ragged lists give an array of no axis, as do None and text."""
    try:
        return np.asarray(value)
    except ValueError:
        return np.array(None)


def _check_arguments(ids: Any, mask: Any, cache: Any) -> None:
    if not isinstance(cache, Cache | None):
        raise ValueError(f"cache must come from init_cache, not be {cache!r:.80}. Name a mask=.")
    for name, value in ("ids", ids), ("mask", 0 if mask is None else mask):
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        if not (traced or isinstance(value, jax.Array)) and _as_array(value).dtype.kind in "OSU":
            raise ValueError(
                f"{name} must be integers [batch, length], in rows of one length; got "
                f"{value!r:.80}."
            )


def _check_room(cache: Cache, shape: tuple[int, ...]) -> None:
    filled = 0 if isinstance(cache.filled, jax.core.Tracer) else int(cache.filled)
    if len(cache.real) != shape[0] or filled + shape[1] > cache.slots:
        raise ValueError(
            f"ids of shape {shape} do not fit a cache of {len(cache.real)} sequences with "
            f"{cache.slots - filled} free slots. Make one with init_cache(batch, length)."
        )
