"""Builds from a model's files the tokenizer that transformers' `AutoTokenizer` would.

tokenizer.json is not the last word. The class that a config names keeps only its vocabulary and
brings steps of its own, and three other files can add tokens.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken

from jquant.checkpoint.gguf.splitters import SPLITTERS
from jquant.checkpoint.gguf.tokenizer import SPACE, Json, piece_steps
from jquant.utils.errors import naming
from jquant.utils.textfiles import decode_text, parse_json

SETTINGS = "tokenizer_config.json"
_OLD_SETTINGS = "special_tokens_map.json"
# In the order in which they are added, which decides the ids of those that are new.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_END = "<|endoftext|>"


class _Class(NamedTuple):
    """One of transformers' tokenizer classes.

    Attributes:
        steps: From the settings, the normalizer, pre-tokenizer and decoder of tokenizer.json.
        defaults: Settings that hold unless a file says otherwise.
        bytewise: Whether its vocabulary is byte-level, rather than SentencePiece's.
    """

    steps: Callable[[Json], Json]
    defaults: Json
    bytewise: bool


def _byte_steps(splitter: str) -> Callable[[Json], Json]:
    return lambda settings: SPLITTERS[splitter].fields(bool(settings.get("add_prefix_space")))


def _llama_steps(settings: Json) -> Json:
    prefixed = settings.get("add_prefix_space") is not False
    return piece_steps(prefixed, legacy=bool(settings.get("legacy")))


_PIECES = dict(unk_token="<unk>", bos_token="<s>", eos_token="</s>")
_INFILL = dict(prefix="PRE", middle="MID", suffix="SUF", eot="EOT")
_CLASSES = {
    "GPT2Tokenizer": _Class(_byte_steps("gpt-2"), dict.fromkeys(_PIECES, _END), True),
    "Qwen2Tokenizer": _Class(
        _byte_steps("qwen2"), dict(unk_token=_END, eos_token=_END, pad_token=_END), True
    ),
    "LlamaTokenizer": _Class(_llama_steps, _PIECES, False),
    "CodeLlamaTokenizer": _Class(
        lambda settings: _llama_steps(settings | {"legacy": False}),
        _PIECES
        | {f"{role}_token": f"{SPACE}<{name}>" for role, name in _INFILL.items()}
        | {"fill_token": "<FILL_ME>"},
        False,
    ),
}
# By model type, the class where no file names one; and the class whatever a file names.
_USUAL_CLASS = {"gpt2": "GPT2Tokenizer", **dict.fromkeys(["qwen3", "qwen3_moe"], "Qwen2Tokenizer")}
_BY_THE_FILE = "mistral", "ministral", "mixtral", "phi3", "olmo2", "granite", "granitemoe"
_FORCED_CLASS = {"qwen2": "Qwen2Tokenizer", **dict.fromkeys(_BY_THE_FILE, "TokenizersBackend")}


def has_tokenizer(files: Mapping[str, bytes]) -> bool:
    return "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= files.keys()


def build(files: Mapping[str, bytes]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role, such as `bos_token`."""
    settings = read_settings(files)
    kind = _CLASSES.get(_class_name(settings, read_json(files, "config.json")))
    if "tokenizer.json" in files:
        tokenizer = _from_json(files["tokenizer.json"])
        kind = kind if kind and _suits(kind, tokenizer) else None
    else:
        tokenizer = _from_merges(files, kind)
    settings = (kind.defaults if kind else {}) | settings
    source = SETTINGS if _OLD_SETTINGS not in files else f"{SETTINGS} or {_OLD_SETTINGS}"
    with failing_as(f"The special tokens in {source} cannot be read"):
        named, unnamed = _special_tokens(settings)
    listed = _listed_tokens(files, settings, tokenizer, [*named.values(), *unnamed])
    if kind:
        tokenizer = _rebuilt(tokenizer, kind, settings)
    _add_tokens(tokenizer, listed, named, unnamed)
    if kind is _CLASSES["Qwen2Tokenizer"]:  # It adds them again, without their flags.
        tokenizer.add_special_tokens([token.content for token in (*named.values(), *unnamed)])
    roles = {role: token.content for role, token in named.items()}
    if "tokenizer.json" not in files:
        _frame(tokenizer, settings, roles)
    elif kind is _CLASSES["CodeLlamaTokenizer"]:
        _frame(tokenizer, {"add_bos_token": True}, roles)
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return tokenizer, roles


def read_json(files: Mapping[str, bytes], name: str) -> Json:
    with naming(name):
        return parse_json(files.get(name, b"{}"))


def read_settings(files: Mapping[str, bytes]) -> Json:
    """The older file wins, unless the newer one lists the added tokens."""
    old, settings = read_json(files, _OLD_SETTINGS), read_json(files, SETTINGS)
    return settings if "added_tokens_decoder" in settings else settings | old


@contextmanager
def failing_as(words: str) -> Iterator[None]:
    """A template can raise anything. tokenizers raises `Exception`, or panics past it."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"{words}: {cause or type(error).__name__:.500}") from None


def _class_name(settings: Json, config: Json) -> str:
    model_type = str(config.get("model_type"))
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = _FORCED_CLASS.get(model_type) or named or _USUAL_CLASS.get(model_type)
    return str(name).removesuffix("Fast")


def _suits(kind: _Class, tokenizer: tokenizers.Tokenizer) -> bool:
    """On another kind of vocabulary, the steps of a class would lose every space."""
    if not isinstance(tokenizer.model, tokenizers.models.BPE):
        return False
    bytewise = "ByteLevel" in repr((tokenizer.pre_tokenizer, tokenizer.decoder))
    return bytewise if kind.bytewise else not bytewise and tokenizer.token_to_id(SPACE) is not None


def _from_json(data: bytes) -> tokenizers.Tokenizer:
    source = decode_text(data, "tokenizer.json")
    with failing_as("tokenizer.json cannot be read"):
        tokenizer = tokenizers.Tokenizer.from_str(source)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _from_merges(files: Mapping[str, bytes], kind: _Class | None) -> tokenizers.Tokenizer:
    if not has_tokenizer(files):
        raise ValueError(
            "This model has no tokenizer.json, so it cannot take text. Put that file with its "
            "weights (transformers' save_pretrained writes it), or use generate_ids."
        )
    if kind is None:
        raise ValueError(
            f"vocab.json and merges.txt do not say how text is split, and the tokenizer_class in "
            f"{SETTINGS} is none of {', '.join(_CLASSES)}. Put a tokenizer.json beside them."
        )
    lines = decode_text(files["merges.txt"], "merges.txt").split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and line[:8] != "#version"]
    vocabulary = read_json(files, "vocab.json")
    with failing_as("vocab.json and merges.txt cannot be read"):
        return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))


def _rebuilt(old: tokenizers.Tokenizer, kind: _Class, settings: Json) -> tokenizers.Tokenizer:
    """The same vocabulary and frame, with the steps of a class, and no added token."""
    empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    new = tokenizers.Tokenizer.from_str(json.dumps(kind.steps(settings) | empty))
    model = old.model
    model.dropout = model.unk_token = None
    model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.ignore_merges = False
    model.byte_fallback = model.fuse_unk = not kind.bytewise
    new.model = model
    if old.post_processor is not None:
        new.post_processor = old.post_processor
    return new


def _token(value: Any, **flags: bool) -> AddedToken:
    fields = value if isinstance(value, dict) else {"content": value}
    if not isinstance(fields.get("content"), str):
        raise ValueError(f"{value!r:.80} is neither text nor an object with a 'content'")
    return AddedToken(fields["content"], **{f: fields[f] for f in _FLAGS if f in fields} | flags)


def _special_tokens(settings: Json) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Those that have a role, and the rest."""
    named = {role: settings[role] for role in _ROLES if settings.get(role) is not None}
    named |= {
        key: value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        named, extra = named | extra, []
    if not isinstance(extra, list):
        raise ValueError(f"{extra!r:.80} is not a list of tokens")
    roles = {role: _token(value, special=True) for role, value in named.items()}
    return roles, [_token(value, special=True) for value in extra]


def _listed_tokens(
    files: Mapping[str, bytes],
    settings: Json,
    tokenizer: tokenizers.Tokenizer,
    special: list[AddedToken],
) -> list[AddedToken]:
    """The added tokens that the files give with an id, in that order."""
    if "added_tokens_decoder" in settings:
        with failing_as(f"The added_tokens_decoder in {SETTINGS} cannot be read"):
            if not isinstance(given := settings["added_tokens_decoder"], dict):
                raise ValueError(f"{given!r:.80} does not map ids to tokens")
            listed = {int(index): _token(value) for index, value in given.items()}
    else:
        names, older = {token.content for token in special}, read_json(files, "added_tokens.json")
        with failing_as("added_tokens.json cannot be read"):
            listed = {int(i): _token(text, special=text in names) for text, i in older.items()}
        listed |= tokenizer.get_added_tokens_decoder()
    return [listed[index] for index in sorted(listed)]


def _add_tokens(
    tokenizer: tokenizers.Tokenizer,
    listed: list[AddedToken],
    named: dict[str, AddedToken],
    unnamed: list[AddedToken],
) -> None:
    """A token that is not in the vocabulary takes the next free id."""
    present = tokenizer.get_added_tokens_decoder().values()
    special = {token.content for token in (*named.values(), *present) if token.special}
    for token in listed:
        token.special = token.special or token.content in special
    known = {token.content for token in (*listed, *present)}
    new = [token for token in (*named.values(), *unnamed) if token.content not in known]
    with failing_as(f"The added tokens in tokenizer.json and {SETTINGS} cannot be used"):
        tokenizer.add_tokens(listed + new)


def _frame(tokenizer: tokenizers.Tokenizer, settings: Json, roles: dict[str, str]) -> None:
    """`add_bos_token` and `add_eos_token` count only where there is no tokenizer.json."""
    ends = [end for end in ("bos_token", "eos_token") if settings.get(f"add_{end}")]
    ids = {end: tokenizer.token_to_id(roles[end]) for end in ends if roles.get(end)}
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=[part for part in ("bos_token", "$A", "eos_token") if part in ("$A", *ids)],
        special_tokens=list(ids.items()),
    )
