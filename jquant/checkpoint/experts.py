"""A mixture's two stacks, from files that hold experts one by one, or gate and up apart."""

import dataclasses
import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jquant.checkpoint import joining
from jquant.formats.plain import PlainTensor, Readers, Tensor
from jquant.utils.errors import naming

_PIECE = re.compile(
    r"(?P<home>.+)\.(?:experts|switch_mlp)\.(?:(?P<number>\d{1,9})\.)?"
    r"(?P<part>(?:gate|up|gate_up|down)_proj|w[123])\.(?P<leaf>weight|bias)"
)
_PARTS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
# Each part's readers, by the number of the expert; or under None, that of a whole stack.
Pieces = Mapping[str, Mapping[int | None, Callable[[], Tensor]]]
Decode = Callable[[PlainTensor], np.ndarray]


class FloatStack:
    """An array whose members are read only when they are asked for."""

    def __init__(self, count: int, member: Callable[[int], np.ndarray]) -> None:
        self._member, first = member, member(0)
        self.shape, self.dtype, self.ndim = (count, *first.shape), first.dtype, first.ndim + 1

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if isinstance(first, slice):
            return np.stack([self[number, *rest] for number in range(self.shape[0])[first]])
        if (member := self._member(int(first))).shape != self.shape[1:]:
            raise ValueError(f"expert {first} has shape {member.shape}, not {self.shape[1:]}.")
        return member[tuple(rest)]

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        return self[:]


def with_stacks(readers: Readers, interleaved: bool, decode: Decode) -> dict[str, Any]:
    """The readers, under the names and in the layout that transformers' models have.

    Args:
        interleaved: As in `Family`.
        decode: For experts that are not all packed alike, which no one stack can hold packed.
    """
    pieces: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    others = {}
    for name, read in readers.items():
        if (piece := place_in_stack(name)) is None:
            others[name] = read
            continue
        stack, part, number = piece
        pieces[stack][part][number] = read
    for name, own in pieces.items():
        _check_complete(name, own, is_there=name in others)
    join = functools.partial(_joined, interleaved=interleaved, decode=decode)
    return others | {name: functools.partial(join, name, own) for name, own in pieces.items()}


def place_in_stack(name: str) -> tuple[str, str, int | None] | None:
    """The stack that a tensor goes into, its part, and its expert if it has but one."""
    if (match := _PIECE.fullmatch(name)) is None:
        return None
    part = _PARTS.get(match["part"], match["part"])
    stack = f"{match['home']}.experts.{'down' if part == 'down_proj' else 'gate_up'}_proj"
    number = int(match["number"]) if match["number"] else None
    return stack + "_bias" * (match["leaf"] == "bias"), part, number


def _check_complete(name: str, pieces: Pieces, is_there: bool) -> None:
    count = max(map(len, pieces.values()))
    has_parts = sorted(pieces) in (["down_proj"], ["gate_up_proj"], ["gate_proj", "up_proj"])
    has_experts = all(set(each) in ({None}, set(range(count))) for each in pieces.values())
    if is_there or not (has_parts and has_experts):
        found = "; ".join(f"{len(each)} of {part}" for part, each in pieces.items())
        raise ValueError(
            f"The checkpoint's tensors for {name!r} are incomplete or doubled: it has {found}. "
            "Fetch it again."
        )


def _joined(name: str, pieces: Pieces, interleaved: bool, decode: Decode) -> Any:
    is_bias = name.endswith("_bias")
    with naming(name):
        parts = [_stack(pieces[part], decode) for part in sorted(pieces)]
        if len({part.shape for part in parts}) > 1:
            raise ValueError(f"gate has shape {parts[0].shape}, but up has {parts[1].shape}.")
        if packed := _side_by_side(parts, interleaved):
            return dataclasses.replace(packed, transposed=not interleaved)
        parts = [_decoded(p, decode) if isinstance(p, PlainTensor) else p for p in parts]

    def member(number: int) -> np.ndarray:
        # Outputs are the first axis: [parts, out, ...], or in alternation [out, parts, ...].
        rows = np.stack([part[number] for part in parts], axis=int(interleaved))
        rows = rows.reshape(-1, *rows.shape[2:])
        return rows.T if interleaved else rows

    stack = FloatStack(parts[0].shape[0], member)
    return np.asarray(stack) if is_bias else stack


def _stack(members: Mapping[int | None, Callable[[], Tensor]], decode: Decode) -> Any:
    """[experts, out, in]. A packed expert among float ones is decoded."""
    if None in members:
        return members[None]()

    def floats(number: int) -> np.ndarray:
        member = members[number]()
        return decode(member) if isinstance(member, PlainTensor) else member

    if isinstance(members[0](), PlainTensor):
        each: list[Any] = [members[number]() for number in range(len(members))]
        if all(isinstance(t, PlainTensor) for t in each) and (stack := joining.stacked(each)):
            return stack
        _warn_of_decoding()
    return FloatStack(len(members), floats)


def _side_by_side(parts: Sequence[Any], interleaved: bool) -> PlainTensor | None:
    if not all(isinstance(part, PlainTensor) for part in parts):
        return None
    if len(parts) == 1:
        return parts[0]
    if (joined := joining.side_by_side(parts)) and interleaved:
        return joining.with_outputs(joined, np.arange(joined.shape[-2]).reshape(2, -1).T.ravel())
    return joined


def _decoded(stack: PlainTensor, decode: Decode) -> FloatStack:
    _warn_of_decoding()
    return FloatStack(stack.shape[0], lambda number: decode(joining.members(stack, number)))


def _warn_of_decoding() -> None:
    warnings.warn(
        "Some layers' experts are not all packed alike, so one stack can hold them only in float. "
        "Give a scheme for them to pack them again.",
        stacklevel=1,
    )
