"""Writes a checkpoint."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jquant.checkpoint import atomic, destination, safetensors_files
from jquant.checkpoint.companions import CONFIG
from jquant.checkpoint.header import metadata_for
from jquant.checkpoint.reader import MARKER
from jquant.checkpoint.reader import QUANTIZATION_CONFIG as QUANTIZATION_CONFIG
from jquant.formats.plain import PlainTensor, Tensor
from jquant.utils import limits


def write_checkpoint(
    path: str | os.PathLike[str],
    tensors: Iterable[tuple[str, Tensor]],
    *,
    files: Mapping[str, bytes] | None = None,
    tree: Any = None,
) -> None:
    """Writes a folder with `files` in it. With no config.json among them, it holds no model, and
    a `path` that ends in .safetensors becomes that one file.

    An older checkpoint there is replaced whole or not at all. Other files in its folder stay.
    """
    path, files = Path(path).expanduser(), files or {}
    if CONFIG not in files and path.suffix == ".safetensors" and not path.is_dir():
        destination.check(path)
        with atomic.replacing(path) as draft:
            write_shard(draft, tensors, tree=tree)
        return
    files = {CONFIG: destination.TREE_CONFIG, **files}
    with destination.replacing(path, files) as draft:
        safetensors_files.write(draft, _groups(tensors), metadata_for(tree, files))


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
    with destination.replacing(path.expanduser(), files) as draft:
        sizes = []
        for number, shard in enumerate(written):
            destination.link_or_copy(shard, draft / str(number))
            entries = safetensors_files.scan(shard)[0]
            sizes.append({name: entry.nbytes for name, entry in entries.items()})
        safetensors_files.name_shards(draft, sizes)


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
