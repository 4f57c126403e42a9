"""Between text and ids: a model's tokenizer and its chat template."""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers
from tokenizers.decoders import DecodeStream

from jquant.utils.errors import naming
from jquant.utils.textfiles import decode_text, parse_json

Conversation = Sequence[Mapping[str, Any]]
Prompt = str | Conversation

_SAID = {"content", "tool_calls"}


class Tokenizer:
    """Reads a model's tokenizer files, given by name."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        if "tokenizer.json" not in files:
            raise ValueError(
                "This model has no tokenizer.json, so it cannot take text. Put that file in its "
                "folder, or use generate_ids."
            )
        self._files = files
        source = decode_text(files["tokenizer.json"], "tokenizer.json")
        with _failing_as("tokenizer.json cannot be read"):
            self._tokenizer = tokenizers.Tokenizer.from_str(source)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        legacy, settings = (
            self._json("special_tokens_map.json"),
            self._json("tokenizer_config.json"),
        )
        # As in transformers, the older file wins unless the newer one lists the added tokens.
        self._settings = settings if "added_tokens_decoder" in settings else settings | legacy

    def tokens(self, text: str, framed: bool = False) -> list[int]:
        """The ids of plain text; if `framed`, with the special tokens that go around it."""
        with _failing_as("The model's tokenizer failed"):
            return self._tokenizer.encode(text, add_special_tokens=framed).ids

    def encode(self, prompt: Prompt, chat: bool | None) -> list[int]:
        """A string is a user's message if `chat`; None means if the model has a chat template."""
        _check_prompt(prompt)
        if isinstance(prompt, str):
            if not (self._template is not None if chat is None else chat):
                return self.tokens(prompt, framed=True)
            prompt = [{"role": "user", "content": prompt}]
        return self.tokens(self.render(prompt))

    def decode(self, ids: Iterable[int]) -> Iterator[str]:
        """Pieces of text. A character that spans several tokens waits for its last."""
        stream, waiting = DecodeStream(skip_special_tokens=True), []
        for token in ids:
            waiting.append(token)
            if piece := stream.step(self._tokenizer, token):
                waiting.clear()
                yield piece
        # A stream has no end, so it would keep a character that the last token cut short.
        if rest := self._tokenizer.decode(waiting):
            yield rest

    def render(self, messages: Conversation) -> str:
        if self._template is None:
            raise ValueError("This model has no chat template. Give it plain text, without chat.")
        messages = _plain(messages)
        with _failing_as("The model's chat template failed"):
            template = _sandbox().from_string(_without_generation_tags(self._template))
            names = dict(messages=messages, add_generation_prompt=True, tools=None, documents=None)
            return template.render(self._special_tokens() | names)

    def stop_ids(self) -> list[int]:
        """The ids that the tokenizer, the config or the generation config calls an end."""
        with _failing_as("The model's eos_token cannot be read"):
            ends = [self._tokenizer.token_to_id(self._special_tokens().get("eos_token", ""))]
        for name in "config.json", "generation_config.json":
            value = self._json(name).get("eos_token_id")
            ends += value if isinstance(value, list) else [value]
        return sorted({end for end in ends if isinstance(end, int)})

    @functools.cached_property
    def _template(self) -> str | None:
        if "chat_template.jinja" in self._files:
            return decode_text(self._files["chat_template.jinja"], "chat_template.jinja")
        template = self._settings.get("chat_template")
        with _failing_as("The chat_template in tokenizer_config.json cannot be read"):
            if isinstance(template, list):
                template = {entry["name"]: entry["template"] for entry in template}
            template = template.get("default") if isinstance(template, dict) else template
            if not isinstance(template, str | None):
                raise ValueError(f"{template!r:.80} is not text")
        return template

    def _special_tokens(self) -> dict[str, str]:
        tokens = {k: v for k, v in self._settings.items() if k.endswith("_token")}
        tokens = {k: v.get("content") if isinstance(v, dict) else v for k, v in tokens.items()}
        return {name: token for name, token in tokens.items() if isinstance(token, str)}

    def _json(self, name: str) -> dict[str, Any]:
        with naming(name):
            return parse_json(self._files.get(name, b"{}"))


@contextmanager
def _failing_as(words: str) -> Iterator[None]:
    """A template can raise anything. tokenizers raises `Exception`, or panics past it."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"{words}: {str(error) or type(error).__name__:.500}") from None


def _plain(messages: Conversation) -> Conversation:
    """As transformers gives them: with no null field, and no object whose methods could run."""
    given = [{key: v for key, v in message.items() if v is not None} for message in messages]
    with _failing_as("The prompt's messages must hold only what JSON can"):
        return json.loads(json.dumps(given))


def _check_prompt(prompt: Any) -> None:
    def is_message(item: object) -> bool:
        return isinstance(item, Mapping) and "role" in item and bool(item.keys() & _SAID)

    if not isinstance(prompt, str) and not (
        isinstance(prompt, list | tuple) and all(map(is_message, prompt))
    ):
        raise ValueError(
            "A prompt is a string, or a list of messages that each have a 'role' and a 'content'; "
            f"got {prompt!r:.200}. For token ids, use generate_ids."
        )
    texts = [prompt] if isinstance(prompt, str) else [str(m.get("content")) for m in prompt]
    if broken := re.search("[\ud800-\udfff]", "".join(texts)):
        raise ValueError(f"The prompt holds {broken[0]!a}, which is not text. Give it as UTF-8.")


def _without_generation_tags(template: str) -> str:
    """transformers' tags for training masks print nothing, and nor does an `if`."""
    template = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", template)
    return re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", template)


@functools.cache
def _sandbox() -> jinja2.Environment:
    """The environment that transformers gives to chat templates."""

    def fail(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **rest: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **rest)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = fail
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment
