"""The checkpoints that the benchmarks share, made once under build/."""

import functools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
from random_models import LLAMA_1B

import jquant
from jquant.architectures.registry import read_architecture
from jquant.architectures.tensors import tensor_infos
from jquant.array import to_plain
from jquant.checkpoint.writer import QUANTIZATION_CONFIG, write_checkpoint
from jquant.interop.gguf.writer import export

FOLDER = Path(__file__).parents[1] / "build" / "benchmarks"
HUB_NAMES = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
NAMES = [*HUB_NAMES, "1B"]
# A mixture of experts, which is run only when it is named.
HUB_NAMES["granite"] = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Makes a program end its output with its peak of memory, in KiB, without importing jquant.
# `ru_maxrss` would count the memory that the parent had when it forked.
PRINT_PEAK = """
import atexit, re
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print("", re.search(r"VmHWM:\\s*(\\d+)", status())[1]))
"""


def packed(name: str, scheme: str) -> Path:
    """The model with every matrix in one scheme, the head included. "1B" has random weights."""
    path = FOLDER / f"{name}-{scheme}"
    if not path.exists() and name in HUB_NAMES:
        rule = {"match": "*", "scheme": scheme, "method": "minmax"}
        jquant.load_model(HUB_NAMES[name], {"rules": [rule]}).save(path)
    if not path.exists():
        _write_random(path, scheme)
    return path


def gguf(name: str, scheme: str) -> Path:
    """The same codes and scales, for llama.cpp."""
    path = FOLDER / f"{name}-{scheme}.gguf"
    if not path.exists():
        export(str(packed(name, scheme)), path, None)
    return path


def _write_random(path: Path, scheme: str) -> None:
    @functools.cache
    def tensor(shape: tuple[int, ...]) -> object:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        w = np.random.default_rng(0).random(shape, np.float32) * 0.06 - 0.03
        return to_plain(
            jquant.quantize(w.astype(ml_dtypes.bfloat16), scheme, axis=-1, method="minmax")
        )

    tensors = (
        (info.name, tensor(info.shape)) for info in tensor_infos(read_architecture(LLAMA_1B))
    )
    config = json.dumps(LLAMA_1B | {"quantization_config": QUANTIZATION_CONFIG})
    write_checkpoint(path, tensors, files={"config.json": config.encode()})
