"""Text and JSON files, as people really save them."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from jquant.errors import naming

# Far above any real config or shard index.
MAX_JSON_BYTES = 64 * 2**20


def read_text(path: str | os.PathLike[str]) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ends."""
    data = Path(path).read_bytes()
    encoding = json.detect_encoding(data)
    try:
        text = codecs.decode(data, encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text: see byte {error.start}. Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    if (size := os.path.getsize(path)) > MAX_JSON_BYTES:
        raise ValueError(f"{path} has {size} bytes, but a JSON file may have {MAX_JSON_BYTES}.")
    text = read_text(path)
    with naming(path):
        return parse_json(text)


def parse_json(text: str | bytes) -> dict[str, Any]:
    """A JSON object."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. JSON has "
            "straight double quotes, no comments, and no comma after a last item."
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply.") from None
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, in braces, not {value!r:.80}.")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if value not in [fields.setdefault(key, value)]:  # By identity first, for NaN.
            raise ValueError(f"the key {key!r} is given twice, with different values. Keep one.")
    return fields
