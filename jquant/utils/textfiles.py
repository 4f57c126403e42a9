"""Text and JSON files, as people really save them."""

import io
import json
import os
from pathlib import Path
from typing import Any

from jquant.utils import limits
from jquant.utils.errors import naming


def is_present(path: Path) -> bool:
    """For a file that a folder may lack. Raises at a broken link, or a pipe, which would hang."""
    if os.path.lexists(path) and not path.is_file():
        kind = "a link that leads to no file" if path.is_symlink() else "not a regular file"
        raise OSError(f"{path} is {kind}. Put the file itself there, or remove it.")
    return path.is_file()


def read_bytes(path: str | os.PathLike[str], limit: int = limits.FILE_BYTES) -> bytes:
    """A pipe gives no size, so the reading itself stops at the limit too."""
    with open(path, "rb") as file, naming(path):
        limits.check(os.fstat(file.fileno()).st_size, limit, "bytes")
        data = bytearray()
        while piece := file.read(2**20):
            data += piece
            limits.check(len(data), limit, "bytes or more")
    return bytes(data)


def read_text(path: str | os.PathLike[str], limit: int = limits.TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, limit), path)


def decode_text(data: bytes, path: object) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ends."""
    encoding = json.detect_encoding(data)
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text: see byte {error.start}. Save it as UTF-8."
        ) from None


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = read_text(path, limits.HEADER_BYTES)
    with naming(path):
        return parse_json(text)


def parse_json(text: str | bytes) -> dict[str, Any]:
    """A JSON object."""
    limits.check(len(text), limits.HEADER_BYTES, "bytes of JSON")
    if not text.strip():
        raise ValueError("it is empty, where a JSON object should be.")
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. JSON has "
            "straight double quotes, no comments, and no comma after a last item."
        ) from None
    except UnicodeDecodeError as error:
        raise ValueError(f"not JSON, as byte {error.start} is not text.") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, in braces, not {value!r:.80}.")
    check_depth(value)
    return value


def check_depth(value: Any) -> None:
    """What passes is safe to walk by recursion."""
    level = [value]
    for _ in range(limits.JSON_DEPTH + 1):
        nodes = {id(node): node for node in level if isinstance(node, dict | list | tuple)}
        if not nodes:
            return
        level = [c for n in nodes.values() for c in (n.values() if isinstance(n, dict) else n)]
    raise _too_deep()


def _too_deep() -> ValueError:
    return ValueError(f"it is nested too deeply: jquant takes {limits.JSON_DEPTH} levels.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if value not in [fields.setdefault(key, value)]:  # By identity first, for NaN.
            raise ValueError(f"the key {key!r} is given twice, with different values. Keep one.")
    return fields
