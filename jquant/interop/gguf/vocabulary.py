"""A folder's tokenizer files as GGUF's metadata; the inverse of `tokenizer.to_files`."""

import re
from collections.abc import Mapping
from typing import Any

from jquant.checkpoint.gguf.tokenizer import PREFIX, SPECIAL_TOKENS, SPLITTERS, Json, Kind
from jquant.models.generation.tokenizer import Tokenizer
from jquant.utils.textfiles import parse_json

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def to_metadata(files: Mapping[str, bytes], size: int) -> dict[str, Any]:
    """The metadata for a model whose table has `size` rows."""
    if "tokenizer.json" not in files:
        return {PREFIX + "model": "none"}
    text, tokenizer = Tokenizer(files), parse_json(files["tokenizer.json"])
    if (kind := tokenizer["model"].get("type", "BPE")) != "BPE":
        raise _refusal(f"a {kind} tokenizer")
    tokens, kinds = _tokens(tokenizer, size)
    pieces = tokenizer["model"].get("byte_fallback")
    keys = _pieces(tokenizer, tokens, text) if pieces else _bytes(tokenizer)
    keys |= {"tokens": tokens, "token_type": list(map(int, kinds)), **_special_ids(text, tokens)}
    template = {"tokenizer.chat_template": text._template} if text._template else {}
    return {PREFIX + key: value for key, value in keys.items()} | template


def _tokens(tokenizer: Json, size: int) -> tuple[list[str], list[Kind]]:
    model = tokenizer["model"]
    known = {
        index: (
            token,
            Kind.BYTE if model.get("byte_fallback") and _BYTE.fullmatch(token) else Kind.NORMAL,
        )
        for token, index in model["vocab"].items()
    }
    for added in tokenizer.get("added_tokens", []):
        kind = Kind.CONTROL if added["special"] else Kind.USER_DEFINED
        known[added["id"]] = added["content"], kind
    if max(known) >= size:
        raise ValueError(f"The tokenizer has the id {max(known)}, but the model only {size} rows.")
    rows = [known.get(index, (f"[PAD{index}]", Kind.UNUSED)) for index in range(size)]
    return [token for token, _ in rows], [kind for _, kind in rows]


def _merges(tokenizer: Json) -> list[list[str]]:
    return [m.split(" ") if isinstance(m, str) else m for m in tokenizer["model"]["merges"]]


def _bytes(tokenizer: Json) -> Json:
    cutter = tokenizer.get("pre_tokenizer") or {}
    steps = list(map(_essence, cutter.get("pretokenizers", [cutter])))
    for name, splitter in SPLITTERS.items():
        if steps == list(map(_essence, splitter.steps())):
            return {"model": "gpt2", "pre": name, "merges": list(map(" ".join, _merges(tokenizer)))}
    raise _refusal(f"the pre-tokenizer {cutter!r:.200}")


def _essence(step: Json) -> Json:
    """A step of a pre-tokenizer, with its defaults, and without what bears only on offsets."""
    defaults = {"use_regex": True} if step.get("type") == "ByteLevel" else {}
    return defaults | step | {"trim_offsets": None}


def _pieces(tokenizer: Json, tokens: list[str], text: Tokenizer) -> Json:
    merges = _merges(tokenizer)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return {
        "model": "llama",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": text._tokenizer.encode("a", add_special_tokens=False).tokens != ["a"],
    }


def _special_ids(text: Tokenizer, tokens: list[str]) -> Json:
    named, index = text._special_tokens(), {token: number for number, token in enumerate(tokens)}
    ids = {key: index[named[f]] for key, f in SPECIAL_TOKENS.items() if named.get(f) in index}
    ends = [end for end in text.stop_ids() if end != ids.get("eos") and 0 <= end < len(tokens)]
    ids |= zip([key for key in ("eos", "eot", "eom") if key not in ids], ends, strict=False)
    framed = text._tokenizer.encode("a")
    keys: Json = {"add_bos_token": False, "add_eos_token": False}
    for key, place in ("bos", 0), ("eos", -1):
        if framed.ids and framed.special_tokens_mask[place]:
            keys[f"add_{key}_token"], ids[key] = True, framed.ids[place]
    return keys | {f"{key}_token_id": number for key, number in ids.items()}


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"jquant knows no GGUF name for {what}, so llama.cpp would split text differently. "
        "Export with '--to compressed-tensors', or from a folder without tokenizer.json."
    )
