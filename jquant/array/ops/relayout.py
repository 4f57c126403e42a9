"""`relayout`."""

import dataclasses
from typing import Any

import jax

from jquant.array.quant_array import check, is_packed, with_spec
from jquant.formats.layout import LAYOUTS
from jquant.utils.forks import check_not_forked

_FASTEST = "panels"  # The kernels of the CPU and of the GPU read the same one.


def relayout(tree: Any) -> Any:
    """Puts the codes of each packed weight in the order that the kernels read.

    Values never change. `quantize` and `load` give that order already, on every platform, so
    their weights are returned as they are, with no copy.

    Args:
        tree: A `QuantArray`, or any tree that holds some.

    Returns:
        A tree of the same structure. Its other leaves are untouched.
    """
    return jax.tree.map(_relayout, tree, is_leaf=is_packed)


def _relayout(q: Any) -> Any:
    if not is_packed(q) or q.spec.layout == _FASTEST:
        return q
    check_not_forked()
    check(q)
    codes = LAYOUTS[q.spec.layout].unpack(q.codes, q.scheme.bits)
    words = LAYOUTS[_FASTEST].pack(codes, q.scheme.bits)
    return with_spec(dataclasses.replace(q, codes=words), layout=_FASTEST)
