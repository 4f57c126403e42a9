"""A folder's tokenizer files as GGUF's metadata; the inverse of `tokenizer.to_files`."""

import json
from collections.abc import Mapping
from typing import Any

from jquant.checkpoint.gguf.splitters import SPLITTERS
from jquant.checkpoint.gguf.tokenizer import (
    BYTE,
    NAME,
    OVERRIDES,
    PREFIX,
    SPACE,
    SPECIAL_TOKENS,
    TEMPLATE,
    Json,
    Kind,
    to_fields,
)
from jquant.models.generation.tokenizer import Tokenizer
from jquant.models.generation.tokenizer_files import has_tokenizer, read_json, read_settings


def to_metadata(files: Mapping[str, bytes], size: int) -> dict[str, Any]:
    """The metadata for a model whose table has `size` rows."""
    if not has_tokenizer(files):
        return {PREFIX + "model": "none"}
    tokenizer = Tokenizer(files)
    fields = json.loads(tokenizer._tokenizer.to_str())
    if (kind := fields["model"]["type"]) != "BPE":
        raise _refusal(f"a {kind} tokenizer")
    # A config may name a token, such as one for padding, that the model has no row for.
    fields["added_tokens"] = [token for token in fields["added_tokens"] if token["id"] < size]
    tokens, kinds = _tokens(fields, size)
    if fields["model"]["byte_fallback"]:
        keys = _pieces(fields, tokens, tokenizer)
    else:
        keys = _bytes(fields, read_json(files, "tokenizer.json"))
    keys |= {"tokens": tokens, "token_type": list(map(int, kinds))}
    keys |= _special_ids(tokenizer, tokens)
    metadata = {PREFIX + key: value for key, value in keys.items()}
    metadata |= {TEMPLATE: tokenizer.template} if tokenizer.template else {}
    if any(token["content"] == "<|user|>" and token["rstrip"] for token in fields["added_tokens"]):
        metadata[NAME] = "phi3"  # Only for this name does llama.cpp let tokens eat spaces.
    return metadata | {OVERRIDES: json.dumps(_overrides(tokenizer, fields, metadata))}


def _tokens(fields: Json, size: int) -> tuple[list[str], list[Kind]]:
    model = fields["model"]
    known = {
        index: (
            token,
            Kind.BYTE if model["byte_fallback"] and BYTE.fullmatch(token) else Kind.NORMAL,
        )
        for token, index in model["vocab"].items()
    }
    for added in fields["added_tokens"]:
        kind = Kind.CONTROL if added["special"] else Kind.USER_DEFINED
        known[added["id"]] = added["content"], kind
    if (last := max(known, default=0)) >= size:
        raise ValueError(f"The tokenizer has the id {last}, but the model only {size} rows.")
    rows = [known.get(index, (f"[PAD{index}]", Kind.UNUSED)) for index in range(size)]
    return [token for token, _ in rows], [kind for _, kind in rows]


def _merges(fields: Json) -> list[str]:
    """A pair with a space in it cannot be written. Nor is it used: spaces are spelt otherwise."""
    return [merge for merge in map(" ".join, fields["model"]["merges"]) if merge.count(" ") == 1]


def _bytes(fields: Json, written: Json) -> Json:
    """llama.cpp's names stand for what tokenizer.json says, whatever a class makes of it."""
    cutters = [each.get("pre_tokenizer") or {} for each in (written, fields)]
    whole_words = bool(fields["model"].get("ignore_merges"))
    nearest = sorted(SPLITTERS.items(), key=lambda item: item[1].whole_words != whole_words)
    for cutter in cutters:
        steps = list(map(_essence, cutter.get("pretokenizers", [cutter])))
        for name, splitter in nearest:
            if steps == list(map(_essence, splitter.steps())):
                return {"model": "gpt2", "pre": name, "merges": _merges(fields)}
    raise _refusal(f"the pre-tokenizer {cutters[-1]!r:.200}")


def _essence(step: Json) -> Json:
    """A step of a pre-tokenizer, with its defaults, and without what bears only on offsets."""
    defaults = {"use_regex": True} if step.get("type") == "ByteLevel" else {}
    covers_all = str(step.get("pattern", {}).get("Regex")).endswith(r"|\s+")
    if covers_all and (step.get("behavior"), step.get("invert")) == ("Removed", True):
        # It keeps only the matches, and nothing lies between those.
        step = step | {"behavior": "Isolated", "invert": False}
    return defaults | step | {"trim_offsets": None}


def _pieces(fields: Json, tokens: list[str], tokenizer: Tokenizer) -> Json:
    """llama.cpp goes by the scores alone, which cannot tell two ways to one token apart."""
    merges = _merges(fields)
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    first = tokenizer._tokenizer.encode("a", add_special_tokens=False).tokens
    return {
        "model": "llama",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": "".join(first).startswith(SPACE),
    } | ({"merges": merges} if merges else {})


def _special_ids(tokenizer: Tokenizer, tokens: list[str]) -> Json:
    named, index = tokenizer.special_tokens, {token: number for number, token in enumerate(tokens)}
    ids = {key: index[named[f]] for key, f in SPECIAL_TOKENS.items() if named.get(f) in index}
    ends = [end for end in _stop_ids(tokenizer, len(tokens)) if end != ids.get("eos")]
    ids |= zip([key for key in ("eos", "eot", "eom") if key not in ids], ends, strict=False)
    keys: Json = {}
    for key, frame in zip(("bos", "eos"), tokenizer.frame(), strict=True):
        keys[f"add_{key}_token"] = bool(frame)
        ids |= {key: frame[0]} if frame else {}
    return keys | {f"{key}_token_id": number for key, number in ids.items()}


def _stop_ids(tokenizer: Tokenizer, size: int) -> list[int]:
    return [end for end in tokenizer.stop_ids() if 0 <= end < size]


def _overrides(tokenizer: Tokenizer, fields: Json, metadata: Json) -> Json:
    """Whatever differs between the tokenizer and the one that GGUF's own keys describe."""
    files, tokens = to_fields(metadata), metadata[PREFIX + "tokens"]
    plain, settings = files["tokenizer.json"], files["tokenizer_config.json"]
    steps = ["normalizer", "pre_tokenizer", "decoder", "added_tokens"]
    steps += ["post_processor"] * (max(map(len, tokenizer.frame())) > 1)
    options = fields["model"].keys() - {"vocab", "merges"}
    roles = dict.fromkeys(SPECIAL_TOKENS.values()) | tokenizer.special_tokens
    roles = {role: token if token in tokens else None for role, token in roles.items()}
    given = read_settings(tokenizer._files)
    roles |= {key: given.get(key) or None for key in ("split_special_tokens", "add_prefix_space")}
    return {
        "pre": metadata.get(PREFIX + "pre"),
        "steps": _changes({step: fields[step] for step in steps}, plain),
        "model": _changes({key: fields["model"][key] for key in sorted(options)}, plain["model"]),
        "settings": _changes(roles, settings),
        "ends": _stop_ids(tokenizer, len(tokens)),
    }


def _changes(new: Json, old: Json) -> Json:
    return {key: value for key, value in new.items() if value != old.get(key)}


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"jquant knows no GGUF name for {what}, so llama.cpp would split text differently. "
        "Export with '--to compressed-tensors', or from a folder without the tokenizer's files."
    )
