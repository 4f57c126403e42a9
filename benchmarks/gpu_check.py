"""Checks the kernels on this machine's GPU, times them, and writes a report in Markdown.

python -m benchmarks.gpu_check [--only model decode] [--model FOLDER] [--deadline SECONDS]

The most telling checks start first, and each result is written as it comes.
"""

import argparse
import contextlib
import functools
import itertools
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the card.
os.environ["XLA_FLAGS"] = (
    f"{os.getenv('XLA_FLAGS', '')} --xla_enable_command_buffers_during_profiling"
)

import jax
import numpy as np

import jquant
from benchmarks import gpu_jobs, gpu_models, gpu_rivals, random_models
from benchmarks import gpu_timing as timing
from jquant.array.ops.gpu import support
from jquant.array.ops.grouped import grouped_matmul
from jquant.array.ops.matmul import matmul_each
from pallas_kernels import tiles
from tests.gpu import cases, interpreter

Check = tuple[str, Callable[[], str]]


def model(options: argparse.Namespace) -> Iterator[Check]:
    count = 2 if options.interpret else 32
    for folder in [options.model] if options.interpret else dict.fromkeys([options.model, None]):
        for dtype in [None] if options.interpret else [None, "float32"]:
            name = f"{folder.name if folder else 'a tiny Llama'}, {dtype or 'bfloat16'}"
            yield name, functools.partial(gpu_models.compare, folder, dtype, count)


def decode(options: argparse.Namespace) -> Iterator[Check]:
    if options.interpret:
        yield "a tiny Llama", functools.partial(gpu_models.speed, random_models.TINY, 1, 1, 2**12)
        return
    for batch in 1, 8:
        run = functools.partial(gpu_models.speed, random_models.LLAMA_3_8B, batch, 7, 2**31)
        yield f"Llama-3-8B's shape at int4, a batch of {batch}", run


def correctness(options: argparse.Namespace) -> Iterator[Check]:
    """Each weight meets both types and both kernels. Without --all, they take turns."""
    for name in list(cases.WHOLE)[-1:] if options.interpret else cases.WHOLE:
        yield name, functools.partial(_within_rounding, cases.WHOLE[name])
    names = ["nf4"] if options.interpret else cases.WEIGHTS
    reach = dict(rows=8, steps=1) if options.interpret else dict(rows=512, steps=6)
    for (i, name), (j, dtype) in itertools.product(enumerate(names), enumerate(cases.DTYPES)):
        turns = [(1, 64), (16, 512)][i % 2]
        for rows in timing.ROWS if options.all else [turns[(i // 2 + j) % 2]]:
            run = functools.partial(_every_code, name, dtype, rows, reach)
            yield f"{name}, {np.dtype(dtype)}, the kernel for {rows} rows", run


def products(options: argparse.Namespace) -> Iterator[Check]:
    if options.interpret:
        yield "tiny", functools.partial(_race, timing.Layer(128, (16, 16)), 1, ["int4"], 1)
        return
    for rows, (name, layer) in itertools.product(timing.ROWS, timing.LAYERS.items()):
        formats = ["int4", "nf4", "fp4"] if rows <= 16 or options.all else ["int4"]
        run = functools.partial(_race, layer, rows, formats, timing.ROTATED_BYTES)
        yield f"{name}, {rows} rows", run


def experts(options: argparse.Namespace) -> Iterator[Check]:
    if options.interpret:
        yield "tiny", functools.partial(_race_experts, (2, 128, 16), 2, 1)
        return
    for tokens in 16, 512:
        run = functools.partial(_race_experts, (128, 2048, 768), 8 * tokens, timing.ROTATED_BYTES)
        yield f"8 of 128 experts of 2048 x 768, {tokens} tokens", run


PARTS = {part.__name__: part for part in (model, decode, correctness, products, experts)}


def _every_code(name: str, dtype: Any, rows: int, reach: dict[str, int]) -> str:
    bits = jquant.Scheme.parse(cases.WEIGHTS[name][0]).bits
    sizes = tiles.choose(tiles.Problem(bits, 1, rows, 4096, 4096), support.card())
    sizes = sizes or tiles.by_rule(tiles.Problem(bits, 1, rows, 4096, 4096), support.card())
    return _within_rounding(lambda card: cases.worst_weight(name, dtype, sizes, card, **reach))


def _within_rounding(worst: Callable[[tiles.Card], float]) -> str:
    with gpu_jobs.card(alone=False):
        error = worst(support.card())
    found = f"the worst error is {error:.2f} of what rounding allows"
    if not error <= 1:
        raise ValueError(found)
    return found


def _race(layer: timing.Layer, rows: int, formats: Sequence[str], rotated_bytes: int) -> str:
    x = random_models.floats(rows, layer.inputs)
    product = functools.partial(matmul_each, implementation="pallas", precision="exact")
    with gpu_jobs.card(alone=False):
        programs = {"XLA bfloat16": gpu_rivals.in_xla(x, layer, rotated_bytes)}
        for format in formats:
            scheme = f"{format}-g{gpu_rivals.GROUP}"
            weights = [random_models.packed(scheme, layer.inputs, size) for size in layer.outputs]
            programs[format] = timing.Rotation(product, x, weights, rotated_bytes)
        timers = {name: program.start()[0] for name, program in programs.items()}
        timers |= gpu_rivals.in_torch(rows, layer, rotated_bytes)
    return _timed(timers, rotated_bytes)


def _race_experts(shape: tuple[int, int, int], rows: int, rotated_bytes: int) -> str:
    count, inputs, outputs = shape
    sizes = np.random.default_rng(0).multinomial(rows, np.full(count, 1 / count))
    x, one = random_models.floats(rows, inputs), random_models.packed("int4", inputs, outputs)
    contenders = {
        "XLA bfloat16": (jax.lax.ragged_dot, random_models.floats(*shape)),
        "int4": (grouped_matmul, jax.tree.map(lambda part: np.stack([part] * count), one)),
    }

    def timer(product: Callable[..., jax.Array], weight: Any) -> timing.Timer:
        def products(x: jax.Array, operands: Sequence[Any]) -> list[jax.Array]:
            return [product(x, *operands)]

        return timing.Rotation(products, x, [weight, sizes], rotated_bytes).start()[0]

    with gpu_jobs.card(alone=False):
        timers = {name: timer(*contender) for name, contender in contenders.items()}
    return _timed(timers, rotated_bytes)


def _timed(timers: dict[str, timing.Timer], rotated_bytes: int) -> str:
    with gpu_jobs.card(alone=True):
        times = timing.race(timers, rounds=5 if rotated_bytes > 1 else 1)
    dense = min(seconds for name, seconds in times.items() if "bfloat16" in name)
    return ", ".join(f"{name} {t * 1e6:.1f} us ({dense / t:.2f}x)" for name, t in times.items())


def _strictly(check: Callable[[], str], interpret: bool) -> str:
    """In a worker. A product that falls back to XLA fails its check."""
    with (
        warnings.catch_warnings(),
        interpreter.as_a_card() if interpret else contextlib.nullcontext(),
    ):
        warnings.simplefilter("error", jquant.FallbackWarning)
        warnings.filterwarnings("ignore", ".*CPU kernels")
        return check()


def report(options: argparse.Namespace) -> Iterator[str]:
    start, parts = time.monotonic(), [name for name in PARTS if name in options.only]
    # A hundred tokens would take the interpreter minutes, so XLA stands in for it there. It does
    # for the race of experts too, whose kernel `correctness` has.
    interpreted = set(parts) - {"decode", "experts"} if options.interpret else set()
    jobs = [
        gpu_jobs.Job(part, name, functools.partial(_strictly, check, part in interpreted))
        for part in parts
        for name, check in PARTS[part](options)
    ]
    card = "The interpreter (times mean nothing)" if options.interpret else support.card().name
    yield f"# {card}, jax {jax.__version__}\n\n| Part | Check | Result |\n| --- | --- | --- |"
    left = {(job.part, job.name) for job in jobs}
    for job, result in gpu_jobs.results(jobs, options.workers, options.deadline):
        left.remove((job.part, job.name))
        text = f"FAILED: {result.message}" if isinstance(result, gpu_jobs.Failure) else result
        yield f"| {job.part} | {job.name} | {text} |"
    for part, name in sorted(left):
        yield f"| {part} | {name} | not run by the deadline |"
    seconds = time.monotonic() - start
    yield f"\n{len(jobs) - len(left)} of {len(jobs)} checks ran, in {seconds:.0f} s."


def main(arguments: Sequence[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="a packed language model")
    parser.add_argument("--all", action="store_true", help="cross every weight with every size")
    parser.add_argument("--interpret", action="store_true", help="tiny sizes, with no GPU")
    parser.add_argument("--output", type=Path, default="build/gpu-check.md")
    gpu_jobs.add_options(parser)
    options = parser.parse_args(arguments)
    if reason := support.unavailable():
        parser.error(reason)
    if not (options.interpret or support.can_run()):
        parser.error("JAX finds no GPU. Install jquant[cuda12] or [cuda13], or pass --interpret.")
    if options.model and not (options.model / "config.json").is_file():
        parser.error(f"{options.model} has no config.json. Make a model with `jquant quantize`.")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with options.output.open("w") as file:
        for text in report(options):
            print(text, flush=True)
            print(text, file=file, flush=True)
    return any(mark in options.output.read_text() for mark in ("| FAILED", "| not run"))


if __name__ == "__main__":
    sys.exit(main())
