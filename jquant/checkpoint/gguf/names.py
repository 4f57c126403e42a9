"""Between GGUF's names of tensors, which are roles, and those of transformers."""

import re

import numpy as np

from jquant.architectures.description import Family

_NAME = re.compile(r"(?:blk\.(?P<block>\d+)\.)?(?P<role>\w+)\.(?P<leaf>\w+)")
_PIECES = {f"ffn_{part}_exps": f"{part}_proj" for part in ("gate", "up", "gate_up", "down")}
_HEAD_COUNTS = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}


def from_gguf(family: Family, name: str) -> str | None:
    """None for a tensor that the architecture does not have. Experts get their pieces' names."""
    if (match := _NAME.fullmatch(name)) is None:
        return None
    role = next(
        (own for own, theirs in family.gguf.names.items() if theirs == match["role"]), match["role"]
    )
    if (piece := _PIECES.get(role)) and family.has("ffn_down_exps") and match["block"]:
        experts = family.layer("ffn_down_exps", match["block"]).rpartition(".")[0]
        return f"{experts}.{piece}.{match['leaf']}"
    if not family.has(role) or (match["block"] is not None) != (role in family.block):
        return None
    return family.layer(role, match["block"]) + f".{match['leaf']}" * (role != "attn_sinks")


def to_gguf(family: Family, role: str, block: int | None, leaf: str) -> str:
    name = f"{family.gguf.names.get(role, role)}.{leaf}"
    return name if block is None else f"blk.{block}.{name}"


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
