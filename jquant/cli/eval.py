"""`jquant eval`."""

import json
from collections.abc import Iterator
from os.path import realpath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jquant.cli.common import CALIBRATE_HELP, QUANT_HELP, json_option, load
from jquant.utils.errors import printable

if TYPE_CHECKING:
    from jquant.bench.accuracy import Accuracy
    from jquant.models.language_model import LanguageModel

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("eval")
@click.argument("model")
@click.option("--text", type=_FILE, required=True, help="A text file to measure on.")
@click.option("--quant", "configs", multiple=True, help=f"{QUANT_HELP} May be repeated.")
@click.option("--calibrate", metavar="quick|self|FILE", help=f"For each --quant. {CALIBRATE_HELP}")
@click.option("--checkpoint", "saved", multiple=True, help="MODEL, quantized. May be repeated.")
@click.option(
    "--windows",
    type=click.IntRange(1),
    default=8,
    show_default=True,
    help="How many windows of the text to measure on.",
)
@click.option(
    "--length",
    type=click.IntRange(2),
    default=512,
    show_default=True,
    help="The tokens in each window.",
)
@click.option(
    "--precision",
    type=click.Choice(["fast", "exact"]),
    default="fast",
    show_default=True,
    help="Of the quantized models: 'fast' lets the kernels round the activations.",
)
@click.option("--plot", type=_FILE, help="Draw KL against size, and error by layer, in this file.")
@json_option
def evaluate(
    model: str,
    text: Path,
    configs: tuple[str, ...],
    calibrate: str | None,
    saved: tuple[str, ...],
    windows: int,
    length: int,
    precision: str,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Measure how far quantized models are from the float MODEL, on the first windows of a text."""
    from jquant.bench import plots
    from jquant.bench.accuracy import Reference, evaluation_windows
    from jquant.bench.layers import errors_by_layer
    from jquant.config.config import as_config

    _check_options(text, bool(configs), calibrate, bool(saved), plot)
    for config in configs:
        as_config(config)
    floats = load(model, None, dtype="float32", precision="exact")
    ids = evaluation_windows(floats, text, windows, length)
    reference = Reference(floats, ids)

    def contenders() -> Iterator[tuple[str, "LanguageModel"]]:
        for config in configs:
            yield config, load(model, config, precision=precision, calibrate=calibrate)
        for path in saved:
            yield path, load(path, None, precision=precision)

    results = [_result(model, floats, reference.accuracy)]
    for name, lm in contenders():
        results.append(_result(name, lm, reference.compare(lm)))
        if plot is not None:
            results[-1]["layers"] = errors_by_layer(floats, lm, ids[0])
    click.echo(json.dumps({"tokens": ids.size, "results": results}) if as_json else _table(results))
    if plot is not None:
        plots.draw(results[1:], plot)


def _check_options(
    text: Path, configs: bool, calibrate: str | None, saved: bool, plot: Path | None
) -> None:
    from jquant.bench import plots

    if calibrate is not None and not configs:
        raise click.UsageError("--calibrate needs a --quant to calibrate.")
    if calibrate not in (None, "quick", "self") and realpath(str(calibrate)) == realpath(text):
        raise click.UsageError("Calibrating on --text itself would flatter the result.")
    if plot is not None and not (configs or saved):
        raise click.UsageError("--plot needs a --quant or a --checkpoint to draw.")
    if plot is not None:
        plots.check_destination(plot)


def _result(name: str, lm: "LanguageModel", accuracy: "Accuracy") -> dict[str, Any]:
    from jquant.bench.accuracy import bits_per_weight

    return {"name": name, "bits": bits_per_weight(lm), **accuracy._asdict()}


def _table(results: list[dict[str, Any]]) -> str:
    lines = [" bits  perplexity   change      KL   top-1"]
    for each in results:
        change = each["perplexity"] / results[0]["perplexity"] - 1
        lines.append(
            f"{each['bits']:5.2f}  {each['perplexity']:10.2f} {change:+8.2%}  {each['kl']:6.4f}  "
            f"{each['top1']:6.1%}  {printable(each['name'])}"
        )
    return "\n".join(lines)
