"""The command line. Commands import JAX only when they run, so that help comes at once."""

import functools
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from jquant.cli import compile_cache
from jquant.cli.bench import bench
from jquant.cli.chat import chat
from jquant.cli.convert import convert
from jquant.cli.eval import evaluate
from jquant.cli.generate import generate
from jquant.cli.inspect import inspect
from jquant.cli.quantize import quantize
from jquant.utils.errors import printable


@click.group(
    commands=[generate, chat, quantize, inspect, evaluate, convert, bench],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="jquant")
def commands() -> None:
    """Run language models from packed low-bit weights."""


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Exits with 1 for bad input, 2 for bad usage, and 130 at Ctrl-C."""
    # Imports and tracing make a million objects that last, which by default are scanned again and
    # again: a tenth of the time to the first token.
    gc.set_threshold(50_000)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = functools.partial(_warn, set())
            sys.exit(commands.main(args, prog_name="jquant", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        _say("interrupted")
        sys.exit(130)
    except Exception as error:
        if os.environ.get("JQUANT_TRACEBACK") or (cause := _cause(error)) is None:
            raise
        _say(f"error: {cause}")
        sys.exit(1)


def _cause(error: Exception) -> str | None:
    """None for a fault of jquant's own, which keeps its traceback."""
    if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
        return "out of memory. Try fewer bits, fewer tokens, or 'generate --memory-budget'."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, ValueError | OSError) else None


def _warn(said: set[str], warning: Warning | str, *_: object, **__: object) -> None:
    if (text := compile_cache.repair(str(warning)) or str(warning)) not in said:
        said.add(text)
        _say(f"warning: {text}")


def _say(message: str) -> None:
    click.echo(f"jquant: {printable(message)}", err=True)
