"""An int4 `QuantLinear` against torch's own int4 CPU kernel, in turns, on the same threads.

    python benchmarks/torch_linear.py [--rows 1] [--size 4096]

The peer is the bare op, in the float type that suits it best. "Cached" repeats one matrix;
"streamed" goes round 16, as a model does. The target is 1.5x at one row.
"""

import argparse
import copy
import itertools
from collections.abc import Callable

import torch
from torch import nn

import torch_bridge
from jquant.bench import timing
from jquant.utils import system

SECONDS_A_TURN = 0.03
Step = Callable[[], object]


def ours(layer: nn.Module, x: torch.Tensor, copies: int, precision: str) -> list[Step]:
    layers = [copy.deepcopy(layer) for _ in range(copies)]
    for each in layers:
        each.precision = precision
    return [lambda each=each: each(x) for each in layers]


def theirs(x: torch.Tensor, group: int, copies: int) -> list[Step]:
    size = x.shape[1]
    codes = torch.randint(16, (size, size), dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales = torch.rand(size // group, size, 2).to(x.dtype)
    weights = [(packed.clone(), group, scales.clone()) for _ in range(copies)]
    return [lambda w=w: torch._weight_int4pack_mm_for_cpu(x, *w) for w in weights]


def reading(nbytes: int, copies: int) -> list[Step]:
    """Only reads as many bytes as the weight has, which bounds what any kernel can do."""
    return [torch.ones(nbytes // 4).sum for _ in range(copies)]


def medians(rivals: dict[str, list[Step]], rounds: int = 11) -> dict[str, float]:
    """Seconds a step."""

    def contender(steps: list[Step]) -> timing.Contender:
        turns = itertools.cycle(steps)
        return timing.repeated(lambda: next(turns)(), SECONDS_A_TURN)

    rates = timing.race({name: contender(steps) for name, steps in rivals.items()}, rounds)
    return {name: 1 / rate for name, rate in rates.items()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--size", type=int, default=4096)
    args = parser.parse_args()
    torch.set_num_threads(system.thread_count())
    print(timing.machine())
    x = torch.randn(args.rows, args.size)
    for group in 32, 128:
        layer = nn.Linear(args.size, args.size, bias=False)
        torch_bridge.quantize_model(layer, f"int4-g{group}")
        inputs = {str(t): x.to(t) for t in (torch.bfloat16, torch.float16, torch.float32)}
        trial = medians({name: theirs(each, group, 1) for name, each in inputs.items()}, 3)
        best = min(trial, key=trial.__getitem__)
        for label, copies in ("cached", 1), ("streamed", 16):
            rivals = {name: ours(layer, x, copies, name) for name in ("exact", "fast")}
            rivals["reading"] = reading(layer.weight.nbytes, copies)
            times = medians(rivals | {best: theirs(inputs[best], group, copies)})
            peer = times.pop(best)
            ratios = (f"{name} {t * 1e6:.0f} us, {peer / t:.2f}x" for name, t in times.items())
            print(f"g{group:<4}{label:9} {best} {peer * 1e6:.0f} us; {'; '.join(ratios)}")


if __name__ == "__main__":
    main()
