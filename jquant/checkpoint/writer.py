"""Writes a checkpoint."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jquant.checkpoint import atomic, safetensors_files
from jquant.checkpoint.header import metadata_for
from jquant.checkpoint.reader import COMPANIONS, CONFIG, MARKER, QUANTIZATION_CONFIG
from jquant.formats.plain import PlainTensor, Tensor
from jquant.utils import limits
from jquant.utils.textfiles import read_json

_TREE_CONFIG = {"quantization_config": QUANTIZATION_CONFIG}
_TREE_FILES = {CONFIG: json.dumps(_TREE_CONFIG).encode()}


def write_checkpoint(
    path: str | os.PathLike[str],
    tensors: Iterable[tuple[str, Tensor]],
    *,
    files: Mapping[str, bytes] | None = None,
    tree: Any = None,
) -> None:
    """Writes a folder with `files` in it; or, if `path` ends in .safetensors, that one file.

    An older checkpoint there is replaced whole or not at all. Other files in its folder stay.
    """
    path = Path(path).expanduser()
    check_destination(path)
    if files is None and (path / CONFIG).exists() and read_json(path / CONFIG) != _TREE_CONFIG:
        raise FileExistsError(
            f"{path / CONFIG} describes a model, and saving a tree there would lose it. "
            "Choose another folder, or use the model's own `save`."
        )
    with atomic.replacing(path) as draft:
        if files is None and path.suffix == ".safetensors" and not path.is_dir():
            write_shard(draft, tensors, tree=tree)
            return
        draft.mkdir()
        safetensors_files.write(draft, _groups(tensors), metadata_for(tree, files or _TREE_FILES))
        _add_files(draft, files, old=path)


def write_shard(
    path: Path,
    tensors: Iterable[tuple[str, Tensor]],
    files: Mapping[str, bytes] | None = None,
    tree: Any = None,
) -> None:
    """Of `files`, which will lie beside it, it keeps the checksums."""
    arrays = {name: array for group in _groups(tensors) for name, array in group.items()}
    safetensors_files.write_file(path, arrays, metadata_for(tree, files))


def assemble(path: Path, written: Sequence[Path], files: Mapping[str, bytes]) -> None:
    """As `write_checkpoint`, from what `write_shard` wrote. Those files stay where they are."""
    path = path.expanduser()
    check_destination(path)
    with atomic.replacing(path) as draft:
        draft.mkdir()
        sizes = []
        for number, shard in enumerate(written):
            _link_or_copy(str(shard), str(draft / str(number)))
            sizes.append(
                {name: entry.nbytes for name, entry in safetensors_files.scan(shard)[0].items()}
            )
        safetensors_files.name_shards(draft, sizes)
        _add_files(draft, files, old=path)


def check_destination(path: Path) -> None:
    """Refuses to overwrite anything but a checkpoint that jquant wrote."""
    path = path.expanduser()
    if os.path.ismount(path.resolve()):
        raise OSError(f"{path} is a mount point, which cannot be replaced. Name a folder in it.")
    if path.exists() and not (path.is_dir() and not any(path.iterdir())) and not _is_ours(path):
        raise FileExistsError(
            f"{path} exists and is not a jquant checkpoint, so it is left alone. "
            "Choose a new or empty folder."
        )


def _is_ours(path: Path) -> bool:
    try:
        fields = read_json(path / CONFIG).get("quantization_config") if path.is_dir() else None
        if isinstance(fields, dict):
            return fields.get("quant_method") == "jquant"
        named = (
            path.is_file()
            or (path / safetensors_files.SINGLE).exists()
            or (path / safetensors_files.INDEX).exists()
        )
        return named and "jquant" in safetensors_files.scan(path)[1]
    except (OSError, ValueError):
        return False


def _add_files(draft: Path, files: Mapping[str, bytes] | None, old: Path) -> None:
    for name, content in (files or _TREE_FILES).items():
        (draft / name).write_bytes(content)
    # Another model's tokenizer must not outlive it.
    _keep_other_files(old, draft, outdated=() if files is None else COMPANIONS)


def _groups(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, np.ndarray]]:
    seen: set[str] = set()
    for name, tensor in tensors:
        if isinstance(tensor, PlainTensor):
            group = {name: MARKER} | {f"{name}.{k}": part for k, part in tensor.to_arrays().items()}
        else:
            group = {name: tensor}
        if repeated := seen & group.keys():
            raise ValueError(f"Two tensors would both be saved as {min(repeated)!r}. Rename one.")
        seen |= group.keys()
        limits.check(len(seen), limits.TENSORS, "tensors")
        yield group


def _keep_other_files(old: Path, draft: Path, outdated: Iterable[str]) -> None:
    def ours(folder: str, names: list[str]) -> set[str]:
        if Path(folder) != old:
            return set()
        weights = {file.name for file in old.glob("model-*-of-*.safetensors")}
        return {CONFIG, safetensors_files.SINGLE, safetensors_files.INDEX, *outdated, *weights}

    if old.is_dir():
        shutil.copytree(old, draft, True, ours, _link_or_copy, dirs_exist_ok=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
