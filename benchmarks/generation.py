"""Prefill and decoding against llama.cpp and transformers, interleaved, in tokens a second.

    python benchmarks/generation.py --models 360M --work decode --transformers

llama.cpp gets the same codes and scales (int4 as Q4_0, int8 as Q8_0), and runs both with and
without flash attention; its better figure counts. Each result is printed as a line of JSON.
"""

import argparse
import itertools
import json

import models
from peers import LlamaCpp, Transformers

import jquant
from jquant.bench import generation, timing
from jquant.models.language_model import LanguageModel
from jquant.params.report import rows

# (prefill or decode, sequences, tokens of context)
WORK = {
    "decode": ("decode", 1, 128),
    "decode-8": ("decode", 8, 128),
    "decode-2048": ("decode", 1, 2048),
    "decode-8-2048": ("decode", 8, 2048),
    "prefill-short": ("prefill", 1, 8),
    "prefill-128": ("prefill", 1, 128),
    "prefill": ("prefill", 1, 512),
    "prefill-8": ("prefill", 8, 128),
    "prefill-2048": ("prefill", 1, 2048),
}


def step_bytes(lm: LanguageModel, batch: int, context: int, rounds: int) -> float:
    """What a step of the middle round reads: the weights, and the 16-bit keys and values."""
    model, length = lm._model, context + (1 + rounds / 2) * generation.STEPS
    cache = 4 * batch * length * model.layers * model.kv_heads * model.depth
    return sum(row.bytes for row in rows(lm)) + cache


def measure(name: str, scheme: str, args: argparse.Namespace) -> None:
    ours = {"jquant": jquant.load_model(models.packed(name, scheme))}
    ours |= {other: jquant.load_model(models.packed(name, other)) for other in args.beside}
    llama, reader = LlamaCpp(models.gguf(name, scheme)), timing.memory_reader()
    dtypes = ["float32", "bfloat16"] if args.transformers and name in models.HUB_NAMES else []
    floats = {f"transformers {d}": Transformers(models.HUB_NAMES[name], d) for d in dtypes}
    for work in args.work:
        phase, *shape = WORK[work]
        is_long = phase == "prefill" and shape[1] > 64
        rounds = max(args.rounds // 3, 1) if is_long else args.rounds
        sizes = (*shape, rounds) if phase == "decode" else shape
        contenders = {key: getattr(generation, phase)(lm, *sizes) for key, lm in ours.items()}
        contenders |= {f"flash {on}": getattr(llama, phase)(*sizes, on) for on in (True, False)}
        contenders |= {key: getattr(peer, phase)(*shape) for key, peer in floats.items()}
        rates = timing.race({**contenders, "read": reader}, rounds)
        rates["llama.cpp"] = max(rates.pop("flash True"), rates.pop("flash False"))
        bytes_a_second = rates.pop("read")
        if phase == "decode" and ours["jquant"]._model.experts is None:
            rates["roofline"] = shape[0] * bytes_a_second / step_bytes(ours["jquant"], *sizes)
        result = {"model": name, "scheme": scheme, "work": work, "machine": timing.machine()}
        print(json.dumps(result | {key: round(rate, 1) for key, rate in rates.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices={*models.NAMES, *models.HUB_NAMES}, default=models.NAMES
    )
    parser.add_argument("--schemes", nargs="+", choices=["int4", "int8"], default=["int4", "int8"])
    parser.add_argument("--beside", nargs="+", default=[], help="more schemes, for jquant alone")
    parser.add_argument(
        "--work",
        nargs="+",
        choices=WORK,
        default=["decode", "decode-8", "decode-2048", "prefill", "prefill-short"],
    )
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    for name, scheme in itertools.product(args.models, args.schemes):
        measure(name, scheme, args)


if __name__ == "__main__":
    main()
