"""Decoding from one GGUF file that llama.cpp quantized to Q4_K_M, against llama.cpp, interleaved.

    python benchmarks/import_decode.py [--model 360M]

The target is a ratio of at least 1. llama.cpp runs with and without flash attention, and its
better figure counts.
"""

import argparse
import ctypes
import json
from pathlib import Path

import llama_cpp
import models
from peers import LlamaCpp

import jquant
from jquant.bench import generation, timing
from jquant.interop.gguf.writer import export

CONTEXT = 128


def q4_k_m(name: str) -> Path:
    source, path = (models.FOLDER / f"{name}-{kind}.gguf" for kind in ("float", "Q4_K_M"))
    if not source.exists():
        export(models.HUB_NAMES[name], source, None)
    if not path.exists():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
            raise OSError(f"llama.cpp cannot quantize {source}.")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models.HUB_NAMES, default="135M")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    path, sizes = q4_k_m(args.model), (1, CONTEXT, args.rounds)
    llama = LlamaCpp(path)
    contenders = {f"flash {on}": llama.decode(*sizes, on) for on in (True, False)}
    contenders["jquant"] = generation.decode(jquant.load_model(path), *sizes)
    rates = timing.race(contenders, args.rounds)
    ours, theirs = rates.pop("jquant"), max(rates.values())
    figures = {
        "jquant": round(ours, 1),
        "llama.cpp": round(theirs, 1),
        "ratio": round(ours / theirs, 2),
    }
    print(json.dumps({"model": args.model, "machine": timing.machine(), **figures}))


if __name__ == "__main__":
    main()
