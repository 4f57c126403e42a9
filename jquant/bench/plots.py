"""Draws accuracy against size, and error by layer."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jquant.utils.errors import printable

_SUFFIXES = (".png", ".svg", ".pdf")


def check_destination(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("Plots need matplotlib. Install it, or jquant's extra 'plot'.")
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"The plot {path} must end in one of {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for the plot.")


def draw(results: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Each result has a `name`, its `bits`, its `kl`, and the errors of its `layers`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.5), layout="constrained")
    size, depth = figure.subplots(1, 2, width_ratios=(1, 2))
    for result in results:
        (dot,) = size.plot(result["bits"], result["kl"], "o", label=printable(result["name"]))
        depth.plot(list(result["layers"].values()), color=dot.get_color(), linewidth=0.8)
    size.set(xlabel="bits a weight", ylabel="KL divergence from the float model")
    size.set_yscale("log" if all(result["kl"] > 0 for result in results) else "linear")
    names = list(results[0]["layers"])
    ticks = range(0, len(names), -(-len(names) // 12))
    labels = [printable(names[tick]) for tick in ticks]
    depth.set_xticks(ticks, labels, rotation=30, ha="right", fontsize=7, parse_math=False)
    depth.set(ylabel="relative error of the layer's output", ylim=0)
    labels = [str(line.get_label()) for line in size.lines]
    legend = figure.legend(size.lines, labels, loc="outside upper left", ncols=3, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path)
