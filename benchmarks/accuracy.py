"""Accuracy for its size, with and without calibration, and llama.cpp's with an importance matrix.

    python benchmarks/accuracy.py CALIBRATION_TEXT EVALUATION_TEXT RUN... [--model NAME] [--kinds]

A run is SCOPE:SIZE:DATA. SCOPE is `blocks`, for their linear layers alone, or `whole`. SIZE is a
scheme, or bits a weight. DATA is `none`, `text` or `self`. A run may also be
llama.cpp:TYPE:TYPE_OF_THE_TABLE, which needs its tools on the PATH. Each run prints a line of JSON,
and keeps its model under build/.
"""

import argparse
import functools
import inspect
import json
import re
import subprocess
import time
from pathlib import Path

import gguf
import numpy as np
from models import FOLDER, HUB_NAMES

import jquant
from jquant.bench.accuracy import Reference, bits_per_weight, evaluation_windows
from jquant.interop.gguf.writer import export
from jquant.models.calibration.mixed_precision import Budget, budget_for
from jquant.params.report import rows

QUESTIONS = [
    "My sourdough comes out dense. What am I doing wrong?",
    "Write a polite email asking my landlord to fix the heating.",
    "Plan three days in Lisbon for a family with small children.",
    "A train covers 180 km in 2.5 hours. How long will 300 km take? Explain each step.",
    "I feel nervous before job interviews. Can you help?",
    "Tell me a story about a lighthouse keeper and a fox.",
    "What is the difference between a stock and a bond?",
    "How do I start running, if I have never exercised?",
    "Give me five ideas for a birthday present for a gardener.",
    "Explain to a child why the moon has phases.",
    "Should I learn the piano or the guitar first?",
    "My laptop will not connect to the Wi-Fi. What should I try?",
]


def blocks_only(scheme: str) -> dict:
    return {"rules": [{"match": "*.[0-9]*.*", "scheme": scheme}]}


def of_blocks(budget: Budget) -> Budget:
    kept = [i for i, matrix in enumerate(budget.matrices) if re.search(r"\.\d+\.", matrix.name)]
    return Budget([budget.matrices[i] for i in kept], budget.costs[kept], [])


def chat() -> str:
    """Conversations in which the 360M model answers."""
    if not (path := FOLDER / "chat.txt").exists():
        lm = jquant.load_model(HUB_NAMES["360M"], "int8")
        answers = lm.generate(QUESTIONS, 192, temperature=0.8, seed=0)
        turns = (lm._tokenizer.render([{"role": "user", "content": each}]) for each in QUESTIONS)
        path.write_text("".join(f"{q}{a}<|im_end|>\n" for q, a in zip(turns, answers, strict=True)))
    return path.read_text()


class Runs:
    def __init__(self, model: str, text: str) -> None:
        self.model, self.text = model, text
        self.folder = FOLDER / f"{Path(model).name}-accuracy"
        self.folder.mkdir(parents=True, exist_ok=True)

    def ours(self, scope: str, size: str, data: str) -> tuple[Path, dict]:
        path, times = self.folder / f"{scope}-{size}-{data}", {}
        if not path.exists():
            start, corpus = time.process_time(), {"none": None, "text": self.text}.get(data, data)
            config = blocks_only(size) if scope == "blocks" else size
            if size[0].isdigit():
                budget, corpus = self._budget(corpus)
                config = (of_blocks(budget) if scope == "blocks" else budget).config(float(size))
            jquant.load_model(self.model, config, calibrate=corpus).save(path)
            times["cpu_seconds"] = round(time.process_time() - start)
        lm = jquant.load_model(path)
        packed = [row for row in rows(lm) if row.scheme]
        ours = 8 * sum(row.bytes for row in packed) / sum(row.weights for row in packed)
        return path, {"bits": ours if scope == "blocks" else bits_per_weight(lm), **times}

    def llama_cpp(self, kind: str, table: str) -> tuple[Path, dict]:
        names = "float", "importance", f"{kind}-{table}"
        floats, matrix, path = (self.folder / f"{name}.gguf" for name in names)
        if not matrix.exists():
            export(self.model, floats, None)
            tool("llama-imatrix", "-m", floats, "-f", self.text, "-o", matrix, "--chunks", 32)
        if not path.exists():
            options = "--imatrix", matrix, "--token-embedding-type", table
            tool("llama-quantize", *options, floats, path, kind)
        tensors = gguf.GGUFReader(path).tensors
        bits = 8 * sum(int(t.n_bytes) for t in tensors) / sum(int(t.n_elements) for t in tensors)
        return path, {"bits": bits}

    @functools.cache  # noqa: B019
    def _budget(self, corpus: str) -> tuple[Budget, np.ndarray]:
        return budget_for(self.model, corpus)


def tool(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration")
    parser.add_argument("evaluation")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--model", default=HUB_NAMES["135M"])
    parser.add_argument("--kinds", action="store_true", help="also measure on code and on chat")
    args = parser.parse_args()

    runs, floats = Runs(args.model, args.calibration), jquant.load_model(args.model)
    texts = {"text": (args.evaluation, 8)}
    if args.kinds:
        texts |= {"code": ([inspect.getsource(argparse)], 4), "chat": ([chat()], 4)}
    references = {
        kind: Reference(floats, evaluation_windows(floats, text, count, 512))
        for kind, (text, count) in texts.items()
    }
    for run in args.runs:
        first, *rest = run.split(":")
        path, facts = runs.llama_cpp(*rest) if first == "llama.cpp" else runs.ours(first, *rest)
        lm = jquant.load_model(path, precision="exact")
        for kind, reference in references.items():
            found = reference.compare(lm)
            change = found.perplexity / reference.accuracy.perplexity - 1
            facts[kind] = {"kl": found.kl, "perplexity_change": change, "top1": found.top1}
        print(json.dumps({"model": args.model, "run": run, **facts}), flush=True)


if __name__ == "__main__":
    main()
