"""Requests that come and go, at int4.

python benchmarks/serving.py queue      # 64 mixed requests, 8 at a time, against two peers
python benchmarks/serving.py chat       # the time to each turn's first token
python benchmarks/serving.py programs   # memory and maps over random calls of a tiny model
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import models
import numpy as np
import random_models

import jquant
from jquant.bench import timing

ROWS = 8
QUESTIONS = [
    f"Tell me one surprising fact about the history of {subject}, please."
    for subject in "tea maps music chess paper glass money salt clocks ships".split()  # noqa: SIM905
]
Requests = list[tuple[list[int], int]]


def mixed_requests(count: int) -> Requests:
    """Prompts of 16 to 256 tokens and answers of 8 to 256, both even on a log scale."""
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(np.log([16, 8]), np.log(256), (count, 2))).astype(int).tolist()
    return [(rng.integers(0, 4096, length).tolist(), new) for length, new in sizes]


def queue(args: argparse.Namespace) -> None:
    from peers import LlamaCpp

    lm = jquant.load_model(models.packed(args.model, "int4"))
    llama = LlamaCpp(models.gguf(args.model, "int4"))

    def continuous(requests: Requests) -> None:
        lm.generate_ids(*zip(*requests, strict=True), max_batch=ROWS)

    def fixed(requests: Requests) -> None:
        """Every row of a batch runs until its longest answer ends."""
        for start in range(0, len(requests), ROWS):
            prompts, counts = zip(*requests[start : start + ROWS], strict=True)
            lm.generate_ids(prompts, max(counts))

    def contender(serve: Callable[[Requests], None]) -> timing.Contender:
        warm_up = [([1], 2)] * ROWS
        turns = itertools.chain([warm_up], itertools.repeat(mixed_requests(args.requests)))
        return lambda: (serve(requests := next(turns)), sum(count for _, count in requests))[1]

    flash = timing.race({str(on): llama.decode(ROWS, 128, 3, bool(on)) for on in (0, 1)}, 3)
    theirs = llama.server(ROWS, 512, flash["1"] > flash["0"])
    servers = {"continuous": continuous, "fixed batches": fixed, "llama.cpp": theirs}
    rates = timing.race({name: contender(serve) for name, serve in servers.items()}, args.rounds)
    for name, rate in rates.items():
        print(f"{name}: {rate:.1f} new tokens a second; ours is {rates['continuous'] / rate:.2f}x")


def chat(args: argparse.Namespace) -> None:
    lm = jquant.load_model(models.packed(args.model, "int4"))

    def waits() -> list[float]:
        conversation, seconds = lm.chat(), []
        for question in QUESTIONS:
            start = time.perf_counter()
            next(pieces := conversation.stream(question, 64))
            seconds.append(time.perf_counter() - start)
            list(pieces)
        print(f"The conversation has {len(lm.encode(conversation.messages))} tokens.")
        return seconds

    lm.chat().send("Hello", 4)
    turns = [statistics.median(each) for each in zip(*(waits() for _ in range(3)), strict=True)]
    print("Milliseconds to each turn's first token:", *(f"{1000 * each:.0f}" for each in turns))
    print(f"The tenth over the first: {turns[-1] / turns[0]:.2f}x")


def programs(args: argparse.Namespace) -> None:
    lm = random_models.language_model(random_models.TINY | {"num_hidden_layers": 1}, "int4", "f4")
    rng = np.random.default_rng(0)

    def size(most: int) -> int:
        return int(np.exp(rng.uniform(0, np.log(most + 1))))

    for call in range(1, args.calls + 1):
        longest, settings = size(1500), dict(temperature=rng.choice([0, 0.7]))
        settings |= dict(top_k=size(50), top_p=rng.uniform(0.5, 1), min_p=rng.uniform(0, 0.2))
        settings |= dict(repetition_penalty=rng.choice([1, 1.2]), max_batch=size(64))
        prompts = [[1] * (size(40) if row else longest) for row in range(size(64))]
        lm.generate_ids(prompts, [size(8) for _ in prompts], **settings)
        if call % max(args.calls // 10, 1) == 0:
            maps = Path("/proc/self/maps").read_text().count("\n")
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
            print(f"{call} calls: {maps} maps, {resident / 1e6:.0f} MB", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (queue, chat, programs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", choices=models.HUB_NAMES, default="360M")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(timing.machine())
    parts[args.part](args)


if __name__ == "__main__":
    main()
