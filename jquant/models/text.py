"""Between text and ids: a model's tokenizer and its chat template."""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers
from tokenizers.decoders import DecodeStream

from jquant.errors import naming
from jquant.textfiles import parse_json

Conversation = Sequence[Mapping[str, Any]]
Prompt = str | Conversation


class Text:
    """Reads a model's tokenizer files, given by name."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        if "tokenizer.json" not in files:
            raise ValueError(
                "This model has no tokenizer.json, so it cannot take text. Put that file in its "
                "folder, or use generate_ids."
            )
        self._files = files
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception as error:  # The library raises no narrower type.
            raise ValueError(f"tokenizer.json cannot be read: {error}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._settings = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")

    def tokens(self, text: str) -> list[int]:
        """The ids of plain text, with no special tokens added."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode(self, prompt: Prompt, chat: bool | None) -> list[int]:
        """A string is a user's message if `chat`; None means if the model has a chat template."""
        _check_prompt(prompt)
        if isinstance(prompt, str):
            if not (self._template is not None if chat is None else chat):
                return self._tokenizer.encode(prompt).ids
            prompt = [{"role": "user", "content": prompt}]
        return self.tokens(self.render(prompt))

    def decode(self, ids: Iterable[int]) -> Iterator[str]:
        """Pieces of text. A character that spans several tokens waits for its last."""
        stream, seen, length = DecodeStream(skip_special_tokens=True), [], 0
        for token in ids:
            seen.append(token)
            if piece := stream.step(self._tokenizer, token):
                length += len(piece)
                yield piece
        if rest := self._tokenizer.decode(seen)[length:]:
            yield rest

    def render(self, messages: Conversation) -> str:
        if self._template is None:
            raise ValueError("This model has no chat template. Give it plain text, without chat.")
        try:
            template = _sandbox().from_string(_without_generation_tags(self._template))
            names = dict(messages=messages, add_generation_prompt=True, tools=None, documents=None)
            return template.render(self._special_tokens() | names)
        except (jinja2.TemplateError, TypeError, OverflowError) as error:
            raise ValueError(f"The model's chat template failed: {error}") from None

    def stop_ids(self) -> list[int]:
        """The ids that the tokenizer, the config or the generation config calls an end."""
        ends = [self._tokenizer.token_to_id(self._special_tokens().get("eos_token", ""))]
        for name in "config.json", "generation_config.json":
            value = self._json(name).get("eos_token_id")
            ends += value if isinstance(value, list) else [value]
        return sorted({end for end in ends if isinstance(end, int)})

    @functools.cached_property
    def _template(self) -> str | None:
        if "chat_template.jinja" in self._files:
            return self._files["chat_template.jinja"].decode("utf-8-sig")
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}.get("default")
        return template

    def _special_tokens(self) -> dict[str, str]:
        tokens = {k: v for k, v in self._settings.items() if k.endswith("_token")}
        tokens = {k: v.get("content") if isinstance(v, dict) else v for k, v in tokens.items()}
        return {name: token for name, token in tokens.items() if isinstance(token, str)}

    def _json(self, name: str) -> dict[str, Any]:
        with naming(name):
            return parse_json(self._files.get(name, b"{}"))


def _check_prompt(prompt: Any) -> None:
    def is_message(item: object) -> bool:
        return isinstance(item, Mapping) and {"role", "content"} <= item.keys()

    if not isinstance(prompt, str) and not (
        isinstance(prompt, list | tuple) and all(map(is_message, prompt))
    ):
        raise ValueError(
            "A prompt is a string, or a list of messages that each have a 'role' and a 'content'; "
            f"got {prompt!r:.200}. For token ids, use generate_ids."
        )
    texts = [prompt] if isinstance(prompt, str) else [str(m["content"]) for m in prompt]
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

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = fail
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment
