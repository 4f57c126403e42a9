"""Between GGUF's tokenizer metadata and a folder's tokenizer files."""

import enum
import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]
PREFIX = "tokenizer.ggml."
SPECIAL_TOKENS = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
}
SPACE = "\u2581"
# llama.cpp's defaults for SentencePiece.
_PIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# SentencePiece trains none longer.
_LONGEST_PIECE = 512

# llama.cpp stops at these whether or not the metadata says so.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"}


class Kind(enum.IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class Splitter(NamedTuple):
    """How text is cut before byte-level BPE, which GGUF gives only by a name.

    Attributes:
        pattern: Matches the pieces; None for GPT-2's own.
        digits: Whether each digit is cut off first.
        whole_words: Whether a piece that is a token skips the merges.
        composed: Whether the text is first put in Unicode's NFC form.
    """

    pattern: str | None = None
    digits: bool = False
    whole_words: bool = False
    composed: bool = False

    def steps(self) -> list[Json]:
        """The pre-tokenizers of tokenizer.json."""
        digits = {"type": "Digits", "individual_digits": True}
        split = dict(
            type="Split", pattern={"Regex": self.pattern}, behavior="Isolated", invert=False
        )
        bytewise = dict(
            type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=not self.pattern
        )
        return [*[digits] * self.digits, *[split] * bool(self.pattern), bytewise]


_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = Splitter(_WORDS.replace("DIGITS", r"\p{N}{1,3}"), whole_words=True)
_QWEN2 = Splitter(_WORDS.replace("DIGITS", r"\p{N}"), composed=True)

SPLITTERS = {
    "gpt-2": Splitter(),
    "smollm": Splitter(digits=True),
    "tekken": Splitter(_TEKKEN, whole_words=True),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
}


def to_files(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """tokenizer.json and its companions; nothing if the file has no tokenizer that we can build."""
    keys = {k.removeprefix(PREFIX): v for k, v in metadata.items() if k.startswith(PREFIX)}
    model, splitter = keys.get("model", "none"), keys.get("pre")
    if model in ("none", "no_vocab"):
        return {}
    if model != "llama" and (model != "gpt2" or str(splitter) not in SPLITTERS):
        warnings.warn(
            f"jquant cannot build GGUF's tokenizer {model!r} with the pre-tokenizer {splitter!r}. "
            "To give the model text, put its tokenizer.json beside the file.",
            stacklevel=2,
        )
        return {}
    try:
        files = _files(
            _PIECE_IDS | keys if model == "llama" else keys, metadata.get("tokenizer.chat_template")
        )
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"its tokenizer is incomplete or damaged ({error!r:.120}).") from None
    return {name: json.dumps(fields, ensure_ascii=False).encode() for name, fields in files.items()}


def _files(keys: Json, template: str | None) -> dict[str, Json]:
    tokens = keys["tokens"]
    kinds = keys.get("token_type", [Kind.NORMAL] * len(tokens))
    added = [
        dict(id=index, content=token, special=kind != Kind.USER_DEFINED)
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
    ]
    ids = {
        name: keys[f"{name}_token_id"]
        for name in (*SPECIAL_TOKENS, "eot", "eom")
        if f"{name}_token_id" in keys
    }
    ends = {ids[name] for name in ("eos", "eot", "eom") if name in ids}
    ends |= {token["id"] for token in added if token["content"] in _ENDS}
    named = {field: tokens[ids[name]] for name, field in SPECIAL_TOKENS.items() if name in ids}
    body = _pieces(keys, named.get("unk_token")) if keys["model"] == "llama" else _bytes(keys)
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": added,
            "post_processor": _frame(keys),
            **body,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": template,
            **named,
        },
        "generation_config.json": {"eos_token_id": sorted(ends)},
    }


def _bpe(keys: Json, merges: list[Any], **options: Any) -> Json:
    vocabulary = {token: index for index, token in enumerate(keys["tokens"])}
    return {"type": "BPE", "vocab": vocabulary, "merges": merges, **options}


def _bytes(keys: Json) -> Json:
    splitter = SPLITTERS[keys["pre"]]
    return {
        "normalizer": {"type": "NFC"} if splitter.composed else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitter.steps()},
        "decoder": splitter.steps()[-1],
        "model": _bpe(keys, keys["merges"], ignore_merges=splitter.whole_words),
    }


def _pieces(keys: Json, unknown: str | None) -> Json:
    """SentencePiece joins whichever neighbours make the token with the highest score."""
    scores = dict(zip(keys["tokens"], keys["scores"], strict=True))
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(scores, key=lambda token: -scores[token])
        for cut in range(1, min(len(token), _LONGEST_PIECE))
        if token[:cut] in scores and token[cut:] in scores
    ]
    prefixed = bool(keys.get("add_space_prefix", True))
    inward: list[Json] = [{"type": "Prepend", "prepend": SPACE}] * prefixed
    inward += [_replace(" ", SPACE)]
    outward = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    outward += [dict(type="Strip", content=" ", start=1, stop=0)] * prefixed
    return {
        "normalizer": {"type": "Sequence", "normalizers": inward},
        "decoder": {"type": "Sequence", "decoders": outward},
        "model": _bpe(keys, merges, byte_fallback=True, fuse_unk=True, unk_token=unknown),
    }


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _frame(keys: Json) -> Json:
    """The post-processor that puts the first and the last token around a text."""
    usual = keys["model"] == "llama" or SPLITTERS[keys["pre"]].whole_words
    wanted = {"bos": keys.get("add_bos_token", usual), "eos": keys.get("add_eos_token", False)}
    ids = {name: keys[f"{name}_token_id"] for name, add in wanted.items() if add}
    before, after = ([{"SpecialToken": {"id": n, "type_id": 0}}] * (n in ids) for n in wanted)
    first, second = ([*before, {"Sequence": {"id": text, "type_id": 0}}, *after] for text in "AB")
    special = {n: {"id": n, "ids": [i], "tokens": [keys["tokens"][i]]} for n, i in ids.items()}
    return dict(
        type="TemplateProcessing", single=first, pair=first + second, special_tokens=special
    )
