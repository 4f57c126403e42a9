"""Codes as files hold them: each output's codes are one little-endian bit stream."""

import numpy as np

from jquant.formats import layout
from jquant.formats.layout import BLOCK, PANEL

# Outputs converted at a time, which keeps the unpacked codes in cache.
_CHUNK = 4 * PANEL


def stream_bytes(inputs: int, bits: int) -> int:
    return -(-inputs * bits // 8)


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Codes [..., in] to bytes [..., ceil(in * bits / 8)]."""
    if codes.dtype == np.uint8 and bits <= 8:
        return _pack_bytes(codes, bits)
    blocks = _split_last(codes.astype(np.uint32), BLOCK)[..., None]
    words = np.ascontiguousarray(_join(blocks, bits), "<u4").reshape(*codes.shape[:-1], -1)
    return np.ascontiguousarray(words.view(np.uint8)[..., : stream_bytes(codes.shape[-1], bits)])


def unpack(stream: np.ndarray, bits: int, inputs: int) -> np.ndarray:
    """Bytes [..., ceil(in * bits / 8)] to uint32 codes [..., in]."""
    codes = _cut(_split_last(stream, 4 * bits).view("<u4")[..., None], bits)
    return codes.reshape(*stream.shape[:-1], -1)[..., :inputs]


def to_panels(stream: np.ndarray, bits: int) -> np.ndarray:
    """Streams [..., out, bytes] to words in the "panels" layout."""
    *stack, outputs, _ = stream.shape
    words = _split_last(stream, 4 * bits).view("<u4")
    if outputs % PANEL:
        words = np.pad(words, [(0, 0)] * len(stack) + [(0, -outputs % PANEL), (0, 0), (0, 0)])
    blocks = words.shape[-2]
    panels = aligned_empty((*stack, blocks, words.shape[-3] * bits), np.dtype(np.uint32))
    for start in range(0, outputs, _CHUNK):
        # [..., blocks, bits, outputs]. If the width is a power of two, its one plane is the stream
        # itself, and whole words move. Any other width is unpacked, and cut into planes.
        chunk = np.moveaxis(words[..., start : start + _CHUNK, :, :], -3, -1)
        if bits not in layout.planes(bits):
            chunk = layout.pack_blocks(_cut(np.ascontiguousarray(chunk), bits), bits)
        target = panels[..., start * bits : (start + _CHUNK) * bits]
        chunk = chunk.reshape(*stack, blocks, bits, -1, PANEL).swapaxes(-3, -2)
        layout.split_panels(target, bits)[...] = chunk
    return panels


def from_panels(panels: np.ndarray, bits: int, inputs: int, outputs: int) -> np.ndarray:
    """Words in the "panels" layout to streams [..., out, bytes], without the padding."""
    *stack, blocks, width = panels.shape
    words = np.empty((*stack, width // bits, blocks, bits), "<u4")
    for start in range(0, outputs, _CHUNK):
        chunk = layout.split_panels(panels[..., start * bits : (start + _CHUNK) * bits], bits)
        chunk = chunk.swapaxes(-3, -2).reshape(*stack, blocks, bits, -1)
        if bits not in layout.planes(bits):
            chunk = _join(layout.unpack_blocks(chunk, bits), bits)
        words[..., start : start + _CHUNK, :, :] = np.moveaxis(chunk, -1, -3)
    stream = words.reshape(*stack, width // bits, blocks * bits).view(np.uint8)
    stream = np.ascontiguousarray(stream[..., :outputs, : stream_bytes(inputs, bits)])
    # The last byte may hold bits of the padding's codes, which must not reach a file.
    stream[..., -1] &= 0xFF >> (-inputs * bits % 8)
    return stream


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that starts on a cache line, which JAX can adopt without a copy."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def _split_last(array: np.ndarray, size: int) -> np.ndarray:
    """Cuts the last axis into pieces of `size`, filling the last piece with zeros."""
    *lead, length = array.shape
    if length % size:
        array = np.pad(array, [(0, 0)] * len(lead) + [(0, -length % size)])
    return np.ascontiguousarray(array).reshape(*lead, -(-length // size), size)


def _pack_bytes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Closes the gaps between eight codes within a 64-bit word, which is five times as fast."""
    words = _split_last(codes, 8).view("<u8")
    for lane, mask in (8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0xFFFFFFFF):
        low = words & mask
        words = low | (words ^ low) >> lane - lane * bits // 8
    filled = np.ascontiguousarray(words.view(np.uint8)[..., :bits].view(f"V{bits}"))
    stream = filled.view(np.uint8).reshape(*codes.shape[:-1], -1)
    return np.ascontiguousarray(stream[..., : stream_bytes(codes.shape[-1], bits)])


def _cut(words: np.ndarray, bits: int) -> np.ndarray:
    """Stream words [..., bits, lanes] to codes [..., 32, lanes]."""
    word, shift = np.divmod(np.arange(BLOCK, dtype=np.uint32) * bits, 32)
    codes = words[..., word, :] >> shift[:, None]
    # A code that crosses the end of a word has its high bits at the start of the next.
    split = shift + bits > 32
    codes[..., split, :] |= words[..., word[split] + 1, :] << (32 - shift[split, None])
    return codes & 2**bits - 1


def _join(codes: np.ndarray, bits: int) -> np.ndarray:
    """Codes [..., 32, lanes] to stream words [..., bits, lanes]."""
    words = np.zeros((*codes.shape[:-2], bits, codes.shape[-1]), np.uint32)
    for index in range(BLOCK):
        word, shift = divmod(index * bits, 32)
        words[..., word, :] |= codes[..., index, :] << shift
        if shift + bits > 32:
            words[..., word + 1, :] |= codes[..., index, :] >> 32 - shift
    return words
