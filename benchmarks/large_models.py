"""Converts and runs a synthetic checkpoint of Llama-3-8B's shape, each step in a fresh process.

    python benchmarks/large_models.py convert [--layers 32] [--vocabulary 128256]
    python benchmarks/large_models.py scaling [--layers 1] [--vocabulary 4096]
    python benchmarks/large_models.py offload [--model FOLDER]

`convert` quantizes to int4 and generates from the result. `scaling` converts that many layers
twice, the first time to fill the cache of compiled programs, and then ten times as many. `offload`
generates with and without a budget of a third of the packed size, by default from what `convert`
left. 32 layers need 21 GB under build/. Results are lines of JSON.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import models
import numpy as np

from jquant.architectures.registry import read_architecture
from jquant.architectures.tensors import tensor_infos
from jquant.bench.timing import machine
from jquant.checkpoint import safetensors_files

LLAMA_8B = models.LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "tie_word_embeddings": False,
}
PACKED = models.FOLDER / "large-int4"
QUANTIZE = "from jquant.cli import main; main(['quantize', {source!r}, {out!r}, '--json'])"
GENERATE = """
import json, time, jquant
lm = jquant.load_model({folder!r}, memory_budget={budget})
prompt = [list(range(100, 116))]
def timed(count):
    start = time.perf_counter()
    return lm.generate_ids(prompt, count)[0].tolist(), time.perf_counter() - start
timed(2)
(_, short), (ids, long) = timed(1), timed(1 + {count})
print(json.dumps(dict(ids=ids, rate={count} / (long - short))))
"""
IDLE = "import jax, flax.linen; jax.jit(lambda x: x @ x)(jax.numpy.eye(8)); print(0)"


def run(code: str) -> tuple[dict, dict[str, float]]:
    """What the program printed, and what it cost."""
    start, before = time.perf_counter(), os.times()
    command = [sys.executable, "-c", models.PRINT_PEAK + code]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    seconds, after = time.perf_counter() - start, os.times()
    output, peak = done.stdout.rsplit(maxsplit=1)
    cpu = sum(after[2:4]) - sum(before[2:4])
    cost = {"seconds": seconds, "CPU seconds": cpu, "peak MB": int(peak) * 1024 / 1e6}
    return json.loads(output), {name: round(value, 1) for name, value in cost.items()}


def synthetic(layers: int, vocabulary: int) -> Path:
    """Normal bfloat16 weights. Each tensor is another stretch of one random pool, repeated."""
    folder = models.FOLDER / f"large-{layers}x{vocabulary}"
    config = LLAMA_8B | {"num_hidden_layers": layers, "vocab_size": vocabulary}
    random = np.random.default_rng(0)

    def tensors() -> Iterator[dict[str, np.ndarray]]:
        pool = (random.standard_normal(2**24 + 1, np.float32) * 0.02).astype(ml_dtypes.bfloat16)
        for name, _, shape, *_ in tensor_infos(read_architecture(config)):
            values = np.roll(pool, random.integers(len(pool))) if shape[1:] else pool[:1] * 0 + 1
            yield {name: np.resize(values.astype(pool.dtype), shape)}

    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        safetensors_files.write(folder, tensors(), {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def convert(layers: int, vocabulary: int, out: Path) -> dict:
    source = synthetic(layers, vocabulary)
    summary, cost = run(QUANTIZE.format(source=str(source), out=str(out)))
    rate = summary["weights"] / cost["seconds"] / 1e6
    sizes = {"source MB": size(source) // 10**6, "packed MB": size(out) // 10**6}
    return {"layers": layers, **sizes, **cost, "million weights/s": round(rate, 1)}


def generate(folder: Path, budget: int | None, count: int) -> dict:
    result, cost = run(GENERATE.format(folder=str(folder), budget=budget, count=count))
    return {"ids": result["ids"], "tokens/s": round(result["rate"], 2), "peak MB": cost["peak MB"]}


def results(args: argparse.Namespace) -> Iterator[dict]:
    if args.step == "convert":
        yield convert(args.layers or 32, args.vocabulary or 128256, PACKED)
        yield generate(PACKED, None, args.tokens)
    elif args.step == "scaling":
        for layers in (args.layers or 1) * np.array([1, 1, 10]):
            yield convert(int(layers), args.vocabulary or 4096, out := models.FOLDER / "scaling")
            shutil.rmtree(out)
    else:
        budget = math.floor(size(args.model) / 3)
        yield {"packed MB": size(args.model) // 10**6, "budget MB": budget // 10**6}
        yield {"idle JAX, peak MB": run(IDLE)[1]["peak MB"]}
        yield (whole := generate(args.model, None, args.tokens))
        offloaded = generate(args.model, budget, args.tokens)
        yield offloaded | {"same tokens": offloaded["ids"] == whole["ids"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["convert", "scaling", "offload"])
    parser.add_argument("--layers", type=int)
    parser.add_argument("--vocabulary", type=int)
    parser.add_argument("--model", type=Path, default=PACKED)
    parser.add_argument("--tokens", type=int, default=16)
    args = parser.parse_args()
    print(json.dumps({"machine": machine()}))
    for result in results(args):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
