"""Renders a conversation as transformers does."""

import datetime
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2

from jquant.models.generation import sandbox


def render(source: str, arguments: str, special_tokens: Mapping[str, str]) -> str:
    """The text that asks for the next answer.

    `arguments` are the `messages` and any others. As JSON, they hold no method to call.
    """
    template, plain = _compiled(source), json.loads(arguments)
    defaults = dict(add_generation_prompt=True, tools=None, documents=None)
    budget = sandbox.Budget(plain["messages"], len(arguments))
    return sandbox.render(template, {**special_tokens, **defaults, **plain}, budget)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    environment = sandbox.BoundedSandbox(
        {"tojson": tojson},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols"],
    )
    environment.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)
    return environment.metered(_without_generation_tags(source))


def _without_generation_tags(template: str) -> str:
    """transformers' tags for training masks print nothing, and nor does an `if`."""
    template = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", template)
    return re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", template)


def tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return sandbox.joined(encoder.iterencode(value))


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def strftime_now(form: str) -> str:
    return datetime.datetime.now().strftime(form)
