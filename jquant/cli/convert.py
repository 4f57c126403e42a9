"""`jquant convert`."""

import pkgutil
from collections.abc import Callable
from pathlib import Path

import click

from jquant.cli.common import QUANT_HELP, refuse_overwriting

# Each target's function of (source, out, quant). It is imported only when it is chosen.
TARGETS = {
    "jquant": "torch_bridge.checkpoints:write_jquant",
    "flax": "torch_bridge.checkpoints:write_flax",
    "transformers": "torch_bridge.checkpoints:write_transformers",
    "compressed-tensors": "jquant.interop.compressed_tensors:export",
    "gguf": "jquant.interop.gguf.writer:export",
}


@click.command()
@click.argument("source")
@click.argument("out", type=click.Path(path_type=Path))
@click.option(
    "--to",
    "target",
    type=click.Choice(list(TARGETS)),
    default="jquant",
    show_default=True,
    help="The kind of checkpoint to write. 'transformers' is float.",
)
@click.option("--quant", help=f"{QUANT_HELP} By default the weights stay as they are.")
def convert(source: str, out: Path, target: str, quant: str | None) -> None:
    """Convert SOURCE, a Hugging Face name, a folder or a file, into the checkpoint OUT."""
    from jquant.checkpoint.convert import convert_if_foreign

    refuse_overwriting(source, out)
    if not (target == "jquant" and quant is None and convert_if_foreign(source, out)):
        _writer(target)(source, out, quant)
    click.echo(f"Wrote {out}")


def _writer(target: str) -> Callable[[str, Path, str | None], None]:
    try:
        return pkgutil.resolve_name(TARGETS[target])
    except ModuleNotFoundError as error:
        raise ValueError(
            f"--to {target} needs the package {error.name!r}, which is not installed. "
            "Install jquant with the extra that provides it, such as 'torch'."
        ) from None
