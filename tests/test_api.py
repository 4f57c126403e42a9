"""Every line of api.txt is a promise. `python -m tests.test_api` rewrites it, after an addition."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import click

from jquant.cli import commands
from jquant.models.generation.chat import Chat
from jquant.models.language_model import LanguageModel
from jquant.models.network.cache import Cache

SNAPSHOT = Path(__file__).with_name("api.txt")
PACKAGES = [
    "jquant",
    "jquant.config",
    "jquant.interop.deepspeed",
    "jquant.interop.paddle",
    "torch_bridge",
]
# Only the library makes these.
OPAQUE = ["jquant.QuantArray", "jquant.QuantConfig"]


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith(("jquant", "torch_bridge"))


def shown(default):
    return getattr(default, "__name__", None) or re.sub(r"<.*>", "...", repr(default))


def signature(function, inherited=()):
    words, starred = ["..."] * bool(inherited), False
    for each in inspect.signature(function).parameters.values():
        if each.name in ("self", *inherited) or each.name.startswith("_"):
            continue
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        if each.kind == each.KEYWORD_ONLY and not starred:
            words.append("*")
        starred |= bool(stars) or each.kind == each.KEYWORD_ONLY
        default = "" if each.default is each.empty else f"={shown(each.default)}"
        words.append(stars + each.name + default)
    return f"({', '.join(words)})"


def fields_of(cls):
    return {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()


def members(name, cls):
    own = {key for base in cls.__mro__ if is_ours(base) for key in vars(base)}
    inherited = {key for base in cls.__mro__ if not is_ours(base) for key in dir(base)}
    for key in sorted(own - inherited - fields_of(cls)):
        if not key.startswith("_"):
            member = getattr(cls, key)
            yield f"{name}.{key}{signature(member) if inspect.isroutine(member) else ''}"


def describe(name, thing):
    if inspect.ismodule(thing):
        for key in sorted(thing.__all__):
            yield from describe(f"{name}.{key}", getattr(thing, key))
    elif inspect.isclass(thing):
        built = any(is_ours(base) and "__init__" in vars(base) for base in thing.__mro__)
        # Flax's own fields change with Flax.
        theirs = [key for base in thing.__mro__ if not is_ours(base) for key in fields_of(base)]
        yield name + (signature(thing.__init__, theirs) if built and name not in OPAQUE else "")
        yield from members(name, thing)
    else:
        yield name + (signature(thing) if callable(thing) else "")


def flags(command):
    for each in command.params:
        words = "/".join(each.opts + each.secondary_opts)
        if isinstance(each.type, click.Choice):
            words += f" {'|'.join(each.type.choices)}"
        has_default = type(each.default) in (str, int, float)
        yield f"$ jquant {command.name} {words}" + f" = {each.default}" * has_default


def surface():
    for name in PACKAGES:
        yield from describe(name, importlib.import_module(name))
    yield from members("lm", LanguageModel)
    yield from members("chat", Chat)
    yield from ("lm.params", "chat.messages", "torch_bridge.MoQ.bits")  # Set by `__init__`.
    yield from (line for line in members("cache", Cache) if not line.startswith("cache.empty"))
    for _, command in sorted(commands.commands.items()):
        yield from flags(command)


def test_the_public_surface_is_as_promised():
    assert list(surface()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in surface()))
