"""Real torch models at int4 in JAX, by `to_function`, beside torch's float32 and torchao.

    python benchmarks/torch_function.py [MODEL ...]

Each runs one forward pass for a batch of one. The exit status is 1 if one is under 2x float32.
It needs `torchao` beside the test group.
"""

import argparse
import copy
import json
import sys
from typing import Any

import jax
import torch
import transformers

import torch_bridge
from jquant.bench import timing

ROUNDS, SECONDS_A_TURN, TARGET = 9, 0.2, 2


def ids(length: int) -> torch.Tensor:
    return torch.arange(100, 100 + length)[None]


MODELS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", dict(input_ids=ids(16))),
    "flan-t5": ("google/flan-t5-small", dict(input_ids=ids(16), decoder_input_ids=ids(1))),
    "Whisper": (
        "openai/whisper-tiny",
        dict(input_features=torch.randn(1, 80, 3000), decoder_input_ids=ids(4)),
    ),
}


def in_torch(model: Any, inputs: dict[str, torch.Tensor]) -> timing.Contender:
    given = {k: x.to(model.dtype) if x.is_floating_point() else x for k, x in inputs.items()}
    call = torch.inference_mode()(lambda: model(**given, use_cache=False))
    return timing.repeated(call, SECONDS_A_TURN)


def in_jax(name: str, precision: str, inputs: dict[str, torch.Tensor]) -> timing.Contender:
    model = torch_bridge.load_model(name, "int4", precision=precision)
    fn, params = torch_bridge.to_function(model, **inputs)
    arrays = {key: jax.numpy.asarray(x.numpy()) for key, x in inputs.items()}
    compiled = jax.jit(fn).lower(params, **arrays).compile()
    return timing.repeated(
        lambda: jax.block_until_ready(compiled(params, **arrays)), SECONDS_A_TURN
    )


def with_torchao(model: Any) -> Any:
    """Its int4 kernel for CPUs, which is only fast in bfloat16. It refuses some shapes."""
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import quantize_

    def fits(layer: torch.nn.Module, name: str) -> bool:
        return isinstance(layer, torch.nn.Linear) and layer.out_features % 16 == 0

    quantize_(model, PrototypeInt4WeightOnlyConfig(group_size=32), fits)
    return model


def measure(name: str, inputs: dict[str, torch.Tensor]) -> dict[str, float]:
    config = transformers.AutoConfig.from_pretrained(name)
    floats = getattr(transformers, config.architectures[0]).from_pretrained(name).float()
    contenders = {
        "float32": in_torch(floats, inputs),
        "jquant fast": in_jax(name, "fast", inputs),
        "jquant exact": in_jax(name, "exact", inputs),
        "torchao": in_torch(with_torchao(copy.deepcopy(floats).bfloat16()), inputs),
    }
    return timing.race(contenders, ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; by default all")
    print(json.dumps({"machine": timing.machine(), "torch": torch.__version__}))
    gains = []
    for model in parser.parse_args().models or MODELS:
        rates = measure(*MODELS[model])
        speeds = {name: round(rate / rates["float32"], 2) for name, rate in rates.items()}
        line = {"model": model, "float32 ms": round(1000 / rates["float32"], 1), "speed": speeds}
        print(json.dumps(line), flush=True)
        gains.append(speeds["jquant fast"])
    sys.exit(min(gains) < TARGET)


if __name__ == "__main__":
    main()
