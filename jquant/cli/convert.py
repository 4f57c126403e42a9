"""`jquant convert`."""

import pkgutil
import warnings
from collections.abc import Callable
from pathlib import Path

import click

from jquant.cli.common import QUANT_HELP, quantizing, refuse_overwriting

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
    from jquant.checkpoint.atomic import real_path
    from jquant.checkpoint.changes import unchanged

    real_path(out := out.expanduser())
    refuse_overwriting(source, out)
    if out.suffix.lower() == ".gguf" and target != "gguf":
        warnings.warn(f"{out} will be a {target} folder. For GGUF, add --to gguf.", stacklevel=1)
    with unchanged(source):
        if not (target == "jquant" and _written_without_torch(source, out, quant)):
            _writer(target)(source, out, quant)
    click.echo(f"Wrote {out}")


def _written_without_torch(source: str, out: Path, quant: str | None) -> bool:
    """For an architecture that jquant has no description of, only transformers knows the layers."""
    from jquant.checkpoint.convert import convert_if_foreign

    if quant is None:
        return convert_if_foreign(source, out)
    from jquant.models import conversion

    if supported := conversion.is_supported(source):
        with quantizing() as progress:
            conversion.convert(source, out, quant, progress, keep_types=True)
    return supported


def _writer(target: str) -> Callable[[str, Path, str | None], None]:
    try:
        return pkgutil.resolve_name(TARGETS[target])
    except ModuleNotFoundError as error:
        extra = "gguf" if error.name == "gguf" else "torch"
        raise ValueError(
            f"--to {target} needs the package {error.name!r} for this source, and it is not "
            f"installed. Install jquant with the extra {extra!r}."
        ) from None
    except ImportError as error:
        raise ValueError(f"--to {target} cannot run: {error}") from None
