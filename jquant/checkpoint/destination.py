"""What a save may replace in a folder, and what it must keep."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from jquant.checkpoint import atomic, safetensors_files
from jquant.checkpoint.checksums import crc32
from jquant.checkpoint.companions import COMPANIONS, CONFIG, TORCH_CONFIG
from jquant.checkpoint.header import read_header
from jquant.checkpoint.reader import QUANTIZATION_CONFIG
from jquant.checkpoint.safetensors_files import INDEX, SINGLE
from jquant.utils.textfiles import read_bytes, read_json

Files = Mapping[str, bytes]

# The config.json of a checkpoint that is no model.
TREE_CONFIG = json.dumps({"quantization_config": QUANTIZATION_CONFIG}).encode()
_ONLY_A_TREE = {CONFIG: TREE_CONFIG}


def check(path: Path, files: Files | None = None) -> None:
    """Refuses to overwrite what jquant did not write. `files` are to go beside the weights."""
    path = path.expanduser()
    if os.path.ismount(atomic.real_path(path)):
        raise OSError(f"{path} is a mount point, which cannot be replaced. Name a folder in it.")
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not (_config_is_ours(path) or _header(path)):
        raise FileExistsError(
            f"{path} exists and is not a jquant checkpoint, so it is left alone. "
            "Choose a new or empty folder."
        )
    if files is None:
        return
    if not path.is_dir():
        raise FileExistsError(f"{path} is a file, and this checkpoint is a folder. Go elsewhere.")
    if files[CONFIG] == TREE_CONFIG and _config(path) not in ({}, json.loads(TREE_CONFIG)):
        raise FileExistsError(
            f"{path / CONFIG} describes a model, and saving a tree there would lose it. "
            "Choose another folder, or use the model's own `save`."
        )
    listed = _listed(path)
    if files[CONFIG] != TREE_CONFIG and CONFIG not in listed:
        raise FileExistsError(
            f"{path / SINGLE} was saved as a file of its own, and this model would replace it. "
            "Choose a new or empty folder."
        )
    for name in files.keys() - listed.keys():
        _check_free(path, name, files)


@contextlib.contextmanager
def replacing(path: Path, files: Files) -> Iterator[Path]:
    """Gives a folder for the weights. With `files` and the user's own, it becomes `path`."""
    check(path, files)

    def keep(old: Path, new: Path) -> None:
        _keep_other_files(old, new, files)

    # `keep` runs before the swap, which a kill may follow, and after it, for files that came since.
    with atomic.replacing(path, salvage=keep) as draft:
        draft.mkdir()
        yield draft
        check(path, files)
        for name in {file.name for file in draft.iterdir()} - _weights(path):
            _check_free(path, name, {})
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        if path.is_dir():
            keep(path, draft)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _check_free(folder: Path, name: str, files: Files) -> None:
    parents = (folder / parent for parent in PurePosixPath(name).parents[:-1])
    taken = [p for p in parents if p.is_symlink() or (p.exists() and not p.is_dir())]
    if os.path.lexists(folder / name) and not _holds(folder / name, files.get(name)):
        taken.append(folder / name)
    if taken:
        raise FileExistsError(
            f"{taken[0]} is not part of the checkpoint there, and the new one has a file of that "
            "name. Move it away, or choose another folder."
        )


def _holds(file: Path, content: bytes | None) -> bool:
    fits = content is not None and file.is_file() and file.stat().st_size == len(content)
    return fits and file.read_bytes() == content


def _keep_other_files(old: Path, new: Path, files: Files) -> None:
    # Another model's tokenizer must not outlive it, but a tree that is saved alone replaces none.
    listed = {n: crc for n, crc in _listed(old).items() if n == CONFIG or files != _ONLY_A_TREE}
    outdated = {SINGLE, *_weights(old), *(name for name in listed if not (old / name).is_dir())}

    def left_out(folder: str, names: list[str]) -> set[str]:
        if Path(folder) != old and os.path.ismount(folder):
            raise OSError(f"{folder} is a mount point, so {old} cannot be replaced. Go elsewhere.")
        paths = {name: Path(folder, name).relative_to(old) for name in names}
        there = {
            n for n, p in paths.items() if os.path.lexists(new / p) and not _is_folder(new / p)
        }
        return there | {name for name, path in paths.items() if path.as_posix() in outdated}

    shutil.copytree(old, new, True, left_out, link_or_copy, dirs_exist_ok=True)
    for name, crc in listed.items():
        if (old / name).is_file() and not _holds(old / name, files.get(name)):
            _keep_if_edited(old / name, new / name, crc)
        for parent in PurePosixPath(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (new / parent).rmdir()  # Only if it is empty.


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _keep_if_edited(old: Path, new: Path, saved: int | None) -> None:
    crc = crc32(content := read_bytes(old))
    if crc != saved and not (copy := new.with_name(f"{new.name}.{crc:08x}.old")).exists():
        copy.write_bytes(content)
        warnings.warn(
            f"The {old.name} that this save replaces is not known to be as jquant wrote it, so it "
            f"is kept beside the new checkpoint, as {copy.name}.",
            stacklevel=2,
        )


def _listed(folder: Path) -> dict[str, Any]:
    """The files that belong to the weights there, each with its checksum if that is known."""
    header = _header(folder)
    if "files" in header:
        # The first `convert --to flax` added its files after the save.
        added = TORCH_CONFIG not in header["files"] and (folder / TORCH_CONFIG).exists()
        return dict.fromkeys([TORCH_CONFIG, *COMPANIONS] if added else []) | header["files"]
    if "tree" in header or _config(folder) == json.loads(TREE_CONFIG):
        return {CONFIG: None} if _config_is_ours(folder) else {}
    # transformers' `save_pretrained` lists none.
    return dict.fromkeys([CONFIG, *COMPANIONS] if header or _config_is_ours(folder) else [])


def _weights(folder: Path) -> set[str]:
    """The files that a load would read. Any shards beside a model.safetensors are another's."""
    if (folder / SINGLE).exists() or not (folder / INDEX).is_file():
        return {SINGLE}
    try:
        return {INDEX, *safetensors_files.read_index(folder / INDEX).values()}
    except ValueError:
        return {INDEX, *(file.name for file in folder.glob("model-*-of-*.safetensors"))}


def _header(path: Path) -> dict[str, Any]:
    """From any one of the files, so that a damaged checkpoint is known too."""
    files = (path / name for name in sorted(_weights(path) - {INDEX})) if path.is_dir() else [path]
    for file in filter(Path.is_file, files):
        with contextlib.suppress(OSError, ValueError):
            return read_header(safetensors_files.scan(file)[1])
    return {}


def _config(folder: Path) -> dict[str, Any] | None:
    """Empty if there is none, and None if it is not JSON."""
    try:
        return read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    except ValueError:
        return None


def _config_is_ours(folder: Path) -> bool:
    fields = (_config(folder) or {}).get("quantization_config")
    return isinstance(fields, dict) and fields.get("quant_method") == "jquant"
