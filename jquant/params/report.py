"""`summary`: what was quantized, skipped and saved."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jquant.array import QuantArray, is_packed, parts, trees, with_spec
from jquant.array.ops import backends
from jquant.config.rules import canonical
from jquant.formats.activations import in_words
from jquant.utils.errors import printable

# With more matrices than this, those that differ only in a number share a line.
_MOST_LINES = 40
_LEAF_NAMES = ("kernel", "embedding", "weight")


class Row(NamedTuple):
    """One array of a model. A second name for a tied array takes no bytes."""

    name: str
    shape: tuple[int, ...]
    scheme: str | None
    dtype: str
    weights: int
    bytes: int
    float_bytes: int
    note: str


def summary(tree_or_model: Any) -> str:
    """Tells what was quantized, what was skipped, and what that saved.

    Args:
        tree_or_model: A tree of parameters, an NNX model, or what `load_model` returns. Or the
            function or the linen module that a conversion returned, which also knows why each
            float matrix was left.

    Returns:
        Text to print: a table of every matrix with its scheme and size, and the total saving.

    Examples:
        >>> params = {"up": jquant.quantize(jnp.eye(64), "int8"), "down": jnp.eye(64)}
        >>> print(jquant.summary(params))  # doctest: +ELLIPSIS
        layer  shape  scheme         bits     size
        down   64x64  float32       32.00  16.4 kB  skipped
        up     64x64  int8-g32-sym   8.50   4.4 kB...
        8,192 weights in 20.7 kB, 20.25 bits each: 1.6x smaller than 32.8 kB in float32
    """
    cache = tree_or_model._decoder.settings.kv_cache if hasattr(tree_or_model, "_decoder") else None
    table = rows(tree_or_model)
    if not table and callable(tree_or_model):
        return "No weights. Give its parameters: a torch module's come from `to_function`."
    return render(table) + (f"\nKV cache: {cache}" if cache else "")


def rows(tree_or_model: Any) -> list[Row]:
    if (known := getattr(tree_or_model, "_rows", None)) is not None:
        return known
    ties = getattr(tree_or_model, "_ties", None)
    tree = trees.as_tree(tree_or_model) if ties is None else tree_or_model.params
    arrays = [(keys, leaf) for keys, leaf in trees.flatten(tree)[0] if hasattr(leaf, "shape")]
    if ties is not None:
        # A language model's blocks are numbered as in its checkpoint.
        arrays = [((top, *map(canonical, rest[:1]), *rest[1:]), w) for (top, *rest), w in arrays]
    if trees.is_nnx(tree_or_model):
        ties = _shared_variables(tree_or_model)
    return rows_of([(name_of(keys), leaf) for keys, leaf in arrays], ties or {})


def explained(tree: Any, causes: Mapping[trees.Keys, Sequence[str]]) -> list[Row]:
    """A converted tree's rows, with what only its conversion knows: why a matrix stays float."""
    by_name = {name_of(path): "; ".join(each) for path, each in causes.items()}

    def note(row: Row) -> str:
        if row.name not in by_name or not row.weights:
            return row.note
        if row.scheme is None:
            return f"skipped: {by_name[row.name] or 'left by the config, or a stack of vectors'}"
        return row.note if "fused" in row.note else "; ".join(filter(None, ["fused", row.note]))

    return [row._replace(note=note(row)) for row in rows(tree)]


def _shared_variables(model: Any) -> dict[str, str]:
    """Each further name of a matrix, with the one under which the model's state lists it."""
    from flax import nnx

    paths = set(nnx.to_flat_state(nnx.state(model)).paths)
    owners = {
        id(node): name_of(path)
        for path, node in nnx.iter_graph(model)
        if path in paths and getattr(node, "ndim", 0) >= 2
    }
    names = (
        (name_of((*path, key)), owners.get(id(value)))
        for path, layer in nnx.iter_modules(model)
        for key, value in vars(layer).items()
    )
    return {name: owner for name, owner in names if owner not in (None, name)}


def rows_of(arrays: Sequence[tuple[str, Any]], ties: dict[str, str]) -> list[Row]:
    """`ties` maps each layer that has no array of its own to the layer whose array it uses."""
    first: dict[int, Row] = {}
    table = []
    for name, array in arrays:
        owner = first.get(id(array))
        table.append(
            _tied(name, owner) if owner else first.setdefault(id(array), _row(name, array))
        )
    by_name = {row.name: row for row in table}
    table += [_tied(name, by_name[owner]) for name, owner in ties.items()]
    return sorted(table, key=lambda row: re.sub(r"\d+", lambda n: n[0].zfill(9), row.name))


def render(table: Sequence[Row]) -> str:
    lines = [("layer", "shape", "scheme", "bits", "size", "")]
    lines += [_line(name, group) for name, group in _grouped(table)]
    if small := [row for row in table if len(row.shape) < 2]:
        lines.append((f"{len(small)} vectors", "", "not quantized", *_sizes(small), ""))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    cells = (zip(line, "<<<>><", widths, strict=True) for line in lines)
    text = ["  ".join(f"{cell:{side}{width}}" for cell, side, width in line) for line in cells]
    return "\n".join([*(line.rstrip() for line in text), _total(table)])


def format_bytes(count: float) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def name_of(keys: trees.Keys) -> str:
    name = trees.layer_name((*keys, "")) or "array"
    layer, _, leaf = name.rpartition(".")
    return layer if layer and leaf in _LEAF_NAMES else name


def _row(name: str, array: Any) -> Row:
    weights = math.prod(array.shape)
    float_bytes = weights * array.dtype.itemsize
    scheme, size = (str(array.scheme), array.nbytes) if is_packed(array) else (None, float_bytes)
    note = _packed_note(array) if is_packed(array) else "skipped"
    if size > float_bytes:
        note = "; ".join(filter(None, [note, "padding makes it larger than in float"]))
    return Row(name, tuple(array.shape), scheme, str(array.dtype), weights, size, float_bytes, note)


def _tied(name: str, owner: Row) -> Row:
    note = f"tied to {owner.name}, and follows its rule"
    return owner._replace(name=name, weights=0, bytes=0, float_bytes=0, note=note)


def _packed_note(q: QuantArray) -> str:
    inputs = in_words(q.spec.activations, parts(q))
    adapter = q.adapter and f"plus an adapter of rank {q.adapter[0].shape[-1]}"
    causes = q.spec.origin.not_fused if q.spec.origin else ()
    speed = f"not fused: {'; '.join(causes)}" if causes else _speed_note(q)
    return "; ".join(filter(None, [inputs and f"inputs {inputs}", adapter, speed]))


def _speed_note(q: QuantArray) -> str:
    q = with_spec(q, transposed=False)
    for name, backend in backends.BACKENDS.items():
        if backend.platform == backends.default_platform():
            if reason := backends.unsupported_reason(name, q, q.dtype, fast=True):
                return f"not fused, runs in XLA: {reason}"
            narrows = backends.unsupported_reason(name, q, q.dtype, fast=False)
            return "fused only with a 16-bit dtype, or precision='fast'" if narrows else ""
    return "not fused, runs in XLA"


def _grouped(table: Sequence[Row]) -> list[tuple[str, list[Row]]]:
    matrices = [row for row in table if len(row.shape) >= 2]
    groups: dict[tuple, list[Row]] = defaultdict(list)
    for row in matrices:
        name = re.sub(r"[._]\d+(?=\.)", ".*", row.name) if len(matrices) > _MOST_LINES else row.name
        groups[name, row.shape, row.scheme, row.dtype, row.note].append(row)
    return [
        (f"{key[0]} (x{len(group)})" if len(group) > 1 else group[0].name, group)
        for key, group in groups.items()
    ]


def _line(name: str, group: list[Row]) -> tuple[str, str, str, str, str, str]:
    row = group[0]
    shape = "x".join(map(str, row.shape))
    return printable(name), shape, row.scheme or row.dtype, *_sizes(group), printable(row.note)


def _sizes(group: Sequence[Row]) -> tuple[str, str]:
    weights, size = sum(row.weights for row in group), sum(row.bytes for row in group)
    return (f"{8 * size / weights:.2f}", format_bytes(size)) if weights else ("", "")


def _total(table: Sequence[Row]) -> str:
    size, unpacked = sum(row.bytes for row in table), sum(row.float_bytes for row in table)
    if not size:
        return "No weights."
    dtypes = {row.dtype for row in table if row.scheme}
    total = f"{sum(row.weights for row in table):,} weights in {format_bytes(size)}"
    if not dtypes:
        return f"{total}; nothing is quantized"
    return (
        f"{total}, {_sizes(table)[0]} bits each: {unpacked / size:.1f}x smaller than "
        f"{format_bytes(unpacked)} in {' and '.join(sorted(dtypes))}"
    )
