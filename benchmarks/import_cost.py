"""The time and the memory that `jquant.load` takes for foreign files of random 4096 x 4096 layers.

    python benchmarks/import_cost.py --formats gptq Q4_K --layers 2 8

The targets: seconds a gigabyte that do not grow with the file, and at most 2 in "extra": the
peak of resident memory beyond the loaded arrays, in units of one layer. It is taken in a
fresh process, and needs Linux. Files come from the page cache.
"""

import argparse
import json
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import gguf
import jax
import numpy as np
from safetensors.numpy import save_file

import jquant
from jquant.bench.timing import machine, race, repeated

SIDE, GROUP = 4096, 128
RANDOM = np.random.default_rng(0)
GGUF_TYPES = ["Q4_0", "Q4_K", "Q5_0", "Q6_K", "Q8_0"]
METHODS = ["gptq", "gptq-act-order", "awq", "nf4", "compressed-tensors"]


def layer(method: str) -> tuple[dict[str, np.ndarray], dict]:
    """One layer's tensors, and the `quantization_config`."""
    words = RANDOM.integers(2**31, size=(SIDE, SIDE // 8), dtype=np.int32)
    scales = np.ones((SIDE // GROUP, SIDE), np.float16)
    if method == "nf4":
        state = json.dumps(dict(blocksize=64, shape=[SIDE, SIDE])).encode()
        return {
            "weight": words.view(np.uint8).reshape(-1, 1),
            "weight.absmax": np.ones(SIDE * SIDE // 64, np.float32),
            "weight.quant_map": jquant.FORMATS["nf4"].table,
            "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state, np.uint8),
        }, dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    if method == "compressed-tensors":
        group = dict(targets=["Linear"], weights=dict(num_bits=4, group_size=GROUP))
        shape = np.array([SIDE, SIDE])
        parts = dict(weight_packed=words, weight_scale=scales.T.copy(), weight_shape=shape)
        return parts, dict(quant_method=method, format="pack-quantized", config_groups={"": group})
    parts = dict(qweight=words, qzeros=words[: SIDE // GROUP], scales=scales)
    if method != "awq":
        order = RANDOM.permutation(SIDE) if method.endswith("order") else np.arange(SIDE)
        parts |= dict(qweight=words.reshape(-1, SIDE), g_idx=order.astype(np.int32) // GROUP)
    return parts, dict(quant_method=method.partition("-")[0], bits=4, group_size=GROUP)


def write(folder: Path, name: str, layers: int) -> Path:
    if name in METHODS:
        parts, settings = layer(name)
        tensors = {f"{n}.{key}": part for n in range(layers) for key, part in parts.items()}
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
        return folder / "model.safetensors"
    kind = gguf.GGMLQuantizationType[name]
    shape = gguf.quant_shape_to_byte_shape((SIDE, SIDE), kind)
    data = RANDOM.integers(64, size=shape, dtype=np.uint8)  # Any two such bytes are a finite scale.
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_block_count(layers)
    writer.add_embedding_length(SIDE)
    writer.add_feed_forward_length(SIDE)
    writer.add_head_count(1)
    for number in range(layers):
        writer.add_tensor(f"blk.{number}.ffn_down.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def extra_memory(path: Path) -> float:
    load = jquant.load
    jax.device_put(np.zeros(1)).block_until_ready()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    sizes = [q.nbytes for q in jax.block_until_ready(load(path)).values()]
    return (resident("VmHWM") - before - sum(sizes)) / max(sizes)


def seconds(path: Path) -> dict[str, float]:
    """llama.cpp's Python package decodes a GGUF file to float32."""
    contenders = {
        "jquant": lambda: jax.block_until_ready(jquant.load(path)),
        "read": path.read_bytes,
    }
    if path.suffix == ".gguf":
        tensors = gguf.GGUFReader(path).tensors
        contenders["gguf"] = lambda: [gguf.dequantize(t.data, t.tensor_type).size for t in tensors]
    rates = race({name: repeated(run) for name, run in contenders.items()}, 3)
    return {name: 1 / rate for name, rate in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--formats", nargs="+", choices=METHODS + GGUF_TYPES, default=METHODS + GGUF_TYPES
    )
    parser.add_argument("--layers", nargs="+", type=int, default=[2, 8])
    args = parser.parse_args()
    print(machine())
    for name in args.formats:
        for layers in args.layers:
            with tempfile.TemporaryDirectory() as folder:
                path = write(Path(folder), name, layers)
                with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                    extra = fresh.submit(extra_memory, path).result()
                size = path.stat().st_size / 1e9
                times = ", ".join(f"{key} {s / size:.2f}" for key, s in seconds(path).items())
                print(f"{name}, {size * 1e3:.0f} MB: s/GB {times}; extra {extra:.2f}", flush=True)


if __name__ == "__main__":
    main()
