"""What the commands share."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jquant.cli import compile_cache
from jquant.utils.progress import Progress, showing_progress

if TYPE_CHECKING:
    from jquant.models.language_model import LanguageModel
    from jquant.params.report import Row

QUANT_HELP = "A scheme such as int4, nf4 or int8-g64, or a JSON config file."
CALIBRATE_HELP = (
    "Lose less: 'quick' takes seconds. 'self', the model's own text, or a file, take minutes."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def refuse_overwriting(source: str, out: Path) -> None:
    """Compares files and not their names, which links and letter case can hide."""
    path, out = Path(source).expanduser(), out.expanduser()
    if not (path.exists() and out.exists()):
        return
    files = [file for file in path.iterdir() if file.is_file()] if path.is_dir() else [path]
    homes = {path, *(file.parent for file in files), *(file.resolve().parent for file in files)}
    if any(map(out.samefile, homes)):
        raise ValueError(f"{out} holds the source, and is left alone. Choose another place.")


def load(model: str, quant: str | None, **options: Any) -> "LanguageModel":
    """`load_model`, with a progress bar on stderr while it quantizes."""
    from jquant.models.loading import load_model

    with quantizing() as progress:
        return load_model(model, quant, progress=None if quant is None else progress, **options)


def quantizing() -> AbstractContextManager[Progress]:
    compile_cache.enable()
    return showing_progress("Quantizing")


def print_summary(rows: Sequence["Row"], as_json: bool, **more_json: Any) -> None:
    from jquant.params.report import render

    if not as_json:
        click.echo(render(rows))
        return
    totals = {key: sum(getattr(row, key) for row in rows) for key in ("weights", "bytes")}
    click.echo(json.dumps({**totals, **more_json, "tensors": [row._asdict() for row in rows]}))
