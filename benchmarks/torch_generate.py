"""Greedy decoding with transformers' `generate`: a quantized model against its float self.

    python benchmarks/torch_generate.py [MODEL] [--quant int4]

The peer is the faster of float32 and bfloat16. All run in turns, without `torch.compile`.
"""

import argparse

import torch
import transformers

import torch_bridge
from jquant.bench import timing
from jquant.utils import system

TOKENS = 24


def contender(model: transformers.PreTrainedModel) -> timing.Contender:
    ids, options = torch.tensor([[1, 50, 35]]), dict(min_new_tokens=TOKENS, do_sample=False)
    return lambda: model.generate(ids, max_new_tokens=TOKENS, **options).numel() - ids.numel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant", default="int4")
    args = parser.parse_args()
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = {dtype: load(args.model, dtype=dtype) for dtype in ("float32", "bfloat16")}
    models[args.quant] = torch_bridge.load_model(args.model, args.quant)
    speeds = timing.race({name: contender(model) for name, model in models.items()}, 5)
    peer = max(speeds["float32"], speeds["bfloat16"])
    print(f"threads: torch {torch.get_num_threads()}, jquant {system.thread_count()}")
    for name, value in speeds.items():
        print(f"{name:9} {value:5.1f} tokens/s  {value / peer:.2f}x")


if __name__ == "__main__":
    main()
