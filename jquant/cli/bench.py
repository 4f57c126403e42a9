"""`jquant bench`."""

import json
from collections.abc import Iterator
from typing import Any

import click

from jquant.cli.common import QUANT_HELP, json_option, load

Record = dict[str, Any]
_COUNT = click.IntRange(1)


@click.command()
@click.argument("model", required=False)
@click.option("--quant", help=f"{QUANT_HELP} With no MODEL, a scheme; by default every format.")
@click.option(
    "--rows",
    type=_COUNT,
    multiple=True,
    default=[1, 4, 16, 64, 512],
    show_default=True,
    help="With no MODEL, the rows of activations in a product. May be repeated.",
)
@click.option(
    "--size",
    type=_COUNT,
    default=4096,
    show_default=True,
    help="With no MODEL, the side of the square weight.",
)
@click.option(
    "--batch",
    type=_COUNT,
    default=1,
    show_default=True,
    help="With MODEL, how many sequences run at once.",
)
@click.option(
    "--context",
    type=_COUNT,
    default=128,
    show_default=True,
    help="With MODEL, the tokens in each prompt.",
)
@click.option(
    "--rounds",
    type=_COUNT,
    default=5,
    show_default=True,
    help="How many timings each figure is the median of.",
)
@json_option
def bench(
    model: str | None,
    quant: str | None,
    rows: tuple[int, ...],
    size: int,
    batch: int,
    context: int,
    rounds: int,
    as_json: bool,
) -> None:
    """Time MODEL's prefill and decoding; or, with no MODEL, single products against float."""
    from jquant.bench.timing import machine

    if model is None:
        records = _products(quant, rows, size, rounds)
    else:
        records = _generation(model, quant, batch, context, rounds)
    if as_json:
        click.echo(json.dumps({"machine": machine(), "results": list(records)}))
        return
    click.echo(machine())
    for record in records:
        click.echo("  ".join(f"{key} {_show(value)}" for key, value in record.items()))


def _products(
    quant: str | None, counts: tuple[int, ...], size: int, rounds: int
) -> Iterator[Record]:
    from jquant.bench import products, timing
    from jquant.formats import FORMATS

    floats, reader = products.float_entrants(size), timing.memory_reader()
    for scheme in [quant] if quant else FORMATS:
        packed, nbytes = products.packed_entrants(scheme, size)
        for rows in counts:
            times = products.milliseconds(packed | floats, rows, reader, nbytes, rounds)
            yield {"scheme": scheme, "rows": rows} | {f"{key}_ms": ms for key, ms in times.items()}


def _generation(
    model: str, quant: str | None, batch: int, context: int, rounds: int
) -> Iterator[Record]:
    from jquant.bench import generation, timing
    from jquant.params.report import rows

    lm = load(model, quant)
    contenders = {
        "prefill": generation.prefill(lm, batch, context),
        "decode": generation.decode(lm, batch, context, rounds),
        "read": timing.memory_reader(),
    }
    rates = timing.race(contenders, rounds)
    yield {
        "prefill_tokens_per_second": rates["prefill"],
        "decode_tokens_per_second": rates["decode"],
        "memory_limit_tokens_per_second": batch * rates["read"] / sum(r.bytes for r in rows(lm)),
    }


def _show(value: object) -> str:
    return f"{value:7.2f}" if isinstance(value, float) else f"{value!s:3}"
