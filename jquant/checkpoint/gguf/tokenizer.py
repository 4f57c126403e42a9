"""Between GGUF's tokenizer metadata and a folder's tokenizer files."""

import enum
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from jquant.checkpoint.gguf.splitters import SPLITTERS, Splitter
from jquant.utils.errors import naming
from jquant.utils.textfiles import parse_json

Json = dict[str, Any]
PREFIX = "tokenizer.ggml."
TEMPLATE, NAME = "tokenizer.chat_template", "general.name"
# Our exports keep here, as JSON, what GGUF has no key for, such as a token that eats spaces.
OVERRIDES = "tokenizer.jquant.overrides"
SPECIAL_TOKENS = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
}
SPACE = "\u2581"
BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_SETTINGS, _GENERATION = "tokenizer_config.json", "generation_config.json"
_ANY_CLASS = Splitter().tokenizer_class
# llama.cpp's defaults for SentencePiece.
_PIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# SentencePiece trains none longer.
_LONGEST_PIECE = 512

# llama.cpp stops at these whether or not the metadata says so.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"}
_HARMONY_ENDS = {"<|return|>", "<|call|>"}


class Kind(enum.IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


_ADDED = {Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED}


def to_files(
    metadata: Mapping[str, Any], beside: Mapping[str, bytes] | None = None
) -> dict[str, bytes]:
    """tokenizer.json and its companions.

    If we cannot build the tokenizer, they are the files `beside` the GGUF file, with its chat
    template, special tokens and stop ids wherever they give none.
    """
    keys, beside = _keys(metadata), dict(beside or {})
    model, splitter = keys.get("model", "none"), keys.get("pre")
    if model == "llama" or (model == "gpt2" and str(splitter) in SPLITTERS):
        return _encoded(to_fields(metadata))
    found = "tokenizer.json" in beside or "vocab.json" in beside
    if model not in ("none", "no_vocab"):
        advice = "To give the model text, put its tokenizer.json beside the file."
        warnings.warn(
            f"jquant cannot build GGUF's tokenizer {model!r:.80} with the pre-tokenizer "
            f"{splitter!r:.80}. {'It uses the one beside the file.' if found else advice}",
            stacklevel=2,
        )
    return beside | _encoded(_completed(beside, metadata)) if found else beside


def to_fields(metadata: Mapping[str, Any]) -> dict[str, Json]:
    """The JSON in each of the files."""
    keys = _keys(metadata)
    tokens, added = _list(keys, "tokens", str), _added_tokens(keys)
    settings = _settings(metadata)
    if keys["model"] == "llama":
        splitter, body = Splitter(bos=True), _pieces(keys, settings["unk_token"])
    else:
        splitter = SPLITTERS[keys["pre"]]
        merges = _checked_merges(keys)
        body = splitter.fields() | {"model": _bpe(tokens, merges, splitter.whole_words)}
    frame = _frame(keys, splitter.bos)
    files: dict[str, Json] = {
        "tokenizer.json": {"version": "1.0", "added_tokens": added, "post_processor": frame} | body,
        _SETTINGS: {"tokenizer_class": splitter.tokenizer_class} | settings,
        _GENERATION: {"eos_token_id": _stop_ids(keys, _usual_ends(added))},
    }
    if re.search("phi-?3", str(metadata.get(NAME)).lower()):
        _as_phi3(files["tokenizer.json"], keys)
    with naming(OVERRIDES):
        _override(files, keys, metadata.get(OVERRIDES, "{}"))
    return files


def piece_steps(prefixed: bool, legacy: bool = False) -> Json:
    """The fields of tokenizer.json between text and a SentencePiece vocabulary.

    If `prefixed`, a text begins with a space; with `legacy`, so does what follows a special token.
    """
    scheme = "never" if not prefixed else "always" if legacy else "first"
    outward = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    outward += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    strip: Json = dict(type="Strip", content=" ", start=1, stop=0)
    inward = dict(type="Metaspace", replacement=SPACE, prepend_scheme=scheme, split=False)
    return {
        "normalizer": None,
        "pre_tokenizer": inward,
        "decoder": {"type": "Sequence", "decoders": [*outward, *[strip] * prefixed]},
    }


def _as_phi3(fields: Json, keys: Json) -> None:
    """Its special tokens eat the spaces after them. GGUF tells this only by the model's name."""
    for token in fields["added_tokens"]:
        token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    if keys["model"] == "llama":
        fields |= piece_steps(bool(keys.get("add_space_prefix", True)), legacy=True)


def _keys(metadata: Mapping[str, Any]) -> Json:
    keys = {k.removeprefix(PREFIX): v for k, v in metadata.items() if k.startswith(PREFIX)}
    return _PIECE_IDS | keys if keys.get("model") == "llama" else keys


def _encoded(files: Mapping[str, Json]) -> dict[str, bytes]:
    """Half of a character, which a file beside may hold, goes back as JSON's own escape."""
    return {
        name: json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace")
        for name, fields in files.items()
    }


def _damaged(key: str, cause: str) -> ValueError:
    return ValueError(f"its tokenizer is damaged: {PREFIX}{key} {cause}. Fetch it again.")


def _list(keys: Json, key: str, *types: type, length: int | None = None) -> list[Any]:
    values = keys.get(key)
    if not isinstance(values, list) or not set(map(type, values)) <= set(types):
        raise _damaged(key, f"is {values!r:.80}, not a list of {types[0].__name__}")
    if length not in (None, len(values)):
        raise _damaged(key, f"has {len(values):,} items, for {length:,} tokens")
    return values


def _id(keys: Json, name: str) -> int | None:
    """The id of a special token. Converters write -1, in 32 bits, where there is none."""
    if (index := keys.get(key := f"{name}_token_id")) in (None, -1, 2**32 - 1):
        return None
    if type(index) is not int or not 0 <= index < len(keys["tokens"]):
        raise _damaged(key, f"is {index!r:.80}, but there are {len(keys['tokens']):,} tokens")
    return index


def _added_tokens(keys: Json) -> list[Json]:
    tokens = keys["tokens"]
    kinds = _list(keys, "token_type", int, length=len(tokens)) if "token_type" in keys else []
    return [
        dict(id=index, content=tokens[index], special=kind != Kind.USER_DEFINED)
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        for index, kind in enumerate(kinds)
        if kind in _ADDED
    ]


def _settings(metadata: Mapping[str, Any]) -> Json:
    """A role that no token has is null, or else a tokenizer class would give it one."""
    keys = _keys(metadata)
    if not isinstance(template := metadata.get(TEMPLATE), str | None):
        raise ValueError(f"its {TEMPLATE} is {template!r:.80}, not text. Fetch it again.")
    ids = {role: _id(keys, name) for name, role in SPECIAL_TOKENS.items() if "tokens" in keys}
    named = {role: None if index is None else keys["tokens"][index] for role, index in ids.items()}
    tools = metadata.get(f"{TEMPLATE}.tool_use")
    both = {"default": template, "tool_use": tools}
    return {"chat_template": both if isinstance(tools, str) else template, **named}


def _usual_ends(added: list[Json]) -> list[int]:
    # In gpt-oss's format, <|end|> only ends a part of the answer.
    is_harmony = {token["content"] for token in added} >= _HARMONY_ENDS
    ends = _ENDS - {"<|end|>"} | _HARMONY_ENDS if is_harmony else _ENDS
    return [token["id"] for token in added if token["content"] in ends]


def _stop_ids(keys: Json, others: list[int]) -> list[int]:
    named = [_id(keys, name) for name in ("eos", "eot", "eom")]
    return sorted({end for end in (*named, *others) if end is not None})


def _completed(beside: Mapping[str, bytes], metadata: Mapping[str, Any]) -> dict[str, Json]:
    """The settings in the files beside, over those of the GGUF file."""
    keys, files = _keys(metadata), {}
    for name in _SETTINGS, _GENERATION:
        with naming(name):
            files[name] = parse_json(beside.get(name, b"{}"))
    if "tokens" in keys:
        _list(keys, "tokens", str)
        given = files[_GENERATION].get("eos_token_id")
        ends = [end for end in (given if isinstance(given, list) else [given]) if type(end) is int]
        ends += _usual_ends(_added_tokens(keys))
        files[_GENERATION]["eos_token_id"] = _stop_ids(keys, ends)
    for key, value in _settings(metadata).items():
        if files[_SETTINGS].get(key) is None and value is not None:
            files[_SETTINGS][key] = value
    return files


def _override(files: dict[str, Json], keys: Json, text: Any) -> None:
    """Overrides hold for the pre-tokenizer that they were written with, so an edit of it counts."""
    fields = parse_json(text if isinstance(text, str) else repr(text))
    if not fields or fields.get("pre") != keys.get("pre"):
        return
    match fields:
        case {"steps": dict(steps), "model": dict(model), "settings": dict(more), "ends": list()}:
            files["tokenizer.json"]["model"] |= model
            files["tokenizer.json"] |= steps
            files[_SETTINGS] |= more | {"tokenizer_class": _ANY_CLASS}
            files[_GENERATION]["eos_token_id"] = _stop_ids(keys, _list(fields, "ends", int))
        case _:
            raise ValueError(f"{text!r:.80} is not what jquant wrote. Export the model again.")


def _bpe(tokens: list[str], merges: list[str], whole_words: bool = False) -> Json:
    """The rows that only fill up the model's table are no tokens, and have no text."""
    count = len(tokens)
    while count and tokens[count - 1] == f"[PAD{count - 1}]":
        count -= 1
    vocabulary = dict(zip(tokens, range(count), strict=False))
    return {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": whole_words}


def _checked_merges(keys: Json) -> list[str]:
    known = set(keys["tokens"])
    for merge in (merges := _list(keys, "merges", str)):
        left, _, right = merge.partition(" ")
        if not (left in known and right in known and left + right in known):
            raise _damaged("merges", f"has {merge!r:.80}, which joins no two tokens into a third")
    return merges


def _merges_by_score(keys: Json) -> list[str]:
    """SentencePiece joins whichever neighbours make the token with the highest score."""
    tokens = keys["tokens"]
    scores, known = _list(keys, "scores", float, int, length=len(tokens)), set(tokens)
    order = sorted(range(len(tokens)), key=scores.__getitem__, reverse=True)
    # A pair is one string, as lists would keep the garbage collector busy. No text has a " " left.
    return [
        f"{left} {right}"
        for token in map(tokens.__getitem__, order)
        if " " not in token
        for cut in range(1, min(len(token), _LONGEST_PIECE))
        if (left := token[:cut]) in known and (right := token[cut:]) in known
    ]


def _pieces(keys: Json, unknown: str | None) -> Json:
    merges = _checked_merges(keys) if "merges" in keys else _merges_by_score(keys)
    model = _bpe(keys["tokens"], merges) | dict(
        byte_fallback=True, fuse_unk=True, unk_token=unknown
    )
    return piece_steps(bool(keys.get("add_space_prefix", True))) | {"model": model}


def _frame(keys: Json, usual: bool) -> Json:
    """The post-processor that puts the first and the last token around a text."""
    wanted = {"bos": keys.get("add_bos_token", usual), "eos": keys.get("add_eos_token", False)}
    ids = {n: index for n, add in wanted.items() if add and (index := _id(keys, n)) is not None}
    before, after = ([{"SpecialToken": {"id": n, "type_id": 0}}] * (n in ids) for n in wanted)
    first, second = ([*before, {"Sequence": {"id": text, "type_id": 0}}, *after] for text in "AB")
    special = {n: {"id": n, "ids": [i], "tokens": [keys["tokens"][i]]} for n, i in ids.items()}
    return dict(
        type="TemplateProcessing", single=first, pair=first + second, special_tokens=special
    )
