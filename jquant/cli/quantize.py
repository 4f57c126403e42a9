"""`jquant quantize`."""

from pathlib import Path

import click

from jquant.cli.common import QUANT_HELP, json_option, load, print_summary, refuse_overwriting


@click.command()
@click.argument("model")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--quant", default="int4", show_default=True, help=QUANT_HELP)
@json_option
def quantize(model: str, out: Path, quant: str, as_json: bool) -> None:
    """Quantize MODEL, a Hugging Face name or a folder, into the folder OUT."""
    from jquant.checkpoint.writer import check_destination
    from jquant.report import rows

    refuse_overwriting(model, out)
    check_destination(out)
    lm = load(model, quant)
    lm.save(out)
    print_summary(rows(lm), as_json)
