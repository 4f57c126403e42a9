"""Other libraries as contenders, each with as many threads as jquant."""

import ctypes
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from jquant.bench.generation import STEPS, prompts
from jquant.bench.timing import Contender
from jquant.cpu.library import thread_count

_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


class LlamaCpp:
    """A GGUF model through llama.cpp's C interface, with the weights repacked for this CPU."""

    def __init__(self, path: Path) -> None:
        llama_cpp.llama_log_set(_SILENCE, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        options = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), options)
        if not self._model:
            raise OSError(f"llama.cpp cannot load {path}.")
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(self._model)
        )

    def prefill(self, batch: int, length: int, flash: bool) -> Contender:
        context, ids = self._context(batch, length, flash), prompts(batch, length)

        def run() -> float:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
            self._read(context, ids)
            return ids.size

        return run

    def decode(self, batch: int, length: int, rounds: int, flash: bool) -> Contender:
        context = self._context(batch, length + (1 + rounds) * STEPS, flash)
        tokens, positions = self._read(context, prompts(batch, length)), itertools.count(length)

        def run() -> float:
            nonlocal tokens
            for position in itertools.islice(positions, STEPS):
                tokens = self._step(context, [(t, position, i, True) for i, t in enumerate(tokens)])
            return batch * STEPS

        return run

    def server(self, rows: int, length: int, flash: bool) -> Callable[[Any], None]:
        """Continuous batching as in llama-server: new prompts join the other rows' next step."""
        context = self._context(rows, length, flash)

        def serve(requests: list[tuple[list[int], int]]) -> None:
            # Each row's ids that are not read yet, their first position, and its tokens to go.
            serving: dict[int, tuple[list[int], int, int]] = {}
            waiting = sorted(requests, key=lambda request: request[1])
            while waiting or serving:
                for row in (row for row in range(rows) if row not in serving and waiting):
                    llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), row, -1, -1)
                    prompt, count = waiting.pop()  # The longest answer first, as in ours.
                    serving[row] = prompt, 0, count
                now = sorted(serving.items())
                entries = [
                    (token, start + at, row, at == len(ids) - 1)
                    for row, (ids, start, _) in now
                    for at, token in enumerate(ids)
                ]
                serving = {
                    row: ([token], start + len(ids), count - 1)
                    for (row, (ids, start, count)), token in zip(
                        now, self._step(context, entries), strict=True
                    )
                    if count > 1
                }

        return serve

    def _context(self, batch: int, length: int, flash: bool) -> int:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max = batch * -(-length // 256) * 256, batch
        options.n_threads = options.n_threads_batch = thread_count()
        options.flash_attn_type, options.no_perf = int(flash), True
        return llama_cpp.llama_init_from_model(self._model, options)

    def _read(self, context: int, ids: np.ndarray) -> list[int]:
        last = ids.shape[1] - 1
        rows = (
            [(t, at, i, at == last) for at, t in enumerate(row)]
            for i, row in enumerate(ids.tolist())
        )
        return [self._step(context, row)[0] for row in rows]

    def _step(self, context: int, entries: list[tuple[int, int, int, bool]]) -> list[int]:
        """Takes (token, position, sequence, whether to predict), and gives the greedy tokens."""
        batch = llama_cpp.llama_batch_init(len(entries), 0, 1)
        batch.n_tokens = len(entries)
        for i, entry in enumerate(entries):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = entry
            batch.n_seq_id[i] = 1
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        llama_cpp.llama_batch_free(batch)
        logits = (llama_cpp.llama_get_logits_ith(context, i) for i, e in enumerate(entries) if e[3])
        return [int(np.ctypeslib.as_array(row, (self._vocabulary,)).argmax()) for row in logits]


class Transformers:
    """A float model in eager PyTorch, decoding with its own cache and no `generate` overhead."""

    def __init__(self, name: str, dtype: str) -> None:
        import torch
        import transformers

        torch.set_num_threads(thread_count())
        torch.set_grad_enabled(False)
        self._tensor = torch.tensor
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def prefill(self, batch: int, length: int) -> Contender:
        ids = self._tensor(prompts(batch, length))

        def run() -> float:
            self._model(ids, logits_to_keep=1)
            return ids.numel()

        return run

    def decode(self, batch: int, length: int, steps: int = 4) -> Contender:
        output = self._model(self._tensor(prompts(batch, length)), logits_to_keep=1)

        def run() -> float:
            nonlocal output
            for _ in range(steps):
                output = self._model(
                    output.logits.argmax(-1), past_key_values=output.past_key_values
                )
            return batch * steps

        return run
