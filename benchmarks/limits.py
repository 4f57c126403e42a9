"""How time and memory grow, from an input of a usual size to ten times that.

python -m benchmarks.limits [CASE...]
"""

import json
import sys
import tempfile
import tracemalloc
from pathlib import Path

import gguf
import jax
import numpy as np
from safetensors.numpy import save_file

import jquant
from benchmarks.random_models import TINY, language_model
from jquant import QuantConfig, Scheme
from jquant.architectures.registry import read_architecture
from jquant.architectures.tensors import tensor_infos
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


def importing(folder, config, parts, count):
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"layers.{n}.up.{key}": part for n in range(count) for key, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    return lambda: dict(Checkpoint(folder))


def for_each_layer(settings, count):
    return {f"layers.{n}.up": settings for n in range(count)}


def mlx(folder, count):
    grid = np.ones((8, 1), np.float16)
    parts = dict(weight=np.zeros((8, 8), np.uint32), scales=grid, biases=grid)
    settings = dict(bits=4, group_size=64)
    config = {"quantization": settings | for_each_layer(settings, count)}
    return importing(folder, config, parts, count)


def auto_round(folder, count):
    parts = dict(qweight=np.zeros((4, 8), np.int32), qzeros=np.zeros((1, 1), np.int32))
    parts["scales"] = np.ones((1, 8), np.float16)
    block = dict(quant_method="auto-round", bits=2, group_size=32, sym=False)
    block["extra_config"] = for_each_layer({"bits": 4}, count)
    return importing(folder, {"quantization_config": block}, parts, count)


def model_optimizer(folder, count):
    parts = dict(weight=np.zeros((8, 32), jax.numpy.float8_e4m3fn), weight_scale=np.ones(1, "f4"))
    block = dict(quant_method="modelopt", quant_algo="MIXED_PRECISION")
    block["quantized_layers"] = for_each_layer({"quant_algo": "FP8"}, count)
    return importing(folder, {"quantization_config": block}, parts, count)


def layers(_, count):
    fields = TINY | dict(model_type="gpt_oss", num_hidden_layers=count, num_local_experts=32)
    return lambda: list(tensor_infos(read_architecture(fields)))


def converting(model, count):
    """Each run has a new function, of which JAX has kept no trace."""
    x, floats = np.ones((1, 32), "f4"), [np.eye(32, dtype="f4") for _ in range(count)]

    def work():
        fn, params = jquant.quantize_function(lambda *args: model(*args), floats, "int4", x)
        jax.jit(fn).lower(params, x)

    return work


def deep_function(_, count):
    def model(weights, x):
        for w in weights:
            x = x + jax.nn.relu(x @ w)
        return x

    return converting(model, count)


def wide_function(_, count):
    return converting(lambda weights, x: [x @ w for w in weights], count)


def torch_module(_, count):
    import torch

    import torch_bridge

    x, linears = torch.ones(1, 32), (torch.nn.Linear(32, 32) for _ in range(count))
    module = torch_bridge.quantize_model(torch.nn.Sequential(*linears), "int4")

    def work():
        fn, params = torch_bridge.to_function(module, x)
        jax.jit(fn).lower(params, x.numpy())

    return work


def queue(_, count):
    lm, prompts = (
        language_model(TINY, "int4", np.float32),
        [[1] * (n % 9 + 1) for n in range(count)],
    )
    return lambda: lm.generate_ids(prompts, [n % 7 + 1 for n in range(count)], max_batch=8)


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
USUAL |= {expressions: 50, mlx: 500, auto_round: 500, model_optimizer: 500, layers: 100}
USUAL |= {deep_function: 100, wide_function: 100, torch_module: 30, queue: 200}


def main():
    cases = {prepare.__name__: prepare for prepare in USUAL}
    for prepare in map(cases.__getitem__, sys.argv[1:] or cases):
        for count in USUAL[prepare], 10 * USUAL[prepare]:
            print(json.dumps({"input": prepare.__name__, **measure(prepare, count)}), flush=True)


if __name__ == "__main__":
    main()
