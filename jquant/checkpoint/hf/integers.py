"""What the formats that pack integers into int32 words share."""

import numpy as np

from jquant.checkpoint.hf.layer import DISAGREE
from jquant.checkpoint.rows import by_rows, in_place
from jquant.formats import bitstream
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme, Tile


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def as_stream(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Words [rows, words] as the bit stream of `count` codes a row."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    return np.ascontiguousarray(stream[:, : bitstream.stream_bytes(count, bits)])


def unpack_words(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Words [rows, words] to uint8 codes [rows, count]."""
    stream = as_stream(words, bits, count)
    return by_rows(lambda rows: bitstream.unpack(rows, bits, count).astype(np.uint8), stream, count)


def integer_tensor(
    bits: int,
    tile: Tile,
    shape: tuple[int, int],
    parts: dict[str, np.ndarray],
    *,
    symmetric: bool,
    groups: np.ndarray | None = None,
) -> PlainTensor:
    """Builds a weight from unsigned codes. `groups` gives each input's group, as g_idx does."""
    if symmetric and "zero" in parts:
        _check_centred(parts.pop("zero"), bits)
    if groups is not None and (order := _order(groups, tile[0] or shape[1])) is not None:
        parts |= {"codes": _permuted(parts["codes"], bits, order), "order": order}
    return PlainTensor(Scheme(f"int{bits}", tile, symmetric), shape, parts)


def _check_centred(zero: np.ndarray, bits: int) -> None:
    if (stray := zero[zero != 2 ** (bits - 1)]).size:
        raise ValueError(
            f"the config calls it symmetric, but it has a zero point of {stray[0]}, not "
            f"{2 ** (bits - 1)}. {DISAGREE}"
        )


def _order(groups: np.ndarray, size: int) -> np.ndarray | None:
    """The order of the inputs that makes each group contiguous, or None if they are already."""
    contiguous = np.arange(len(groups)) // size
    if np.array_equal(groups, contiguous):
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], contiguous):
        raise ValueError(f"its g_idx does not put {size} inputs in each group. {DISAGREE}")
    return order


def _permuted(stream: np.ndarray, bits: int, order: np.ndarray) -> np.ndarray:
    def permute(rows: np.ndarray) -> np.ndarray:
        codes = bitstream.unpack(rows, bits, len(order)).astype(np.uint8)
        return bitstream.pack(codes.take(order, axis=1), bits)

    return in_place(permute, stream, len(order))
