"""Reads a GGUF file's metadata, and where its tensors lie.

llama.cpp's own Python reader makes two NumPy arrays for each token and merge, which takes more
time and memory than all the weights of a small model do.
"""

import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jquant.checkpoint.gguf.blocks import BLOCK_TYPES, BlockType
from jquant.checkpoint.safetensors_files import Entry, check_fetched, check_shape
from jquant.utils import limits

MAGIC = b"GGUF"
FLOAT_TYPES = {0: np.dtype("<f4"), 1: np.dtype("<f2"), 30: np.dtype(ml_dtypes.bfloat16)}
SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_OTHER_TYPES = {
    **{9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S"},
    **{21: "IQ3_S", 22: "IQ2_S", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4", 41: "Q1_0"},
}


class Stored(NamedTuple):
    """A tensor's floats; or, with a `kind`, its bytes as [..., out, blocks, bytes a block]."""

    entry: Entry
    kind: BlockType | None


def find(path: Path) -> Path | None:
    """The GGUF file that `path` is, or the one model among a folder's GGUF files."""
    if path.is_file():
        with open(path, "rb") as file:
            return path if path.suffix == ".gguf" or file.read(4) == MAGIC else None
    models = {SPLIT.sub("", file.name): file for file in sorted(path.glob("*.gguf"))}
    if len(models) > 1:
        names = ", ".join(file.name for file in models.values())
        raise ValueError(f"{path} holds several GGUF files: {names}. Give the path of one.")
    return next(iter(models.values()), None)


def scan(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata and the tensors of a file, or of all the files that it was split with."""
    metadata, tensors = _scan_file(path)
    if metadata.get("split.count", 1) in (0, 1):
        return metadata, tensors
    if not (split := SPLIT.search(path.name)):
        raise ValueError("it is one part of a split model. Keep the parts' original names.")
    for number in range(1, int(split[2]) + 1):
        part = path.with_name(SPLIT.sub(rf"-{number:05}-of-\2.gguf", path.name))
        if part != path:
            more_metadata, more_tensors = _scan_file(part)
            metadata, tensors = metadata | more_metadata, tensors | more_tensors
    return metadata, tensors


def _scan_file(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    check_fetched(path)
    try:
        with open(path, "rb") as file:
            if file.read(4) != MAGIC:
                raise EOFError("it does not start with 'GGUF'")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Header(path, data).read()
    except (EOFError, UnicodeDecodeError) as error:
        raise OSError(
            f"{path} is truncated, damaged or not a GGUF file ({error}). Fetch it again."
        ) from None


class _Header:
    """A cursor that checks every size against the file before it allocates."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, len(MAGIC)

    def read(self) -> tuple[dict[str, Any], dict[str, Stored]]:
        version, tensor_count, value_count = self._unpack("IQQ")
        if version not in (2, 3):
            raise ValueError(f"its version is {version}; jquant reads little-endian GGUF 2 and 3.")
        self._expect(13 * value_count + 24 * tensor_count)
        limits.check(tensor_count, limits.TENSORS, "tensors")
        metadata = {self._string(): self._value(*self._unpack("I")) for _ in range(value_count)}
        if len(metadata) != value_count:
            raise EOFError("two values have the same key")
        infos = [self._tensor_info() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
            raise EOFError(f"its alignment is {alignment!r:.40}")
        self._at += -self._at % alignment
        tensors = {info[0]: self._stored(*info) for info in infos}
        if len(tensors) != len(infos):
            raise EOFError("two tensors have the same name")
        _check_apart(tensors, alignment)
        return metadata, tensors

    def _stored(self, name: str, shape: tuple[int, ...], type_id: int, offset: int) -> Stored:
        check_shape(name, shape)
        kind = BLOCK_TYPES.get(type_id)
        if kind is None and type_id not in FLOAT_TYPES:
            raise ValueError(
                f"{name!r} has the type {_OTHER_TYPES.get(type_id, type_id)}, which jquant does "
                "not read. Use a file in Q4_K_M, IQ4_XS, Q8_0 or the like."
            )
        if kind is not None:
            if len(shape) < 2 or 0 in shape or shape[-1] % kind.weights:
                raise EOFError(f"{name!r}, of shape {shape}, is not rows of {kind.name} blocks")
            shape = *shape[:-1], shape[-1] // kind.weights, kind.size
        entry = Entry(
            self._path, self._at + offset, FLOAT_TYPES.get(type_id, np.dtype("u1")), shape
        )
        if entry.offset + entry.nbytes > len(self._data):
            raise EOFError(f"{name!r} runs past its end")
        return Stored(entry, kind)

    def _tensor_info(self) -> tuple[Any, ...]:
        name, sizes = self._string(), self._many("Q", *self._unpack("I"))
        return name, sizes[::-1], *self._unpack("IQ")

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self._string()
        if kind in _SCALARS:
            return self._unpack(_SCALARS[kind])[0]
        if kind != _ARRAY:
            raise EOFError(f"a value has the unknown type {kind}")
        kind, count = self._unpack("IQ")
        if kind in _SCALARS:
            return list(self._many(_SCALARS[kind], count))
        limits.check(depth, limits.JSON_DEPTH, "levels of arrays")
        self._expect(8 * count)
        return [self._value(kind, depth + 1) for _ in range(count)]

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode()

    def _many(self, code: str, count: int) -> tuple[Any, ...]:
        data = self._take(count * struct.calcsize("<" + code))
        return struct.unpack(f"<{count}{code}", data)

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack("<" + codes, self._take(struct.calcsize("<" + codes)))

    def _take(self, size: int) -> bytes:
        self._expect(size)
        start, self._at = self._at, self._at + size
        return self._data[start : self._at]

    def _expect(self, size: int) -> None:
        """Raises unless the header can have this many more bytes."""
        if (end := self._at + size) > len(self._data):
            raise EOFError("its header runs past its end")
        if end > limits.HEADER_BYTES:
            limits.check(end, limits.HEADER_BYTES, "bytes of header, or more")


def _check_apart(tensors: dict[str, Stored], alignment: int) -> None:
    """llama.cpp refuses these too. Shared bytes would let a small file fill the memory."""
    end = 0
    for name, (entry, _) in sorted(tensors.items(), key=lambda item: item[1].entry.offset):
        if entry.nbytes and (entry.offset < end or entry.offset % alignment):
            raise EOFError(f"{name!r:.200} is misaligned, or overlaps another tensor")
        end = max(end, entry.offset + entry.nbytes)
