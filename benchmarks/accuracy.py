"""Accuracy for its size: jquant's by each method, llama.cpp's and AutoRound's.

    python benchmarks/accuracy.py CALIBRATION_TEXT EVALUATION_TEXT RUN... [OPTIONS]

Each run prints a line of JSON, and keeps its model under build/. A run is one of:

    jquant:SIZE:DATA            A scheme, or bits a weight; and none, quick, self or text.
    llama.cpp:TYPE:TABLE        With an importance matrix. It needs llama.cpp's tools on the PATH.
    auto-round:BITS:STEPS:TABLE In groups of 32. It needs the package auto-round.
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
from jquant.architectures.tensors import tensor_infos
from jquant.bench import generation, timing
from jquant.bench.accuracy import Reference, bits_per_weight, evaluation_windows
from jquant.checkpoint.gguf.blocks import BLOCK_TYPES
from jquant.interop.gguf.writer import export
from jquant.models.calibration.mixed_precision import Budget, budget_for
from jquant.models.calibration.texts import spread, text_windows

ROUNDS = 15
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

    def jquant(self, size: str, data: str) -> tuple[Path, dict]:
        path, times = self.folder / f"{size}-{data}", {}
        if not path.exists():
            start, corpus = time.monotonic(), {"none": None, "text": self.text}.get(data, data)
            if size[0].isdigit():
                lm = self._budget(corpus).fitted(float(size))
            else:
                lm = jquant.load_model(self.model, size, calibrate=corpus)
            lm.save(path)
            times["seconds"] = round(time.monotonic() - start)  # Sizes share their measuring.
        return path, {"bits": bits_per_weight(jquant.load_model(path)), **times}

    def auto_round(self, bits: str, steps: str, table: str) -> tuple[Path, dict]:
        """It leaves tables in float, so jquant's `quick` packs them."""
        path, times = self.folder / f"auto-round-{bits}-{steps}", {}
        if not path.exists():
            start, floats = time.monotonic(), jquant.load_model(self.model)
            windows = spread(text_windows(self.text, floats._tokenizer, 512), 32)
            tune_auto_round(self.model, windows, int(bits), int(steps), path)
            times["seconds"] = round(time.monotonic() - start)
        model = jquant.load_model(path)._model
        tables = [info.layer for info in tensor_infos(model) if info.kind == "embedding"]
        rules = [{"match": name, "scheme": table, "double_quant": 256} for name in tables]
        whole = path.with_name(f"{path.name}-{table}")
        (lm := jquant.load_model(path, {"rules": rules}, calibrate="quick")).save(whole)
        return whole, {"bits": bits_per_weight(lm), **times}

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
        return decoded(path, tensors), {"bits": bits}

    @functools.cache  # noqa: B019
    def _budget(self, corpus: str) -> Budget:
        return budget_for(self.model, corpus)


def decoded(path: Path, tensors: list[gguf.ReaderTensor]) -> Path:
    """A float32 copy, by llama.cpp itself, if the file has types that jquant does not read."""
    if all(t.tensor_type in BLOCK_TYPES or t.tensor_type.name[0] in "FB" for t in tensors):
        return path
    tool("llama-quantize", "--allow-requantize", path, copy := path.with_name("copy.gguf"), "F32")
    return copy


def tune_auto_round(name: str, windows: np.ndarray, bits: int, steps: int, path: Path) -> None:
    import auto_round
    import torch

    data = [torch.tensor(ids[None]).long() for ids in windows]
    sizes = dict(nsamples=len(data), seqlen=windows.shape[1], batch_size=2, iters=steps)
    # Its own recipe for few steps has this rate. Otherwise it is one over the steps.
    sizes |= {"lr": 5e-3} if steps < 200 else {}
    tuner = auto_round.AutoRound(name, bits=bits, group_size=32, dataset=data, **sizes)
    tuner.quantize_and_save(draft := path.with_name("draft"), format="auto_round")
    next(draft.rglob("config.json")).parent.rename(path)


def tool(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration")
    parser.add_argument("evaluation")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--model", default=HUB_NAMES["135M"])
    parser.add_argument("--kinds", action="store_true", help="also measure on code and on chat")
    parser.add_argument("--speed", action="store_true", help="then race the runs at decoding")
    args = parser.parse_args()

    runs, floats = Runs(args.model, args.calibration), jquant.load_model(args.model)
    texts = {"text": (args.evaluation, 8)}
    if args.kinds:
        texts |= {"code": ([inspect.getsource(argparse)], 4), "chat": ([chat()], 4)}
    references = {
        kind: Reference(floats, evaluation_windows(floats, text, count, 512))
        for kind, (text, count) in texts.items()
    }
    racers = {}
    for run in args.runs:
        first, *rest = run.split(":")
        path, facts = getattr(runs, re.sub("[.-]", "_", first))(*rest)
        lm = jquant.load_model(path, precision="exact")
        for kind, reference in references.items():
            found = reference.compare(lm)
            change = found.perplexity / reference.accuracy.perplexity - 1
            facts[kind] = {"kl": found.kl, "perplexity_change": change, "top1": found.top1}
        print(json.dumps({"model": args.model, "run": run, **facts}), flush=True)
        if args.speed:
            racers[run] = generation.decode(jquant.load_model(path), 1, 128, ROUNDS)
    if racers:
        print(json.dumps({"machine": timing.machine(), "tokens/s": timing.race(racers, ROUNDS)}))


if __name__ == "__main__":
    main()
