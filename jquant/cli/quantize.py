"""`jquant quantize`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from jquant.cli.common import (
    CALIBRATE_HELP,
    QUANT_HELP,
    json_option,
    load,
    print_summary,
    quantizing,
    refuse_overwriting,
)

if TYPE_CHECKING:
    from jquant.params.report import Row

_CHOICE = "quant_config.json"


@click.command()
@click.argument("model")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--quant", help=f"{QUANT_HELP}  [default: int4, or nf4 with --calibrate]")
@click.option("--calibrate", metavar="quick|self|FILE", help=CALIBRATE_HELP)
@click.option(
    "--bits-per-weight",
    "bits",
    type=float,
    help=f"Choose each layer's scheme to fit this size, calibrate, and write OUT/{_CHOICE}.",
)
@json_option
def quantize(
    model: str,
    out: Path,
    quant: str | None,
    calibrate: str | None,
    bits: float | None,
    as_json: bool,
) -> None:
    """Quantize MODEL, a Hugging Face name or a folder, into the folder OUT.

    The model need not fit in memory, though to calibrate on text the result must. Otherwise, a run
    that is cut short is taken up again by the same command.
    """
    from jquant.models.conversion import convert

    if quant is not None and bits is not None:
        raise click.UsageError("--bits-per-weight chooses the schemes. Leave --quant out.")
    if calibrate == "quick" and bits is not None:
        raise click.UsageError(
            "--bits-per-weight needs text, and 'quick' has none. Leave --calibrate out, or give "
            "--quant instead."
        )
    refuse_overwriting(model, out)
    if quant is None:
        quant = "int4" if calibrate is None else "nf4"
    if calibrate in (None, "quick") and bits is None:
        with quantizing() as progress:
            rows = convert(model, out, quant, progress, quick=calibrate is not None)
    else:
        rows = _calibrated(model, out, quant, "self" if calibrate is None else calibrate, bits)
    print_summary(rows, as_json)


def _calibrated(model: str, out: Path, quant: str, corpus: str, bits: float | None) -> list["Row"]:
    from jquant.checkpoint import changes, destination, hub
    from jquant.models.calibration.mixed_precision import budget_for
    from jquant.params.report import rows
    from jquant.utils.progress import share_of

    destination.check(out)
    with changes.unchanged(model):
        files = hub.other_files(model)
        if bits is None:
            lm = load(model, quant, calibrate=corpus)
        else:
            with quantizing() as progress:
                budget = budget_for(model, corpus, bits, share_of(progress, 0.4))
                lm = budget.fitted(bits, share_of(progress, 0.6))
            files[_CHOICE] = json.dumps(budget.config(bits), indent=2).encode()
    lm._files = {**lm._files, **files}
    lm.save(out)
    return rows(lm)
