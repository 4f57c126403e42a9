"""Times the likely sizes of tile on this machine's GPU, and writes the best to the card's table.

python -m benchmarks.gpu_tune [--scheme int4] [--layer 4096 14336] [--rows 1 16] [--deadline 600]
"""

import argparse
import collections
import functools
import itertools
import math
import os
from collections.abc import Iterator

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the card.

import jax
import numpy as np

import jquant
from benchmarks import gpu_jobs, random_models
from benchmarks import gpu_timing as timing
from jquant.array.ops.gpu import kernel, support
from pallas_kernels import tiles
from pallas_kernels.tiles import Card, Problem, Strips, Tiles

Sizes = Strips | Tiles | None


def candidates(problem: Problem, card: Card) -> list[Sizes]:
    """The rule's choice comes first. None is the dense product."""
    rule = tiles.by_rule(problem, card)
    others = (
        _strips(problem, card, rule) if isinstance(rule, Strips) else _tiles(problem, card, rule)
    )
    return list(dict.fromkeys([rule, *others]))


def _strips(problem: Problem, card: Card, rule: Strips) -> Iterator[Sizes]:
    for outputs, warps, stages in itertools.product((16, 32, 64), (4, 8, 16), (0, 2, 3)):
        steps = -(-problem.inputs // (128 * warps))
        sizes = Strips(rule.rows, outputs, warps, min(stages, steps))
        count, ruled = tiles.blocks(problem, sizes), tiles.blocks(problem, rule) * rule.warps
        if (
            count >= min(0.7 * card.cores, ruled / rule.warps)
            and ruled / 2 <= count * warps <= 2 * ruled
        ):
            yield sizes


def _tiles(problem: Problem, card: Card, rule: Tiles) -> Iterator[Sizes]:
    shapes = [(64, 2), (128, 2), (128, 1)] if card.has_copy_engine else [(64, 1), (128, 1)]
    heights = [
        rows
        for rows in Tiles.CHOICES["rows"]
        if min(rule.rows, 128) <= rows <= max(problem.rows, rule.rows)
    ]
    for rows, (outputs, warpgroups), splits, ahead in itertools.product(
        heights, shapes, Tiles.CHOICES["splits"], (0, 2)
    ):
        sizes = Tiles(rows, outputs, warpgroups, splits, 3, ahead)
        share = tiles.blocks(problem, sizes) / card.cores
        if (
            rows * outputs <= 128 * 128
            and share >= 0.65
            and (splits == 1 or share <= (2 if rows <= 64 else 1))
        ):
            yield sizes
    if problem.rows >= 256:
        yield None


def seconds(scheme: str, layer: timing.Layer, rows: int, sizes: Sizes) -> float:
    """Raises if the product is wrong."""
    weights = [random_models.packed(scheme, layer.inputs, outputs) for outputs in layer.outputs]
    x = random_models.floats(rows, layer.inputs)

    def product(x: jax.Array, weights: list[jquant.QuantArray]) -> list[jax.Array]:
        if sizes is None:
            return [jquant.matmul(x, q, implementation="xla") for q in weights]
        return kernel.products(x, weights, sizes, support.card())

    rotation = timing.Rotation(product, x, weights, timing.ROTATED_BYTES)
    with gpu_jobs.card(alone=True):
        timer, products = rotation.start()
        time, got = (
            timing.race({"": timer}, rounds=3)[""],
            np.float32(products)[-4:, -min(layer.outputs[-1], 64) :],
        )
    want = np.float32(x[-4:]) @ _last_outputs(scheme, layer.inputs, layer.outputs[-1])
    if not (error := np.linalg.norm(got - want) / np.linalg.norm(want)) < 2**-7:
        raise ValueError(f"the product is off by {error:.2g} of its size")
    return time


@functools.cache
def _last_outputs(scheme: str, inputs: int, outputs: int) -> np.ndarray:
    with jax.default_device(jax.devices("cpu")[0]):
        q = random_models.packed(scheme, inputs, outputs)
        return np.asarray(jquant.take(q, np.arange(outputs)[-64:], axis=1, dtype=np.float32))


def tune(
    scheme: str, cases: list[tuple[timing.Layer, int]], card: Card, workers: int, deadline: float
) -> None:
    """Records each product's best, as soon as all of its candidates have been timed."""
    bits, jobs, problems = jquant.Scheme.parse(scheme).bits, [], {}
    for layer, rows in cases:
        problem = Problem(bits, 1, rows, layer.inputs, sum(layer.outputs))
        problems[problem.key] = problem, candidates(problem, card)
        for sizes in problems[problem.key][1]:
            run = functools.partial(seconds, scheme, layer, rows, sizes)
            jobs.append(gpu_jobs.Job(problem.key, str(sizes or "dense"), run))
    times: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for job, result in gpu_jobs.results(jobs, workers, deadline):
        failed = isinstance(result, gpu_jobs.Failure)
        print(
            f"{job.part}: {job.name}: {result.message if failed else f'{result * 1e6:.1f} us'}",
            flush=True,
        )
        (problem, every), found = problems[job.part], times[job.part]
        found[job.name] = math.inf if failed else result
        if len(found) == len(every) and min(found.values()) < math.inf:
            tiles.record(problem, card, min(every, key=lambda sizes: found[str(sizes or "dense")]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheme", default="int4")
    parser.add_argument("--layer", type=int, nargs="+", action="append", metavar="IN OUT")
    parser.add_argument("--rows", type=int, nargs="+", default=timing.ROWS)
    gpu_jobs.add_options(parser)
    options = parser.parse_args()
    if reason := support.unavailable() or (not support.can_run() and "JAX finds no GPU"):
        parser.error(reason)
    asked = [timing.Layer(inputs, tuple(outputs)) for inputs, *outputs in options.layer or []]
    cases = [(layer, rows) for rows in options.rows for layer in asked or timing.LAYERS.values()]
    tune(options.scheme, cases, support.card(), options.workers, options.deadline)
    print(f"The table is {tiles.table_path(support.card())}")


if __name__ == "__main__":
    main()
