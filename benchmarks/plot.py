"""Draws the results of products.py and generation.py, with the limit that memory sets.

python benchmarks/plot.py FOLDER_OF_JSONL_FILES OUT.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

OURS, EXACT, PEER, LIMIT = "#1f6fb2", "#8fc1e3", "#b0b0b0", "#c23b22"


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def bars(
    axes: plt.Axes, labels: list[str], series: dict[str, tuple[list, str]], limit: list
) -> None:
    at = np.arange(len(labels))
    for shift, (name, (values, color)) in zip((-0.2, 0.2), series.items(), strict=True):
        axes.bar(at + shift, values, 0.4, label=name, color=color)
    if limit:
        axes.hlines(limit, at - 0.45, at + 0.45, LIMIT, label="reading the bytes")
    axes.set_xticks(at, labels, rotation=45, ha="right")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def main() -> None:
    folder, out = map(Path, sys.argv[1:])
    products, generation = (read(folder / f"{name}.jsonl") for name in ("products", "generation"))
    figure, (first, second, third) = plt.subplots(
        1, 3, figsize=(14, 4), width_ratios=(1, 1, 1.8), layout="constrained"
    )
    for axes, work, title in (first, "decode", "Decoding"), (second, "prefill", "Prefill of 512"):
        rows = [row for row in generation if row["work"] == work]
        series = {
            key: ([row[key] for row in rows], color)
            for key, color in (("jquant", OURS), ("llama.cpp", PEER))
        }
        limit = [row["roofline"] for row in rows if "roofline" in row]
        bars(axes, [f"{row['model']} {row['scheme']}" for row in rows], series, limit)
        axes.set(title=title, ylabel="tokens a second")

    rows = [row for row in products if row["rows"] == 1]
    speed = {key: [row["float32"] / row[key] for row in rows] for key in ("fast", "exact", "read")}
    series = {"fast": (speed["fast"], OURS), "exact": (speed["exact"], EXACT)}
    bars(third, [row["scheme"] for row in rows], series, speed["read"])
    third.set(title="One row by 4096 x 4096", ylabel="times the speed of float32 XLA")
    figure.suptitle(products[0]["machine"])
    figure.savefig(out, dpi=80)


if __name__ == "__main__":
    main()
