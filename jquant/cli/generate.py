"""`jquant generate`."""

import functools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

from jquant.cli.common import CALIBRATE_HELP, QUANT_HELP, json_option, load
from jquant.utils.errors import printable

if TYPE_CHECKING:
    from jquant.models.language_model import LanguageModel


def _together(*options: Callable[..., Any]) -> Callable[..., Any]:
    return lambda command: functools.reduce(lambda f, option: option(f), reversed(options), command)


sampling_options = _together(
    click.option("--temperature", type=float, help="Sample, where the default is greedy."),
    click.option(
        "--top-k", type=int, help="With --temperature, keep this many of the likeliest tokens."
    ),
    click.option(
        "--top-p",
        type=float,
        help="With --temperature, keep the fewest tokens whose chances add up to this.",
    ),
    click.option(
        "--min-p",
        type=float,
        help="With --temperature, keep the tokens with this share of the likeliest one's chance.",
    ),
    click.option(
        "--repetition-penalty", type=float, help="Above 1, makes tokens less likely to come again."
    ),
    click.option("--seed", type=int, help="Make sampling repeatable. By default each run differs."),
    click.option(
        "--stop",
        metavar="TEXT",
        multiple=True,
        help="End an answer before this. It may be repeated.",
    ),
)
model_options = _together(
    click.option("--calibrate", metavar="quick|self|FILE", help=f"With --quant. {CALIBRATE_HELP}"),
    click.option(
        "--precision",
        type=click.Choice(["fast", "exact"]),
        default="fast",
        show_default=True,
        help="'fast' lets the kernels round the activations; 'exact' does not.",
    ),
    click.option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16", "float16"]),
        help="The type of the activations. By default float32 on a CPU, and bfloat16 elsewhere.",
    ),
    click.option(
        "--activations", is_flag=True, help="Round activations as an imported checkpoint asks."
    ),
    click.option(
        "--memory-budget",
        metavar="SIZE",
        help="Keep this much of the weights, such as 2GB, in memory.",
    ),
    click.option("--offload", metavar="PLACE", help="Where the rest stay: host, disk or a folder."),
)


def load_with(
    model: str, quant: str | None, options: dict[str, Any]
) -> tuple["LanguageModel", dict[str, Any]]:
    """The model, by `model_options`; and `sampling_options`, which are checked before it loads."""
    from jquant.models.generation.answers import checked_stops
    from jquant.models.generation.sampling import Sampler, make_sampler

    sampling = {name: options.pop(name) for name in Sampler._fields}
    make_sampler(**sampling)
    sampling["stop"] = checked_stops(options.pop("stop"))
    return load(model, quant, **options), sampling


@click.command()
@click.argument("model")
@click.option("--prompt", "-p", required=True, help="The question, or the text to continue.")
@click.option("--quant", help=f"{QUANT_HELP} By default the weights stay as they are.")
@click.option(
    "--max-new-tokens",
    "-n",
    type=click.IntRange(1),
    default=256,
    show_default=True,
    help="The most tokens to write. The default shrinks to fit the context.",
)
@sampling_options
@click.option("--chat/--no-chat", default=None, help="By default, chat if there is a template.")
@model_options
@json_option
@click.pass_context
def generate(
    context: click.Context,
    model: str,
    prompt: str,
    quant: str | None,
    max_new_tokens: int,
    chat: bool | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Stream an answer from MODEL, a Hugging Face name, a folder or a GGUF file."""
    from jquant.array.trees import offloaded_bytes
    from jquant.models.generation.answers import pieces_of
    from jquant.models.generation.batching import STREAM_RUN
    from jquant.params.report import rows

    lm, sampling = load_with(model, quant, options)
    ids, continued = lm._encode(prompt, chat)
    if context.get_parameter_source("max_new_tokens") is click.core.ParameterSource.DEFAULT:
        max_new_tokens = max(min(max_new_tokens, lm._model.context - len(ids)), 1)

    (request,) = lm._requests([ids], max_new_tokens)
    answer = lm._answer(request, continued, sampling.pop("stop"))
    batch = lm._batch([request], lm.stop_ids, sampling, run=STREAM_RUN)
    times, text = [time.perf_counter()], ""
    for _, piece in pieces_of(_timed(batch, times), [answer]):
        text += piece
        if not as_json:
            click.echo(printable(piece, keep="\n\t"), nl=False)

    figures = _figures(times, len(ids), sum(row.bytes for row in rows(lm)))
    figures["offloaded_bytes"] = offloaded_bytes(lm.params)
    if as_json:
        click.echo(json.dumps({"text": text, **figures}))
    else:
        click.echo()
        click.echo(_describe(figures), err=True)


def _timed(runs: Iterable[dict[int, Any]], times: list[float]) -> Iterator[dict[int, Any]]:
    """Notes when each token came."""
    for run in runs:
        times += [time.perf_counter()] * len(run[0])
        yield run


def _figures(times: list[float], prompt_tokens: int, weight_bytes: int) -> dict[str, Any]:
    from jquant.models.generation.batching import STREAM_RUN
    from jquant.utils.system import peak_memory

    # The first token and the first run after it wait for the compiler.
    steady = times[1 + STREAM_RUN :]
    rate = (len(steady) - 1) / (steady[-1] - steady[0]) if len(steady) > 1 else None
    return {
        "prompt_tokens": prompt_tokens,
        "new_tokens": len(times) - 1,
        "seconds_to_first_token": times[1] - times[0],
        "tokens_per_second": rate or (len(times) - 1) / (times[-1] - times[0]),
        "weight_bytes": weight_bytes,
        "peak_memory_bytes": peak_memory(),
    }


def _describe(figures: dict[str, Any]) -> str:
    from jquant.params.report import format_bytes

    peak, offloaded = figures["peak_memory_bytes"], figures["offloaded_bytes"]
    return (
        f"\n{figures['new_tokens']} tokens at {figures['tokens_per_second']:.1f} tokens/s, the "
        f"first after {figures['seconds_to_first_token']:.2f} s. "
        f"Memory: {format_bytes(figures['weight_bytes'])} of weights"
        f"{f' ({format_bytes(offloaded)} offloaded)' if offloaded else ''}"
        f"{f', {format_bytes(peak)} for the process at its peak' if peak else ''}."
    )
