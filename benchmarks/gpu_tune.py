"""Times every size of tile on this machine's GPU, and writes the best to the card's table.

python -m benchmarks.gpu_tune [--scheme int4] [--layer 4096 14336] [--rows 1 16]
"""

import argparse
import functools
import itertools

import jquant
from benchmarks import gpu_timing as timing
from jquant.gpu import kernel, selfcheck, support
from pallas_kernels import tiles


def candidates(problem, card):
    """The neighbours of the rule's choice, and None for the dense product."""
    rule = tiles.by_rule(problem, card)
    sizes = tiles.SIZES | {
        "rows": [n for n in tiles.SIZES["rows"] if rule.rows <= n <= max(rule.rows, problem.rows)],
        "splits": [n for n in tiles.SIZES["splits"] if rule.splits / 2 <= n <= rule.splits * 2],
    }
    return [None, *itertools.starmap(tiles.Tiles, itertools.product(*sizes.values()))]


def seconds(x, q, card, chosen):
    if chosen is None:
        return timing.product_seconds(functools.partial(jquant.matmul, implementation="xla"), x, q)
    if failure := selfcheck.failure(q, chosen, card):
        print(f"  {chosen} {failure}")
        return float("inf")
    return timing.product_seconds(functools.partial(kernel.product, tiles=chosen, card=card), x, q)


def tune(x, q, card):
    problem = kernel.problem(len(x), q)
    times = {chosen: seconds(x, q, card, chosen) for chosen in candidates(problem, card)}
    best = min(times, key=times.get)
    tiles.record(problem, card, best)
    print(f"{problem.key}: {best or 'dense'}, {times[best] * 1e6:.1f} us", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheme", default="int4", type=jquant.Scheme.parse)
    parser.add_argument("--layer", type=int, nargs=2, action="append", metavar=("IN", "OUT"))
    parser.add_argument("--rows", type=int, nargs="+", default=timing.ROWS)
    options = parser.parse_args()
    if reason := support.unavailable() or (not support.can_run() and "JAX finds no GPU"):
        parser.error(reason)
    for inputs, outputs in options.layer or timing.LAYERS.values():
        q = jquant.quantize(timing.normal(inputs, outputs), options.scheme)
        if reason := support.obstacle(q, q.dtype):
            parser.error(reason)
        for rows in options.rows:
            tune(timing.normal(rows, inputs), q, support.card())
    print(f"Wrote {tiles.table_path(support.card())}")


if __name__ == "__main__":
    main()
