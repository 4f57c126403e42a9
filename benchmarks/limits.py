"""How the time and the memory of reading grow, from an input of a usual size to ten times that."""

import json
import tempfile
import tracemalloc
from pathlib import Path

import gguf
import numpy as np

from jquant import QuantConfig, Scheme
from jquant.bench import timing
from jquant.checkpoint.reader import Checkpoint
from jquant.checkpoint.verify import verify
from jquant.checkpoint.writer import write_checkpoint
from jquant.config.assign import Layer, assign
from jquant.formats.plain import PlainTensor


def packed_folder(folder, count):
    parts = {"codes": np.zeros((1, 16), np.uint8), "scale": np.ones((1, 1), np.float32)}
    tensor = PlainTensor(Scheme.parse("int4"), (1, 32), parts)
    write_checkpoint(folder, ((f"layers.{n}.up.weight", tensor) for n in range(count)))


def opening(folder, count):
    packed_folder(folder, count)
    return lambda: dict(Checkpoint(folder))


def verifying(folder, count):
    packed_folder(folder, count)
    return lambda: verify(folder)


def vocabulary(folder, count):
    writer = gguf.GGUFWriter(folder / "m.gguf", "none")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"{n:x}" for n in range(count)])
    writer.add_token_scores([-float(n) for n in range(count)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return lambda: Checkpoint(folder).files()


def applying(folder, config, count):
    (folder / "config.json").write_text(json.dumps(config))
    layers = [Layer(f"model.layers.{n}.up", "linear") for n in range(count)]
    return lambda: assign(QuantConfig.from_file(folder), layers)


def named_rules(folder, count):
    rules = [{"match": f"model.layers.{n}.up", "scheme": "int4"} for n in range(count)]
    return applying(folder, {"rules": rules}, count)


def globs(folder, count):
    """On 500 layers."""
    rules = [{"match": f"*.layers.{n}.*", "scheme": "int4"} for n in range(count)]
    return applying(folder, {"rules": rules}, 500)


def expressions(folder, count):
    """On 500 layers."""
    patterns = [rf".*layers\.{n}\..*" for n in range(count)]
    return applying(folder, {"weight_quantize_algo": {"nf4": patterns}}, 500)


def measure(prepare, count):
    with tempfile.TemporaryDirectory() as folder:
        work = prepare(Path(folder), count)
        seconds = 1 / timing.race({"work": timing.repeated(work)}, 3)["work"]
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return {"count": count, "seconds": round(seconds, 4), "megabytes": round(peak / 1e6, 2)}


USUAL = {opening: 500, verifying: 500, vocabulary: 32_000, named_rules: 500, globs: 50}
USUAL[expressions] = 50


def main():
    for prepare, usual in USUAL.items():
        for count in usual, 10 * usual:
            print(json.dumps({"input": prepare.__name__, **measure(prepare, count)}), flush=True)


if __name__ == "__main__":
    main()
