"""Learns how a function uses each weight, and from that how the weight should be packed."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array.views import Shape, View
from jquant.formats.cuts import Axes
from jquant.formats.spec import FLOAT_DTYPES
from jquant.tracing.products import Contraction
from jquant.tracing.refs import Digit, WeightRef, in_order, size_of

# A digit's role: "c" is contracted, "f" is free (it goes to the output alone), and "b" is a batch
# axis or is picked. The last runs of "c" and of "f" are the sides of a matrix, and all before them
# is a stack. A capital is split over a mesh, so it has to lead its side.
_MATRIX = re.compile(r"([^?]*?)(?:([cC]c*)[fF]f*|([fF]f*)[cC]c*)")


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Uses:
    """What a function does with a float weight. It is a `tracing.interpreter.Weight` of zeros.

    Attributes:
        split_axes: The axes along which the weight lies on a mesh.
        products, convolutions, lookups: For each that can be fused, the view that it needs.
        readers: The primitives that need it decoded.
        stack: The axes that a loop or a constant picks from.
    """

    shape: Shape
    split_axes: Collection[int] = ()
    products: list[View] = dataclasses.field(default_factory=list)
    convolutions: list[View] = dataclasses.field(default_factory=list)
    lookups: list[View] = dataclasses.field(default_factory=list)
    readers: list[str] = dataclasses.field(default_factory=list)
    stack: tuple[int, ...] = ()

    @classmethod
    def merged(cls, tied: Sequence["Uses"]) -> "Uses":
        lists = "products", "convolutions", "lookups", "readers"
        joined = {name: [each for use in tied for each in getattr(use, name)] for name in lists}
        return cls(tied[0].shape, stack=max((use.stack for use in tied), key=len), **joined)

    @property
    def view(self) -> View | None:
        """The one that fuses most products. A table can be grouped either way, so it yields."""
        views = collections.Counter(self.products + self.convolutions or self.lookups)
        return max(views, key=views.__getitem__, default=None)

    @property
    def is_used(self) -> bool:
        return bool(self.view or self.readers)

    @property
    def is_updated(self) -> bool:
        """Whether it is state, such as a cache, and no weight."""
        return any(name.startswith(("dynamic_update_slice", "scatter")) for name in self.readers)

    def view_for(self, roles: str) -> View | None:
        """That of a product in which each axis has this role."""
        axes = WeightRef.whole(self, self.shape, np.dtype(np.float32)).digits
        return self._view(dict(zip(axes, roles, strict=True))) if len(axes) == len(roles) else None

    def multiply(
        self, ref: WeightRef, contraction: Contraction, result: Any, x: jax.Array, *groups: Any
    ) -> jax.Array:
        roles = dict.fromkeys([*contraction.batch, contraction.group_axis], "b")
        roles |= dict.fromkeys(contraction.summed, "c")
        by_digit = {d: roles.get(axis, "f") for axis, own in enumerate(ref.axes) for d in own}
        view = self._view(dict.fromkeys(ref.picked, "b") | by_digit)
        if view and {x.dtype, result.dtype} <= set(FLOAT_DTYPES):
            (self.convolutions if contraction.prepare else self.products).append(view)
            self._note_stack(ref)
        else:
            self.read(
                ref, f"a product of {x.dtype}" if view else "a product that is not of matrices"
            )
        return jnp.zeros(result.shape, result.dtype)

    def read(self, ref: WeightRef, reader: str | None) -> jax.Array:
        roles = dict.fromkeys(ref.picked, "b") | dict.fromkeys(ref.looked_up, "f")
        if ref.looked_up and (view := self._view(roles | dict.fromkeys(ref.digits, "c"))):
            self.lookups.append(view)
        elif reader:
            self.readers.append(reader)
        self._note_stack(ref)
        return jnp.zeros(ref.shape, ref.dtype)

    def split(self, axes: dict[int, Axes], mesh: Any) -> tuple["Uses", Any]:
        self.split_axes = {*self.split_axes, *axes}
        return self, self

    def local(self) -> "Uses":
        return self

    def _note_stack(self, ref: WeightRef) -> None:
        # An axis of which only a stretch is taken leaves an indexed one behind.
        if ref.index.size == 1 or ref.looked_up:
            axes = {d.axis for d in ref.picked} - {d.axis for d in ref.digits + ref.looked_up}
            self.stack = max(self.stack, tuple(sorted(axes)), key=len)

    def _view(self, roles: Mapping[Digit, str]) -> View | None:
        runs = [self._runs(axis, roles) for axis in range(len(self.shape))]
        stack = tuple(axis for axis, own in enumerate(runs) if [r.lower() for r, _ in own] == ["b"])
        rest = [run for axis, own in enumerate(runs) if axis not in stack for run in own]
        word, sizes = "".join(role for role, _ in rest), [size for _, size in rest]
        if not (match := _MATRIX.fullmatch(word) or _MATRIX.fullmatch(word.lower())):
            return None
        rows, columns = match.end(1), max(match.end(2), match.end(3))
        sides = math.prod(sizes[rows:columns]), math.prod(sizes[columns:])
        packed = *(self.shape[axis] for axis in stack), *sizes[:rows], *sides
        return View(self.shape, packed, -2 if match[2] else -1, stack)

    def _runs(self, axis: int, roles: Mapping[Digit, str]) -> list[tuple[str, int]]:
        """The role and the size of each stretch of an axis's digits."""
        digits = in_order([digit for digit in roles if digit.axis == axis])
        if not digits:
            return [] if self.shape[axis] == 1 else [("b", self.shape[axis])]
        runs = [(role, size_of(list(run))) for role, run in itertools.groupby(digits, roles.get)]
        # Inside `shard_map`, the first digit is only a device's share.
        first, rest = runs[0][0] or "", math.prod(size for _, size in runs[1:])
        leading = first.upper() if axis in self.split_axes else first, self.shape[axis] // rest
        return [leading, *runs[1:]]  # type: ignore[list-item]
