"""What DeepSpeed's and Paddle's formats share: groups cut from a flattened matrix, and nibbles."""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from jquant.formats import bitstream
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme


def run_tile(shape: tuple[int, ...], run: int) -> tuple[int, int]:
    """The columns and rows of the largest tile that lies within a run of the flattened array."""
    *_, height, width = shape
    return math.gcd(width, run), 1 if run % width else math.gcd(height, run // width)


def run_grid(per_run: np.ndarray, shape: tuple[int, ...], run: int) -> np.ndarray:
    """One value for each run, as one for each tile of `run_tile`."""
    columns, rows = run_tile(shape, run)
    return np.repeat(per_run, run // (columns * rows)).reshape(*shape[:-2], shape[-2] // rows, -1)


def cut(w: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """A matrix as [down, rows, across, columns]. A partial tile repeats its own last weights."""
    w = np.pad(w, [(0, -w.shape[0] % rows), (0, -w.shape[1] % columns)], "edge")
    return w.reshape(-1, rows, w.shape[1] // columns, columns)


def uncut(tiles: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return tiles.reshape(math.prod(tiles.shape[:2]), -1)[: shape[0], : shape[1]]


def split_nibbles(data: np.ndarray) -> np.ndarray:
    """Bytes to twice as many codes along the last axis, the high half first."""
    return np.stack([data >> 4, data & 15], -1).reshape(*data.shape[:-1], -1)


def plain(scheme: Scheme, codes: np.ndarray, dtype: Any, **grids: np.ndarray) -> PlainTensor:
    """A weight from its codes [..., out, in] and its grids."""
    parts = {"codes": bitstream.pack(codes, scheme.bits), **grids}
    return PlainTensor(scheme, codes.shape, parts, np.dtype(dtype))


def as_numpy(tensor: Any) -> np.ndarray:
    """A NumPy, JAX or torch tensor, bit for bit."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) != "torch.bfloat16":
        return tensor.numpy()
    # NumPy lacks this type, so it travels under the label of another of its width.
    return tensor.view(tensor.new_empty(0).short().dtype).numpy().view(ml_dtypes.bfloat16)


def shape_of(name: str, shapes: Mapping[str, Any]) -> tuple[int, ...]:
    if name not in shapes:
        raise ValueError("`shapes` lacks it, and the packed tensor does not record its shape.")
    return tuple(getattr(shapes[name], "shape", shapes[name]))
