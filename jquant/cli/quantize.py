"""`jquant quantize`."""

from pathlib import Path

import click

from jquant.cli.common import QUANT_HELP, json_option, load, print_summary


@click.command()
@click.argument("model")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--quant", default="int4", show_default=True, help=QUANT_HELP)
@json_option
def quantize(model: str, out: Path, quant: str, as_json: bool) -> None:
    """Quantize MODEL, a Hugging Face name or a folder, into the folder OUT."""
    from jquant.checkpoint.writer import check_destination
    from jquant.report import rows

    source = Path(model).expanduser().resolve()
    if source.exists() and out.expanduser().resolve() in (
        source,
        source.parent if source.is_file() else None,
    ):
        raise ValueError(f"{out} is the source itself, and is left alone. Choose another folder.")
    check_destination(out)
    lm = load(model, quant)
    lm.save(out)
    print_summary(rows(lm), as_json)
