"""Continuous batching: each row of a cache serves one request after another.

Sizes are rounded up to a few, so that few programs are compiled. On a CPU the rows and the tokens
that this adds cost little, as the products skip them.
"""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array.trees import offloaded_bytes
from jquant.models.generation import steps
from jquant.models.generation.requests import Request
from jquant.models.generation.sampling import History, Sampler
from jquant.models.generation.steps import NONE, Chunk, Run
from jquant.models.network.cache import Cache
from jquant.models.network.decoder import Decoder
from jquant.models.network.programs import program
from jquant.params import hosts

# Prompts are read this many tokens at a time.
_CHUNK = {"cpu": 64}
_DEFAULT_CHUNK = 256
# The most rows for each device, unless `max_batch` is given. Each takes a cache, and the CPU core
# reads a weight again for every 64.
_ROWS = {"cpu": 64}
_DEFAULT_ROWS = 256
_FEWEST_SLOTS = 512
# The tokens of a run whose text someone waits for.
STREAM_RUN = 2
# Far from any small number, so that the next seed does not repeat the next request's draws.
_SEED_STEP = 0x9E3779B9


def slots_for(length: int) -> int:
    """A power of two, or one and a half times one, in steps of the fewest."""
    return _round_up(length, max(_power_of_two(length) // 4, _FEWEST_SLOTS))


def rows_for(count: int, devices: int) -> int:
    """For each device that shares the batch: a power of two, or past 32 one and a half times."""
    devices = devices if count >= devices else 1
    most = _power_of_two(each := -(-count // devices))
    return devices * (most if most <= 32 else _round_up(each, most // 4))


class Batch:
    """Answers requests, as it is iterated. Each item is the new ids of some, by their numbers.

    Attributes:
        cache: Of the rows. Unless one is set, it is made when the first prompt is read.
    """

    def __init__(
        self,
        decoder: Decoder,
        params: Any,
        requests: Sequence[Request],
        sampler: Sampler,
        stop_ids: Sequence[int],
        max_batch: int | None,
        run: int,
    ) -> None:
        self._decoder, self.params, self._sampler, self._run = decoder, params, sampler, run
        self._requests = requests
        self.cache: Any = None
        # The longest answers start first, so that few rows are idle at the end.
        numbers = (number for number, request in enumerate(requests) if request.count)
        self._waiting = collections.deque(sorted(numbers, key=lambda n: -requests[n].count))
        usual = _ROWS.get(jax.default_backend(), _DEFAULT_ROWS) * decoder.batch_devices
        self._width = min(len(self._waiting), max_batch or usual)
        self._serving: dict[int, int] = {}  # The number of each row's request.
        self._stops = np.zeros(decoder.model.vocabulary + 1, bool)
        self._stops[[*stop_ids, -1]] = True
        self._chunk = _CHUNK.get(jax.default_backend(), _DEFAULT_CHUNK)
        rope = decoder.model.rope
        # Past this length LongRoPE turns every position anew, so a sequence is read once more.
        self._switch = rope.threshold if rope and rope.long_frequencies else None
        self._single: Cache | None = None  # For a prompt that is read by itself.
        self._nothing_seen: dict[int, jax.Array] = {}

    def __iter__(self) -> Iterator[dict[int, list[int]]]:
        try:
            yield from hosts.noticing_lost_hosts(self._runs())
        except (RuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                error.add_note(
                    f"The batch has {self._width} rows, each with a cache of {self._slots():,} "
                    "tokens. Lower max_batch or max_new_tokens, or shorten the longest prompt."
                )
            if "KeyboardInterrupt" not in str(error):
                raise
            self.cache = None  # Ctrl-C came while a callback fetched weights, and failed the step.
            raise KeyboardInterrupt from None

    def _runs(self) -> Iterator[dict[int, list[int]]]:
        while True:
            self._serving = {row: n for row, n in self._serving.items() if self._requests[n].left}
            free = [row for row in range(self._width) if row not in self._serving]
            if stale := {r: n for r, n in self._serving.items() if not self._steps_left(n)}:
                for number in stale.values():
                    self._requests[number].cached = 0
                yield self._admit(stale)
            elif free and self._waiting:
                yield self._admit({row: self._waiting.popleft() for row in free if self._waiting})
            elif self._serving:
                yield self._decode()
            else:
                return

    def _slots(self) -> int:
        return slots_for(max(len(each.prompt) + each.count for each in self._requests))

    def _steps_left(self, number: int) -> int:
        """How many tokens a request can add with what the cache holds."""
        request = self._requests[number]
        if self._switch is None or request.length > self._switch + 1:
            return request.left
        return min(request.left, self._switch + 1 - request.length)

    def _admit(self, new: Mapping[int, int]) -> dict[int, list[int]]:
        """Reads the prompts of these requests into their rows."""
        if self.cache is None:
            rows = rows_for(self._width, self._decoder.batch_devices)
            self.cache = self._decoder.empty_cache(self.params, rows, self._slots())
        if self._reads_together(len(new)):
            tokens, self.cache = self._read(self.cache, new)
            ids = {row: np.asarray(tokens)[row, None] for row in new}
        else:
            ids = {row: self._read_alone(row, number) for row, number in new.items()}
        self._serving |= new
        return self._record(ids)

    def _reads_together(self, count: int) -> bool:
        """Whether one pass over every row beats a pass for each of `count` prompts."""
        rows = len(self.cache.real)
        if rows == 1 or offloaded_bytes(self.params):
            return True
        return jax.default_backend() != "cpu" and 2 * count > rows

    def _read_alone(self, row: int, number: int) -> np.ndarray:
        if self._single is None or self._single.slots < self._requests[number].length:
            slots = slots_for(max(request.length for request in self._requests))
            self._single = self._decoder.empty_cache(self.params, 1, slots)
        token, self._single = self._read(self._single, {0: number})
        sizes = self._decoder, self.cache.real.shape, self._single.slots
        put = program(steps.put, sizes=sizes, donate=True)
        self.cache = put(self.cache, np.int32(row), self._single)
        return np.asarray(token)

    def _read(self, cache: Cache, new: Mapping[int, int]) -> tuple[jax.Array, Cache]:
        """Pads on the left, so that every prompt ends in the last chunk."""
        rows, requests = len(cache.real), {row: self._requests[n] for row, n in new.items()}
        width = _round_up(max(r.length - r.cached for r in requests.values()), self._chunk)
        ids, lengths = np.full((rows, width), NONE, np.int32), np.ones(rows, np.int32)
        kept, history = np.full(rows, cache.slots, np.int32), self._history(rows, new)
        for row, request in requests.items():
            ids[row, request.cached - request.length :] = request.tokens[request.cached :]
            kept[row], lengths[row] = request.cached, request.length
        for part in np.split(ids, width // self._chunk, axis=1):
            tokens, cache = self._call(steps.prefill, cache, Chunk(part, kept, lengths), history)
            kept = np.full_like(kept, cache.slots)
        return tokens, cache

    def _decode(self) -> dict[int, list[int]]:
        rows = len(self.cache.real)
        tokens, counts = np.zeros((2, rows), np.int32)
        for row, number in self._serving.items():
            tokens[row], counts[row] = self._requests[number].answer[-1], self._steps_left(number)
        least = len(self._serving) if self._waiting else 1
        run = Run(tokens, counts, self._stops, np.int32(self._run), np.int32(least))
        history = self._history(rows, self._serving)
        ids, self.cache = self._call(steps.decode, self.cache, run, history)
        return self._record({row: np.asarray(ids)[row] for row in self._serving})

    def _call(self, step: Callable[..., Any], cache: Cache, work: Any, history: History) -> Any:
        compiled = program(step, self._decoder, sizes=cache.real.shape, donate=True)
        return compiled(self.params, cache, work, self._sampler, history)

    def _history(self, rows: int, numbers: Mapping[int, int]) -> History:
        """A request's draws depend on its number and its own tokens, and not on its row."""
        seeds, draws = np.zeros(rows, np.uint32), np.zeros(rows, np.int32)
        for row, number in numbers.items():
            request = self._requests[number]
            seeds[row] = (int(self._sampler.seed) + number * _SEED_STEP) % 2**32
            # Two turns of a chat may round to the same length, but not have as much cached.
            first = _round_up(len(request.prompt), self._chunk) + (request.cached << 16)
            draws[row] = (first + len(request.answer)) % 2**31
        return History(seeds, draws, self._seen(rows, numbers))

    def _seen(self, rows: int, numbers: Mapping[int, int]) -> Any:
        is_needed = self._sampler.repetition_penalty != 1
        if not is_needed and rows in self._nothing_seen:
            return self._nothing_seen[rows]  # It is large, and stays on the device.
        seen = np.zeros((rows, self._decoder.model.vocabulary), bool)
        for row, number in numbers.items() if is_needed else ():
            seen[row, self._requests[number].tokens] = True
        self._nothing_seen[rows] = jnp.asarray(seen)
        return self._nothing_seen[rows]

    def _record(self, ids: Mapping[int, np.ndarray]) -> dict[int, list[int]]:
        added = {self._serving[row]: new[new != NONE].tolist() for row, new in ids.items()}
        for number, new in added.items():
            if new[-1] == self._decoder.model.vocabulary:
                raise ValueError(
                    "The model's logits are NaN or infinite. Either a weight is, or a 16-bit type "
                    "overflows: try dtype float32 with precision 'exact'."
                )
            self._requests[number].answer += new
            if self._stops[new[-1]]:
                self._requests[number].end()
        return added


def _power_of_two(size: int) -> int:
    return 2 ** math.ceil(math.log2(size))


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
