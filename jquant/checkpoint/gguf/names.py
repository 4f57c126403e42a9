"""Between GGUF's names of tensors, which are roles, and those of transformers."""

import re

import numpy as np

from jquant.architectures.description import Family

_NAME = re.compile(r"(?:blk\.(?P<block>\d+)\.)?(?P<role>\w+)\.(?P<leaf>\w+)")
_HEAD_COUNTS = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}


def from_gguf(family: Family, name: str) -> str | None:
    """None for a tensor that the architecture does not have."""
    match = _NAME.fullmatch(name)
    if not (match and family.has(role := match["role"])):
        return None
    fits = (match["block"] is not None) == (role in family.block)
    return f"{family.layer(role, match['block'])}.{match['leaf']}" if fits else None


def to_gguf(role: str, block: int | None, leaf: str) -> str:
    return f"{role}.{leaf}" if block is None else f"blk.{block}.{role}.{leaf}"


def head_count_key(family: Family, name: str) -> str | None:
    """The metadata that counts the heads of a GGUF tensor, if their rows are reordered."""
    match = _NAME.fullmatch(name)
    return _HEAD_COUNTS.get(match["role"]) if match and family.gguf.paired else None


def paired_rows(rows: int, heads: int) -> np.ndarray:
    """The row of transformers' q or k that each row of GGUF's is."""
    if rows % (2 * heads):
        raise ValueError(f"its {rows} rows are not {heads} heads of an even size.")
    # Within a head, [2, depth / 2] becomes [depth / 2, 2].
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()
