"""Checks the kernels on this machine's GPU, times them, and writes a report in Markdown.

python -m benchmarks.gpu_check [--all] [--interpret] [--output FILE]
"""

import argparse
import dataclasses
import functools
import itertools
import os
import sys
import time
import warnings
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs some memory too.

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from benchmarks import gpu_timing as timing
from benchmarks.gpu_rivals import GROUP, RIVALS
from jquant.config.config import as_config
from jquant.gpu import kernel, support
from jquant.models import weights
from jquant.models.architecture import read_architecture
from jquant.models.decoder import Decoder, slots_of
from jquant.models.language_model import LanguageModel
from jquant.models.parts import Settings
from pallas_kernels import tiles
from tests.gpu import cases

LLAMA_3_8B = dict(
    model_type="llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
TINY_MODEL = dict(vocab_size=64, hidden_size=128, intermediate_size=64, num_hidden_layers=1)


def compare(card, options):
    """Each weight meets both types. Without --all, the sizes of tile take turns."""
    names = ["nf4"] if options.interpret else cases.WEIGHTS
    row_counts = [64] if options.interpret else [1, 16, 32, 64]
    yield from header("Weight", "Activations", "Tiles", "Worst error / rounding", "Result")
    for (i, name), (j, dtype) in itertools.product(enumerate(names), enumerate(cases.DTYPES)):
        every = options.all or name == "int4"
        for rows in row_counts if every else [row_counts[(i + 2 * j) % len(row_counts)]]:
            bits = jquant.Scheme.parse(cases.WEIGHTS[name][0]).bits
            chosen = tiles.by_rule(tiles.Problem(bits, 1, rows, 4096, 4096), card)
            chosen = dataclasses.replace(chosen, splits=1 + j)
            error = attempt(cases.worst_weight, name, dtype, chosen, card)
            result = "ok" if not isinstance(error, str) and error <= 1 else "FAILED"
            yield line(name, np.dtype(dtype), dataclasses.astuple(chosen), error, result)


def time_layers(card, options, bandwidth):
    layers = {"tiny": (GROUP, 64)} if options.interpret else timing.LAYERS
    rotated_bytes = 1 if options.interpret else timing.ROTATED_BYTES
    product = functools.partial(jquant.matmul, implementation="pallas")
    if options.interpret:
        product = functools.partial(kernel.product, tiles=tiles.Tiles(8, 64, 128), card=card)
    rivals = (f"{name}, us" for name in RIVALS)
    yield from header("Layer", "Rows", "jquant, us", *rivals, "Against bfloat16", "Bandwidth")
    for name, shape in layers.items():
        w = timing.normal(*shape)
        q = jquant.quantize(w, f"int4-g{GROUP}")
        for rows in timing.ROWS[:1] if options.interpret else timing.ROWS:
            x = timing.normal(rows, shape[0])
            ours = attempt(timing.product_seconds, product, x, q, rotated_bytes)
            times = [ours, *(attempt(rival, x, w, rotated_bytes) for rival in RIVALS.values())]
            ratios = ["-", "-"]
            if all(isinstance(seconds, float) for seconds in times[:2]):
                ratios = [f"{times[1] / ours:.2f}x", f"{q.nbytes / ours / bandwidth:.0%}"]
            yield line(
                name, rows, *(t * 1e6 if isinstance(t, float) else t for t in times), *ratios
            )


def decode_model(options, bandwidth):
    """With --interpret, the model is tiny and runs in XLA."""
    model = read_architecture(LLAMA_3_8B | (TINY_MODEL if options.interpret else {}))
    floats = functools.cache(lambda shape: np.asarray(timing.normal(*shape) / 50))
    tensors = {slot.name: floats(slot.shape) for slot in slots_of(model)}
    dtype, count = np.dtype(jnp.bfloat16), 4 if options.interpret else 64
    params = weights.read_params(model, tensors, weights.plan(model, as_config("int4")), dtype)
    settings = Settings(dtype, "exact", "xla" if options.interpret else "pallas")
    lm = LanguageModel(Decoder(model, settings), params, {})
    seconds = timing.best_seconds(lambda: lm.generate_ids([[1]], count), np.asarray) / count
    read = timing.nbytes(params) - timing.nbytes(params["model"]["embed_tokens"])
    share = read / seconds / bandwidth
    return f"{1 / seconds:.1f} tokens a second, reading weights at {share:.0%} of the bandwidth."


def attempt(function, *arguments):
    """One failure must not cost the rest of a borrowed card's results."""
    try:
        return function(*arguments)
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:200]}"


def header(*names):
    return line(*names), line(*["---"] * len(names))


def line(*cells):
    texts = (f"{c:.2f}" if isinstance(c, float) else "not run" if c is None else c for c in cells)
    return "| " + " | ".join(map(str, texts)) + " |"


def report(card, options):
    start = time.perf_counter()
    bandwidth = timing.bandwidth(2**12 if options.interpret else 2**31)
    yield f"# {card.name}, jax {jax.__version__}\n"
    yield f"Bandwidth is given as a share of {bandwidth / 1e9:.0f} GB/s, that of a large sum.\n"
    yield "## Every code against float64\n"
    yield from compare(card, options)
    yield f"\n## Llama-3-8B's layers, int4 in groups of {GROUP}\n"
    yield from time_layers(card, options, bandwidth)
    yield "\n## Decoding a random model of that shape, int4 in groups of 32\n"
    yield attempt(decode_model, options, bandwidth)
    yield f"\nThe check took {time.perf_counter() - start:.0f} s."


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="compare every size of tile")
    parser.add_argument("--interpret", action="store_true", help="tiny sizes, with no GPU")
    parser.add_argument("--output", type=Path, default="build/gpu-check.md")
    options = parser.parse_args(arguments)
    if reason := support.unavailable():
        parser.error(reason)
    if not (options.interpret or support.can_run()):
        parser.error("JAX finds no GPU. Install jquant[cuda12] or [cuda13], or pass --interpret.")
    card = support.card()
    if options.interpret:
        card = card._replace(name="The interpreter (times mean nothing)", interpreted=True)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with options.output.open("w") as file, warnings.catch_warnings():
        warnings.simplefilter("error", jquant.FallbackWarning)
        for text in report(card, options):
            print(text, flush=True)
            print(text, file=file, flush=True)
    return "FAILED" in options.output.read_text()


if __name__ == "__main__":
    sys.exit(main())
