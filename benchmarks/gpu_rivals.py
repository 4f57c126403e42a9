"""What the kernels are timed against. Each gives the seconds of one product, or None."""

import jax.numpy as jnp

from benchmarks.gpu_timing import best_seconds, copies, product_seconds

GROUP = 128


def dense(x, w, rotated_bytes):
    return product_seconds(jnp.matmul, x, w, rotated_bytes)


def xla_per_channel(x, w, rotated_bytes):
    """int4 with one scale an output, applied after the product. XLA fuses the cast into it."""

    def product(x, weight):
        codes, scale = weight
        return x @ codes.astype(x.dtype) * scale

    return product_seconds(product, x, (w.astype(jnp.int4), w[0]), rotated_bytes)


def xla_grouped(x, w, rotated_bytes):
    """int4 in groups, as a broadcast product and a sum. XLA fuses it, without tensor cores."""

    def product(x, weight):
        codes, scale = weight
        terms = x.reshape(len(x), -1, GROUP, 1) * (codes.astype(x.dtype) * scale)
        return terms.sum((1, 2), dtype=jnp.float32).astype(x.dtype)

    groups = w.reshape(-1, GROUP, w.shape[1])
    return product_seconds(product, x, (groups.astype(jnp.int4), groups[:, :1]), rotated_bytes)


def torch_int4(x, w, rotated_bytes):
    """torch's own kernel, in groups, replayed from a CUDA graph."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    (inputs, outputs), floats = w.shape, dict(dtype=torch.bfloat16, device="cuda")
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    grids = torch.randn(inputs // GROUP, outputs, 2, **floats)
    count = copies(packed.nbytes + grids.nbytes, rotated_bytes)
    calls = [
        (torch.randn(x.shape, **floats), packed.clone(), GROUP, grids.clone()) for _ in range(count)
    ]
    torch._weight_int4pack_mm(*calls[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            torch._weight_int4pack_mm(*call)
    return best_seconds(graph.replay, lambda _: torch.cuda.synchronize()) / count


RIVALS = {
    "bfloat16": dense,
    "XLA per channel": xla_per_channel,
    "XLA grouped": xla_grouped,
    "torch int4": torch_int4,
}
