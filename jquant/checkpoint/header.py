"""The format's version, and what jquant says of a checkpoint in its safetensors metadata."""

import json
from collections.abc import Mapping
from typing import Any

from jquant.checkpoint.checksums import crc32
from jquant.checkpoint.safetensors_files import is_file_name
from jquant.utils.errors import check_choice
from jquant.utils.textfiles import parse_json

FORMAT_VERSION = 1
# Apart from the other files, since the first readers of this version refuse a path there.
_NESTED = "jquant.nested_files"


def metadata_for(tree: Any = None, files: Mapping[str, bytes] | None = None) -> dict[str, str]:
    sums = {name: crc32(content) for name, content in sorted((files or {}).items())}
    nested = {name: sums.pop(name) for name in list(sums) if "/" in name}
    header = {"format_version": FORMAT_VERSION} | ({} if tree is None else {"tree": tree})
    fields = {"jquant": header | ({"files": sums} if sums else {}), _NESTED: nested}
    texts = {key: json.dumps(each, separators=(",", ":")) for key, each in fields.items() if each}
    return {"format": "pt", **texts}


def read_header(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Empty, for another program's file. `files` has a checksum for each path in the folder."""
    if "jquant" not in metadata:
        return {}
    header = parse_json(metadata["jquant"])
    check_fields(header, ["format_version", "tree", "files"])
    files = header.get("files", {})
    if _NESTED in metadata and isinstance(files, dict):
        header["files"] = files = files | parse_json(metadata[_NESTED])
    if not (isinstance(files, dict) and all(map(is_inside, files))):
        raise ValueError(f"its 'files', {files!r:.80}, are not files of its own folder.")
    return header


def is_inside(path: str) -> bool:
    return all(map(is_file_name, path.split("/")))


def check_fields(fields: Mapping[str, Any], known: list[str]) -> None:
    version = fields.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its format_version, {version!r:.80}, is no version; it is damaged.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it is in format version {version}, from a newer jquant; this one reads version "
            f"{FORMAT_VERSION}. Upgrade jquant."
        )
    for key in fields:
        check_choice("field", key, known)
