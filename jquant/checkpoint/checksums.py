"""The checksums that a save leaves in each safetensors file's metadata."""

import json
import zlib
from collections.abc import Iterable, Mapping

import numpy as np

KEY = "jquant.checksums"


def crc32(data: np.ndarray | bytes | str) -> int:
    """A CRC is sure to change with any one bit, and zlib's runs at the speed of a disk."""
    if isinstance(data, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
    return zlib.crc32(data.encode() if isinstance(data, str) else data)


def added(metadata: Mapping[str, str], arrays: Iterable[tuple[str, np.ndarray]]) -> dict[str, str]:
    """The metadata, with checksums of itself and of the arrays."""
    sums = {
        "metadata": {key: crc32(text) for key, text in metadata.items()},
        "tensors": {name: crc32(array) for name, array in arrays},
    }
    return {**metadata, KEY: json.dumps(sums, separators=(",", ":"), sort_keys=True)}
