"""One 4096 x 4096 product against float XLA, other libraries and the time to read it.

    python benchmarks/products.py --schemes int4 --rows 1

Every contender rotates through 256 MiB of weights. Each result is a line of JSON, in
milliseconds a product. torch's int4 kernel is the one that torchao calls on a CPU.
"""

import argparse
import copy
import functools
import json
from collections.abc import Callable
from typing import Any

import bitsandbytes
import jax.numpy as jnp
import qwix
import torch

import jquant
from jquant.bench import products, timing
from jquant.cpu.library import thread_count


def torch_entrant(product: Callable, weight: Any, nbytes: int, size: int) -> products.Entrant:
    """bfloat16 activations are the fastest for torch's kernels."""
    weights = [copy.deepcopy(weight) for _ in range(products.copies_needed(nbytes))]

    def contender(rows: int) -> timing.Contender:
        x = torch.randn(rows, size, dtype=torch.bfloat16)
        return products.rotating(functools.partial(product, x), weights, rows)

    return contender


def peers(scheme: str, size: int) -> dict[str, products.Entrant]:
    if scheme == "nf4":
        options = dict(compute_dtype=torch.bfloat16, compress_statistics=False, quant_type="nf4")
        layer = bitsandbytes.nn.Linear4bit(size, size, bias=False, **options).to("cpu").eval()
        return {"bitsandbytes": torch_entrant(lambda x, f: f(x), layer, size * size // 2, size)}
    if scheme not in ("int4", "int8"):
        return {}
    if scheme == "int4":
        codes = torch.randint(0, 16, (size, size), dtype=torch.int32)
        weight = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        scales = torch.rand(size // 32, size, 2, dtype=torch.bfloat16)
        product = lambda x, w: torch._weight_int4pack_mm_for_cpu(x, w, 32, scales)  # noqa: E731
    else:
        weight = torch.randint(-127, 128, (size, size), dtype=torch.int8)
        scales = torch.rand(size, dtype=torch.bfloat16)
        product = lambda x, w: torch._weight_int8pack_mm(x, w, scales)  # noqa: E731
    # One scale a channel, Qwix's fastest, where jquant has one for each group of 32.
    theirs = products.copies(
        qwix.quantize(products.random_weight(size), scheme, channelwise_axes=[1])
    )
    return {
        "torch": torch_entrant(product, weight, weight.nbytes, size),
        "Qwix": products.jax_entrant(qwix.dot, theirs, size, jnp.float32),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=list(jquant.FORMATS))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 16, 64, 512])
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    torch.set_num_threads(thread_count())
    torch.set_grad_enabled(False)
    floats, reader = products.float_entrants(args.size), timing.memory_reader()
    for scheme in args.schemes:
        ours, nbytes = products.packed_entrants(scheme, args.size)
        entrants = ours | floats | peers(scheme, args.size)
        for rows in args.rows:
            times = products.milliseconds(entrants, rows, reader, nbytes, args.rounds)
            result = {"scheme": scheme, "rows": rows, "bytes": nbytes, "machine": timing.machine()}
            print(json.dumps(result | {k: round(v, 3) for k, v in times.items()}), flush=True)


if __name__ == "__main__":
    main()
