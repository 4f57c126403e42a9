"""Between text and ids: a model's tokenizer and its chat template."""

import functools
import itertools
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from jquant.checkpoint.companions import TOOL_TEMPLATE
from jquant.checkpoint.gguf.tokenizer import BYTE
from jquant.models.generation import chat_template, tokenizer_files
from jquant.models.generation.tokenizer_files import SETTINGS, failing_as
from jquant.utils import limits
from jquant.utils.textfiles import decode_text

Conversation = Sequence[Mapping[str, Any]]
Prompt = str | Conversation
# For the chat template.
Arguments = Mapping[str, Any] | None

_SAID = {"content", "tool_calls"}
_TEMPLATE = "chat_template.jinja"
_NO_TOKEN = 2**32 - 1
# A long prompt is first counted in slices of this many characters. A cut adds far fewer tokens than
# are allowed for it.
_SLICE, _TOKENS_OF_A_CUT = 2**16, 64


class Tokenizer:
    """Reads a model's tokenizer files, given by name."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self._tokenizer, self.special_tokens = tokenizer_files.build(files)
        added = self._tokenizer.get_added_tokens_decoder().values()
        self._unprinted = {token.content for token in added if token.special}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from any release has the files, from which the rest follows."""
        vars(self).update(vars(Tokenizer(state["_files"])))

    def tokens(self, text: str, framed: bool = False) -> list[int]:
        """The ids of plain text; if `framed`, with the special tokens that go around it."""
        _utf8(text)
        with failing_as("The model's tokenizer.json cannot encode the text"):
            return self._tokenizer.encode(text, add_special_tokens=framed).ids

    def is_chat(self, prompt: Prompt, chat: bool | None) -> bool:
        """A string is a user's message if `chat`; None means if the model has a chat template."""
        if chat not in (None, True, False):
            raise ValueError(f"chat must be True, False or None, not {chat!r:.80}.")
        return not isinstance(prompt, str) or (self.template is not None if chat is None else chat)

    def encode(
        self,
        prompt: Prompt,
        chat: bool | None,
        context: int | None = None,
        arguments: Arguments = None,
    ) -> list[int]:
        """A prompt's ids. One that is far past the `context` is refused before it is all read."""
        _check_prompt(prompt)
        if is_chat := self.is_chat(prompt, chat):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            prompt = self.render(messages, context, arguments)
        elif arguments:
            raise ValueError(
                f"template={arguments!r:.80} would have no effect, as this prompt goes through no "
                "chat template. Leave it out, or ask for chat=True."
            )
        self._check_length(text := str(prompt), context)
        if not (ids := self.tokens(text, framed=not is_chat)):
            raise ValueError(
                f"The prompt {text!r:.80} is empty as tokens, and the model's tokenizer.json adds "
                "no BOS token, so there is nothing to continue. Give it some text."
            )
        return ids

    def decode(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Pieces that join to the text of `ids`, or to what they add `after` some."""
        decoding = Decoding(self, after)
        yield from filter(None, map(decoding.add, ids))
        yield from filter(None, [decoding.rest()])

    def render(
        self, messages: Conversation, context: int | None = None, arguments: Arguments = None
    ) -> str:
        template = self.checked_template(arguments)
        # As transformers gives them, with no null field.
        given = [{key: v for key, v in message.items() if v is not None} for message in messages]
        with failing_as(
            "The prompt's messages and the template's arguments must hold only what JSON can"
        ):
            plain = json.dumps({**(arguments or {}), "messages": given}, ensure_ascii=False)
        _check_bytes(plain, context)
        source = _TEMPLATE if _TEMPLATE in self._files else SETTINGS
        with failing_as(f"The model's chat template ({source}) failed"):
            if not (text := chat_template.render(template, plain, self.special_tokens)):
                raise ValueError(
                    f"it made no text of {given!r:.80}. Check the template and the messages' "
                    "roles, or continue plain text with chat=False."
                )
            return _utf8(text).decode()

    def checked_template(self, arguments: Arguments) -> str:
        """The chat template for these arguments. A model may have a second one for tools."""
        given = {} if arguments is None else arguments
        if not isinstance(given, Mapping) or "messages" in given:
            raise ValueError(
                "template takes a dict of the chat template's arguments, other than its messages, "
                f"such as {{'enable_thinking': False}}; got {arguments!r:.80}."
            )
        template = (given.get("tools") is not None and self._named("tool_use")) or self.template
        if template is None:
            raise ValueError(
                f"This model has no chat template, in {_TEMPLATE} or {SETTINGS}. Give it plain "
                "text to continue: by generate, without chat."
            )
        for name in (name for name in given if str(name) not in template):
            warnings.warn(f"This model's chat template takes no {name!r:.80}.", stacklevel=2)
        return template

    def special_ids(self, names: Iterable[str]) -> list[int]:
        """Of those of these that are special tokens."""
        return [self._tokenizer.token_to_id(n) or 0 for n in names if n in self._unprinted]

    def start_ids(self) -> list[int]:
        """The BOS token, if the tokenizer or the chat template begins every prompt with one."""
        before, _ = self.frame()
        bos = self._tokenizer.token_to_id(self.special_tokens.get("bos_token", ""))
        if not before and bos is not None and "bos_token" in (self.template or ""):
            return [bos]
        return before

    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before a text, and those after."""
        with failing_as("The post_processor in tokenizer.json failed"):
            text = self._tokenizer.encode("", add_special_tokens=False)
            text.pad(1, pad_id=_NO_TOKEN)
            ids = self._tokenizer.post_process(text).ids
            place = ids.index(_NO_TOKEN)
        return ids[:place], ids[place + 1 :]

    def stop_ids(self) -> list[int]:
        """The ids that the tokenizer, the config or the generation config calls an end."""
        ends = [self._tokenizer.token_to_id(self.special_tokens.get("eos_token", ""))]
        for name in "config.json", "generation_config.json":
            value = tokenizer_files.read_json(self._files, name).get("eos_token_id")
            ends += value if isinstance(value, list) else [value]
        return sorted({end for end in ends if isinstance(end, int)})

    @functools.cached_property
    def template(self) -> str | None:
        return self._named("default")

    def _named(self, name: str) -> str | None:
        if _TEMPLATE in self._files:
            file = _TEMPLATE if name == "default" else TOOL_TEMPLATE
            return decode_text(self._files[file], file) if file in self._files else None
        given = tokenizer_files.read_settings(self._files).get("chat_template")
        with failing_as(f"The chat_template in {SETTINGS} cannot be read"):
            if isinstance(given, list):
                given = {entry["name"]: entry["template"] for entry in given}
            template = (given if isinstance(given, dict) else {"default": given}).get(name)
            if not isinstance(template, str | None):
                raise ValueError(f"{template!r:.80} is not text")
        return template

    def _text(self, ids: list[int]) -> str:
        with failing_as("The decoder in tokenizer.json failed"):
            return self._tokenizer.decode(ids)

    def _prints(self, token: int) -> bool:
        name = self._tokenizer.id_to_token(token)
        return name is not None and name not in self._unprinted

    def _ends_bytes(self, token: int) -> bool:
        return self._prints(token) and not BYTE.fullmatch(self._tokenizer.id_to_token(token) or "")

    def _anchor(self, ids: Sequence[int]) -> list[int]:
        """A token to stand for the text of `ids`, as a decoder strips the first space of a text.

        It is of whole characters, so that no byte that follows can change it.
        """
        if not any(map(self._prints, ids)):
            return []
        tokens = itertools.chain(reversed(ids), range(self._tokenizer.get_vocab_size(False)))
        whole = (t for t in tokens if self._ends_bytes(t) and "\ufffd" not in self._text([t]))
        return list(itertools.islice(whole, 1))

    def _check_length(self, text: str, context: int | None) -> None:
        _check_bytes(text, context)
        if context is None or len(text) <= _SLICE:
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self.tokens(text[start : start + _SLICE])) - _TOKENS_OF_A_CUT
            if count > context:
                raise ValueError(
                    f"A prompt of {len(text):,} characters, and at least {count:,} tokens, would "
                    f"exceed the model's context of {context}. Shorten it."
                )


class Decoding:
    """The text of ids that come one by one, or what they add `after` some.

    A character that spans several tokens waits for its last. So does a run of byte tokens, since
    one stray byte turns the whole run into replacement characters.
    """

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        self._tokenizer, self._seen = tokenizer, tokenizer._anchor(after)
        self._stream, self._fed = DecodeStream(self._seen, True), len(self._seen)
        self._shown = len(tokenizer._text(self._seen))

    def add(self, token: int) -> str:
        self._seen.append(token)
        if not self._tokenizer._ends_bytes(token):
            return ""
        with failing_as("The decoder in tokenizer.json failed"):
            piece = self._stream.step(self._tokenizer._tokenizer, self._seen[self._fed :]) or ""
        self._fed, self._shown = len(self._seen), self._shown + len(piece)
        return piece

    def rest(self) -> str:
        """What still waits. The tokenizer's own stream has no end, and would keep it."""
        return self._tokenizer._text(self._seen)[self._shown :]


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"A prompt or text holds {text[error.start]!a}, which is no character. Give UTF-8."
        ) from None


def _check_bytes(text: str, context: int | None) -> None:
    most = max(limits.PROMPT_BYTES, limits.PROMPT_BYTES_PER_TOKEN * (context or 0))
    if len(text) > most or len(_utf8(text)) > most:
        raise ValueError(
            f"A prompt of {len(text):,} characters is too long: for this model's context, jquant "
            f"takes at most {most:,} bytes. Shorten it."
        )


def _check_prompt(prompt: Any) -> None:
    def is_message(item: object) -> bool:
        return isinstance(item, Mapping) and "role" in item and bool(item.keys() & _SAID)

    if isinstance(prompt, str):
        return
    if not (isinstance(prompt, list | tuple) and prompt and all(map(is_message, prompt))):
        raise ValueError(
            "A prompt is a string, or a list of messages that each have a 'role' and a 'content'; "
            f"got {prompt!r:.200}. generate also takes a list of one or more prompts, and "
            "generate_ids takes token ids."
        )
    for message in prompt:
        role, content = message["role"], message.get("content")
        if not isinstance(role, str) or not isinstance(content, str | Sequence | Mapping | None):
            raise ValueError(
                f"The 'role' and the 'content' of a prompt's message must be text; got "
                f"{message!r:.200}."
            )
