"""What the kernels are timed against. Each gets joined weights as one matrix, its best case."""

from collections.abc import Callable
from typing import Any

from benchmarks import random_models
from benchmarks.gpu_timing import Layer, Rotation, Timer, copies, timer

GROUP = 128
_REPLAYS = 8


def in_xla(x: Any, layer: Layer, rotated_bytes: int) -> Rotation:
    w = random_models.floats(layer.inputs, sum(layer.outputs))
    return Rotation(lambda x, weights: [x @ weights[0]], x, [w], rotated_bytes)


def in_torch(rows: int, layer: Layer, rotated_bytes: int) -> dict[str, Timer]:
    """cuBLAS in bfloat16, and torch's own int4 kernel, if torch has the card too."""
    try:
        import torch
    except ImportError:
        return {}
    if not torch.cuda.is_available():
        return {}
    inputs, outputs, floats = (
        layer.inputs,
        sum(layer.outputs),
        dict(dtype=torch.bfloat16, device="cuda"),
    )
    x = torch.randn(rows, inputs, **floats)

    def replayed(product: Callable, *weight: Any) -> Timer:
        count = copies(sum(part.nbytes for part in weight), rotated_bytes)
        calls = [(x, *(part.clone() for part in weight)) for _ in range(count)]
        product(*calls[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for call in calls:
                product(*call)

        def work(rounds: int, keep: Any = calls) -> None:
            for _ in range(_REPLAYS * rounds):
                graph.replay()
            torch.cuda.synchronize()

        return timer(work, _REPLAYS * count)

    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
    int4 = (
        torch._convert_weight_to_int4pack(codes, 8),
        torch.randn(inputs // GROUP, outputs, 2, **floats),
    )
    return {
        "torch bfloat16": replayed(
            torch.nn.functional.linear, torch.randn(outputs, inputs, **floats)
        ),
        "torch int4": replayed(lambda x, w, s: torch._weight_int4pack_mm(x, w, GROUP, s), *int4),
    }
