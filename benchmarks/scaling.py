"""How the CPU path scales with threads, on a random model of Llama-3.2-1B's shape.

python -m benchmarks.scaling [--threads 1 2 4] [--scheme int8]

The counts take turns within one run. Each result is a line of JSON, in tokens a second.
"""

import argparse
import json

import numpy as np

from benchmarks import random_models
from jquant.bench import generation, timing
from jquant.cpu import library
from jquant.params.report import rows
from jquant.utils import system


def on_threads(count: int, contender: timing.Contender) -> timing.Contender:
    def run() -> float:
        library.core().jq_use_threads(count)
        return contender()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    most = system.thread_count()
    parser.add_argument(
        "--threads", type=int, nargs="+", default=[2**n for n in range(most.bit_length())]
    )
    parser.add_argument("--scheme", default="int4")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    lm = random_models.language_model(random_models.LLAMA_1B, options.scheme, np.float32)
    contenders = {}
    for count in options.threads:
        contenders[f"{count} decode"] = on_threads(
            count, generation.decode(lm, 1, 64, options.rounds)
        )
        contenders[f"{count} prefill"] = on_threads(count, generation.prefill(lm, 1, 128))
        contenders[f"{count} read"] = timing.memory_reader(count)
    rates, size = timing.race(contenders, options.rounds), sum(row.bytes for row in rows(lm))
    for count in options.threads:
        found = {work: rates[f"{count} {work}"] for work in ("decode", "prefill")}
        found["roofline"] = rates[f"{count} read"] / size
        result = {"threads": count, "machine": timing.machine()}
        print(json.dumps(result | {key: round(rate, 1) for key, rate in found.items()}), flush=True)


if __name__ == "__main__":
    main()
