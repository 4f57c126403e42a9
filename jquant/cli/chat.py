"""`jquant chat`."""

import contextlib
import importlib
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from jquant.cli import generate
from jquant.cli.common import QUANT_HELP
from jquant.utils.errors import printable

if TYPE_CHECKING:
    from jquant.models.generation.chat import Chat

_HELP = "/clear starts again, Ctrl-C stops an answer, and Ctrl-D or /exit leaves."


@click.command()
@click.argument("model")
@click.option("--quant", help=f"{QUANT_HELP} By default the weights stay as they are.")
@click.option("--system", metavar="TEXT", help="The system message, which starts the conversation.")
@click.option(
    "--max-new-tokens",
    "-n",
    type=click.IntRange(1),
    default=1024,
    show_default=True,
    help="The most tokens of one answer.",
)
@generate.sampling_options
@generate.model_options
def chat(
    model: str, quant: str | None, system: str | None, max_new_tokens: int, **options: Any
) -> None:
    """Talk with MODEL, a Hugging Face name, a folder or a GGUF file. A piped line is one turn."""
    from jquant.models.generation.chat import ContextFullError

    lm, sampling = generate.load_with(model, quant, options)
    conversation, is_live = lm.chat(system), sys.stdin.isatty()
    for text in filter(None, map(str.strip, _typed() if is_live else _piped())):
        if text == "/exit":
            break
        if text == "/clear":
            del conversation.messages[system is not None :]
            continue
        if text == "/help":
            click.secho(_HELP, err=True, dim=True)
            continue
        try:
            was_stopped = _answer(conversation, text, max_new_tokens, sampling)
            if was_stopped and not is_live:
                raise click.Abort
        except ContextFullError:
            full = f"The model's context of {lm._model.context} tokens is full. /clear empties it."
            if not is_live:
                raise ValueError(full) from None
            click.secho(full, err=True, fg="yellow")


def _answer(conversation: "Chat", text: str, count: int, sampling: dict[str, Any]) -> bool:
    """Whether Ctrl-C stopped it. The first waits for a step to end, which keeps the cache."""
    presses = []

    def note(*_: Any) -> None:
        presses.append(signal.signal(signal.SIGINT, usual))

    usual = signal.signal(signal.SIGINT, note)
    try:
        for piece in conversation.stream(text, count, **sampling):
            click.echo(printable(piece, keep="\n\t"), nl=False)
            if presses:
                break
    except KeyboardInterrupt:
        note()
    finally:
        signal.signal(signal.SIGINT, usual)
    click.echo()
    if conversation._wrote(count):
        click.secho(f"Cut at {count} tokens. --max-new-tokens allows more.", err=True, dim=True)
    return bool(presses)


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        # It gives `input` editing and a history, and keeps pasted lines as one message.
        importlib.import_module("readline").parse_and_bind("set enable-bracketed-paste on")
    click.secho(_HELP, err=True, dim=True)
    while True:
        try:
            yield input("\n> ")
        except KeyboardInterrupt:
            click.secho(f"\n{_HELP}", err=True, dim=True)
        except EOFError:
            click.echo()
            return


def _piped() -> Iterator[str]:
    return iter(click.open_file("-", encoding="utf-8-sig"))
