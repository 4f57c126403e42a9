"""Safetensors files, alone or under an index, read one tensor at a time."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from jquant.checkpoint import checksums
from jquant.utils import limits
from jquant.utils.errors import naming
from jquant.utils.textfiles import is_present, read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 2**30

_DTYPES = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "C64": np.complex64,
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


# A slice of each of a tensor's first axes.
Box = tuple[slice, ...]
_ALL: Any = slice(None)


class Entry(NamedTuple):
    """Where a tensor lies."""

    file: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, box: Box = ()) -> np.ndarray:
        """The tensor, or a box of it, for which no other byte is read."""
        spans = [range(size)[part] for size, part in zip_longest(self.shape, box, fillvalue=_ALL)]
        # A mapping would count every page read against the process's memory.
        array = np.empty([len(span) for span in spans], self.dtype)
        starts = self._run_starts(spans) if array.size else []
        runs = array.reshape(-1).view(np.uint8).reshape(len(starts), -1 if starts else 0)
        with open(self.file, "rb", buffering=0) as file:
            for start, run in zip(starts, runs, strict=True):
                file.seek(self.offset + start * self.dtype.itemsize)
                while len(run):
                    if not (count := file.readinto(run.data)):
                        raise OSError(f"{self.file} was cut short while it was being read.")
                    run = run[count:]
        return array

    def _run_starts(self, spans: Sequence[range]) -> list[int]:
        """Where each unbroken run of a box's elements starts."""
        partial = [axis for axis, span in enumerate(spans) if len(span) < self.shape[axis]]
        if not partial:
            return [0]
        firsts = [*spans[: partial[-1]], *(span[:1] for span in spans[partial[-1] :])]
        return np.ravel_multi_index(np.ix_(*firsts), self.shape).ravel().tolist()


def scan(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors and the metadata of a file, or of a folder's shards."""
    if not path.is_dir():
        return _scan_file(path)
    if not is_present(path / SINGLE) and is_present(path / INDEX):
        return _scan_index(path)
    files = [path / SINGLE] if (path / SINGLE).exists() else sorted(path.glob("*.safetensors"))
    if len(files) != 1:
        raise FileNotFoundError(
            f"{path} has neither {SINGLE} nor {INDEX}. jquant reads weights from safetensors files."
        )
    return _scan_file(files[0])


def is_file_name(name: str) -> bool:
    return Path(name).name == name and name not in ("", "..")


def read_index(index: Path) -> dict[str, str]:
    """The name of each tensor's file."""
    check_fetched(index)
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise ValueError(f"{index} has no 'weight_map' from tensors to files.")
    with naming(index):
        limits.check(len(homes), limits.TENSORS, "tensors")
    for file in set(homes.values()):
        if not is_file_name(file):
            raise ValueError(f"{index} names {file!r:.200}, which is outside its folder.")
    return homes


def _scan_index(folder: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    homes = read_index(folder / INDEX)
    shards: dict[str, dict[str, Entry]] = {}
    metadata: dict[str, str] = {}
    for file in sorted(set(homes.values())):
        shards[file], more = _scan_file(folder / file)
        metadata |= more
    for name, file in homes.items():
        if name not in shards[file]:
            raise ValueError(
                f"{folder / file} lacks the tensor {name!r}, which {INDEX} puts there."
            )
    # As in transformers, a tensor that the index leaves out counts all the same.
    unlisted = {
        name: e for each in shards.values() for name, e in each.items() if name not in homes
    }
    return {name: shards[file][name] for name, file in homes.items()} | unlisted, metadata


def _scan_file(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    check_fetched(path)
    with naming(path):
        text = _header(path)
        _validate(path)
        # The library's NumPy reader has no 8-bit floats, so the checked header is read here.
        header = json.loads(text)
        metadata = header.pop("__metadata__", None) or {}
        return {name: _entry(path, 8 + len(text), name, f) for name, f in header.items()}, metadata


def _header(path: Path) -> bytes:
    """Empty if its size runs past the file, which the library will refuse."""
    with open(path, "rb") as file:
        if (size := int.from_bytes(file.read(8), "little")) > path.stat().st_size:
            return b""
        limits.check(size, limits.HEADER_BYTES, "bytes of header")
        text = file.read(size)
    limits.check(text.count(b'"data_offsets"'), limits.TENSORS, "tensors")
    return text


def _entry(path: Path, data_start: int, name: str, fields: Any) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, _]} if dtype in _DTYPES:
            check_shape(name, shape)
            return Entry(path, data_start + start, np.dtype(_DTYPES[dtype]), tuple(shape))
    raise ValueError(f"jquant cannot read the type of {name!r:.200}: {fields!r:.80}.")


def check_shape(name: str, shape: Sequence[int]) -> None:
    """The file's size bounds neither the number of axes, nor those beside an empty one."""
    if len(shape) > limits.AXES or math.prod(filter(None, shape)) > 2**48:
        raise ValueError(f"{name!r:.200} has the shape {shape!r:.80}, which no real tensor has.")


def check_fetched(path: Path) -> None:
    if not is_present(path):
        raise FileNotFoundError(f"{path} does not exist, so the checkpoint is missing or partial.")
    with open(path, "rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise OSError(f"{path} is a Git LFS pointer, not the weights. Run 'git lfs pull'.")


def _validate(path: Path) -> None:
    """Has the library check every size in the header against the file."""
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise OSError(
            f"{path} is truncated, damaged or not a safetensors file ({error}). Fetch it again."
        ) from None


def write(
    folder: Path, groups: Iterable[Mapping[str, np.ndarray]], metadata: dict[str, str]
) -> None:
    """Writes shards as they fill, keeping each group of tensors in one shard."""
    shards: list[dict[str, int]] = []
    pending: dict[str, np.ndarray] = {}
    size = 0

    def flush() -> None:
        write_file(folder / str(len(shards)), pending, metadata)
        shards.append({name: array.nbytes for name, array in pending.items()})
        pending.clear()

    for group in groups:
        group_size = sum(array.nbytes for array in group.values())
        if pending and size + group_size > SHARD_BYTES:
            flush()
            size = 0
        pending |= group
        size += group_size
    flush()
    name_shards(folder, shards)


def write_file(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    storable = set(map(np.dtype, _DTYPES.values()))
    for name, array in arrays.items():
        if array.dtype not in storable:
            raise ValueError(f"Cannot save {name!r}: safetensors has no type {array.dtype}.")
    path.touch()
    mode = path.stat().st_mode  # The library's own file would ignore the umask.
    try:
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        safetensors.numpy.save_file(contiguous, path, checksums.added(metadata, contiguous.items()))
    except safetensors.SafetensorError as error:
        raise _write_error(error) from None
    os.chmod(path, mode)
    with naming("The checkpoint could not be read back"):
        _sort_metadata(path)


def _sort_metadata(path: Path) -> None:
    """The library writes it in a random order, so equal checkpoints would differ in their bytes."""
    header = json.loads(text := _header(path))
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    ordered = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    assert len(ordered) <= len(text)
    with open(path, "r+b") as file:
        file.seek(8)
        file.write(ordered.ljust(len(text)))


def _write_error(error: safetensors.SafetensorError) -> OSError:
    """The library gives the system's error only as text."""
    code = re.search(r"os error (\d+)", str(error))
    return OSError(int(code[1]), os.strerror(int(code[1]))) if code else OSError(str(error))


def name_shards(folder: Path, shards: list[dict[str, int]]) -> None:
    if len(shards) == 1:
        os.rename(folder / "0", folder / SINGLE)
        return
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        os.rename(folder / str(number), folder / file)
        homes |= dict.fromkeys(shard, file)
    total = sum(sum(shard.values()) for shard in shards)
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
