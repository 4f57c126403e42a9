"""`jquant quantize`."""

from pathlib import Path

import click

from jquant.cli.common import QUANT_HELP, json_option, print_summary, quantizing, refuse_overwriting


@click.command()
@click.argument("model")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--quant", default="int4", show_default=True, help=QUANT_HELP)
@json_option
def quantize(model: str, out: Path, quant: str, as_json: bool) -> None:
    """Quantize MODEL, a Hugging Face name or a folder, into the folder OUT.

    The model need not fit in memory. If a run is cut short, the same command takes it up again.
    """
    from jquant.models.conversion import convert

    refuse_overwriting(model, out)
    with quantizing() as progress:
        rows = convert(model, out, quant, progress)
    print_summary(rows, as_json)
