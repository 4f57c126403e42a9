"""Compares a checkpoint with the checksums that were written when it was saved."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jquant.checkpoint import checksums, safetensors_files
from jquant.checkpoint.checksums import crc32
from jquant.checkpoint.header import read_header
from jquant.checkpoint.hf.reader import weights_in
from jquant.checkpoint.reader import gguf_file
from jquant.checkpoint.safetensors_files import INDEX, SINGLE, read_index
from jquant.utils.errors import naming
from jquant.utils.textfiles import parse_json, read_bytes


class Verified(NamedTuple):
    """How many arrays matched, and which of the files beside them."""

    arrays: int
    files: list[str]


def verify(path: Path) -> Verified:
    """Raises unless all that has a checksum matches it, and every array has one."""
    if file := gguf_file(path):
        raise _no_checksums(file)
    entries, metadata = safetensors_files.scan(weights_in(path))
    by_file: dict[Path, dict[str, safetensors_files.Entry]] = defaultdict(dict)
    for name, entry in entries.items():
        by_file[entry.file][name] = entry
    # A checkpoint of no arrays still has its one file.
    by_file = by_file or {path / SINGLE if path.is_dir() else path: {}}
    listed = {name for file, own in by_file.items() for name in verify_shard(file, own)}
    if not path.is_dir():
        return Verified(len(entries), [])
    has_index = not (path / SINGLE).exists() and (path / INDEX).exists()
    if missing := listed - (read_index(path / INDEX) if has_index else entries).keys():
        raise _damaged(path, f"it lacks the tensor {min(missing)!r:.200}")
    with naming(path):
        files = read_header(metadata).get("files", {})
    files.pop("README.md", None)  # A model's card is there to be edited.
    for name, saved in files.items():
        if not (path / name).is_file() or crc32(read_bytes(path / name)) != saved:
            raise OSError(f"{path / name} was damaged, edited or removed after it was saved.")
    return Verified(len(entries), sorted(files))


def verify_shard(file: Path, entries: Mapping[str, safetensors_files.Entry]) -> Mapping[str, Any]:
    """Gives the checksums of tensors that the file lists, which may be of other shards too."""
    metadata = safetensors_files.scan(file)[1]
    with naming(file):
        read_header(metadata)  # A newer format may keep its checksums in another way.
    if checksums.KEY not in metadata:
        raise _no_checksums(file)
    with naming(f"{file} is damaged"):
        sums = parse_json(metadata.pop(checksums.KEY))
    if sums.get("metadata") != {key: crc32(text) for key, text in metadata.items()}:
        raise _damaged(file, "its metadata does not match its checksums")
    saved = sums["tensors"] if isinstance(sums.get("tensors"), dict) else {}
    for name, entry in entries.items():
        if crc32(entry.read()) != saved.get(name):
            raise _damaged(file, f"the tensor {name!r:.200} does not match its checksum")
    return saved


def _damaged(path: Path, cause: str) -> OSError:
    return OSError(f"{path} is damaged: {cause}. Fetch or save it again.")


def _no_checksums(file: Path) -> ValueError:
    return ValueError(
        f"{file} has no checksums, so it cannot be verified. jquant writes them into each "
        "safetensors file that it saves."
    )
