"""Load time, time to the first token and peak memory, each in a fresh process.

    python benchmarks/startup.py [--model 360M]

The first token is timed from the start of `jquant generate` to its first output, on a second run,
when compiled programs come from the cache. The result is a line of JSON.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import models

from jquant.architectures.registry import read_architecture
from jquant.bench.timing import machine
from jquant.utils.textfiles import read_json

PROMPT = "Why is the sky blue?"
# Each program prints when it has reached the point to be timed.
PROGRAMS = {
    "import": "import jax, flax; print()",
    "idle JAX": "import jax, flax.linen; jax.jit(lambda x: x @ x)(jax.numpy.eye(8)); print()",
    "load": "import jquant; jquant.load_model({folder!r}); print()",
    "first token": """
from jquant.cli import main
main(["generate", {folder!r}, "--prompt", {prompt!r}, "--max-new-tokens", "64"])
""",
    "llama.cpp first token": """
import llama_cpp
model = llama_cpp.Llama({gguf!r}, verbose=False)
messages = [dict(role="user", content={prompt!r})]
for part in model.create_chat_completion(messages, max_tokens=64, stream=True):
    print(part["choices"][0]["delta"].get("content", ""), end="", flush=True)
""",
}


def run(code: str) -> tuple[float, float]:
    """Seconds to the first output, and the peak of resident memory in MB."""
    start = time.perf_counter()
    command = [sys.executable, "-uc", models.PRINT_PEAK + code]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    process.stdout.read(1)
    seconds = time.perf_counter() - start
    output = process.stdout.read()
    if process.wait():
        raise RuntimeError(f"This failed:\n{code}")
    return seconds, int(output.split()[-1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models.HUB_NAMES, default="360M")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    folder, gguf = models.packed(args.model, "int4"), models.gguf(args.model, "int4")
    codes = {
        k: v.format(folder=str(folder), gguf=str(gguf), prompt=PROMPT) for k, v in PROGRAMS.items()
    }
    rounds = [{name: run(code) for name, code in codes.items()} for _ in range(1 + args.rounds)]
    result = {"model": args.model, "machine": machine()}
    for name in codes:
        seconds, megabytes = map(
            statistics.median, zip(*(r[name] for r in rounds[1:]), strict=True)
        )
        result[name] = {"seconds": round(seconds, 2), "peak MB": round(megabytes)}
    model = read_architecture(read_json(folder / "config.json"))
    result["weights MB"] = round((folder / "model.safetensors").stat().st_size / 1e6)
    result["cache MB"] = round(2 * model.layers * model.kv_heads * 512 * model.depth * 2 / 1e6)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
