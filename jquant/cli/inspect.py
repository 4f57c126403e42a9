"""`jquant inspect`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from jquant.cli.common import json_option, print_summary
from jquant.utils.errors import printable

_ON_REQUEST = "jquant uses float, unless load_model is given activations=True."


@click.command()
@click.argument("model")
@click.option(
    "--verify", "verifies", is_flag=True, help="Compare it with the checksums from its saving."
)
@json_option
def inspect(model: str, verifies: bool, as_json: bool) -> None:
    """Show the layers, schemes and sizes of MODEL: a Hugging Face name, a folder or a file."""
    import jax

    from jquant.array import QuantArray
    from jquant.checkpoint.changes import unchanged
    from jquant.checkpoint.hub import weights_path
    from jquant.checkpoint.reader import Checkpoint
    from jquant.checkpoint.verify import verify
    from jquant.formats.plain import PlainTensor
    from jquant.params.report import name_of, rows_of

    def outline(name: str) -> Any:
        """The tensor is read, and so checked, but only its shapes are kept."""
        tensor = checkpoint[name]
        arrays = tensor.to_memory() if isinstance(tensor, PlainTensor) else tensor
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arrays)
        return QuantArray(tensor.spec, **shapes) if isinstance(tensor, PlainTensor) else shapes

    with unchanged(path := weights_path(model)):
        verified = verify(path) if verifies else None
        checkpoint = Checkpoint(path)
        arrays = [(name_of(tuple(name.split("."))), outline(name)) for name in checkpoint]
    rows = rows_of(arrays, _ties(checkpoint.config, [name for name, _ in arrays]))
    more = {"format": checkpoint.origin, "activations": checkpoint.activations}
    print_summary(rows, as_json, **more, verified=verified and verified._asdict())
    for note in () if as_json else _notes(checkpoint.origin, checkpoint.activations):
        click.echo(printable(note))
    if checkpoint.kv_cache and not as_json:
        click.echo(f"KV cache: {checkpoint.kv_cache}")
    if verified and not as_json:
        checked = ", ".join([f"{verified.arrays} arrays", *verified.files])
        click.echo(f"The checksums match: {printable(checked)}")


def _notes(origin: str | None, activations: dict[str, dict[str, Any]]) -> Iterator[str]:
    if origin not in (None, "jquant"):
        yield f"Format: {origin}"
    asked = {
        layer: fields["rounding"] for layer, fields in activations.items() if "rounding" in fields
    }
    if cache := asked.pop("kv_cache", None):
        yield f"The file asks for a KV cache in {cache}. {_ON_REQUEST}"
    for rounding, count in Counter(map(str, asked.values())).items():
        yield f"{count} layers ask for activations in {rounding}. {_ON_REQUEST}"


def _ties(config: dict[str, Any], layers: list[str]) -> dict[str, str]:
    """A language model whose file has no head uses its table for one."""
    from jquant.architectures.description import HEAD
    from jquant.architectures.registry import FAMILIES

    known = {family.path("token_embd")[-1] for family in FAMILIES.values()}
    tables = [name for name in layers if name.rpartition(".")[2] in known]
    tied = "model_type" in config and HEAD not in layers and len(tables) == 1
    return {HEAD: tables[0]} if tied else {}
