"""The variables of a converted model, which give floats to code that expects a float parameter."""

from typing import Any

import jax
import numpy as np

from jquant.array import QuantArray
from jquant.nnx.layers import Packed
from jquant.params.shard import annotated
from jquant.transform import stacks
from jquant.transform.stacks import Member, Stored
from jquant.utils.errors import notice_once


class Converted(Packed):
    """The weight of a fused layer. `get_value` gives it packed, and any other read decodes it.

    Its metadata describe one layer, without the axes of any stack: `layer_shape` is the float
    weight's shape, and `packed_rank` the number of axes that it has when packed.
    """

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return stacks.abstract(self.get_raw_value()).shape[: -self.packed_rank]

    @property
    def shape(self) -> tuple[int, ...]:
        return (
            self.decoded().shape if not self._is_packed() else self.stack_shape + self.layer_shape
        )

    def decoded(self) -> jax.Array:
        value = self.get_raw_value()
        if not self._is_packed():
            return value
        if not isinstance(self, Decoded):
            notice_once(
                f"jquant decodes all of {stacks.abstract(value)!r} for code outside its layer, "
                "which is slower than calling the layer."
            )
        return stacks.decode(value, self.shape)

    def for_layer(self, layer: str) -> Stored:
        """The weight of a single layer."""
        if not self._is_packed():
            raise ValueError(f"{layer} is quantized, but was given a float weight. Convert again.")
        if self.stack_shape:
            raise ValueError(
                f"{layer} was given a whole stack of weights, {self.shape}. Packed weights are no "
                "nnx.Param: add jquant.nnx.Packed to the filter that scans or maps the parameters."
            )
        return annotated(self.get_raw_value(), self)

    @property  # type: ignore[misc]
    def value(self) -> jax.Array:
        return self.decoded()

    def __jax_array__(self) -> jax.Array:
        return self.decoded()

    def __getitem__(self, key: Any) -> jax.Array:
        return self.decoded()[key]

    def __getattr__(self, name: str) -> Any:
        if name in stacks.ARRAY_METHODS:
            return getattr(self.decoded(), name)
        if name in ("dtype", "ndim", "size") and self._is_packed():
            dtype = stacks.abstract(self.get_raw_value()).dtype
            return getattr(jax.ShapeDtypeStruct(self.shape, dtype), name)
        return super().__getattr__(name)

    def _is_packed(self) -> bool:
        return isinstance(self.get_raw_value(), QuantArray | Member)


class Decoded(Converted):
    """The weight of a layer that is not fused. Every read decodes it."""

    not_fused = True

    def get_value(self, **options: Any) -> Any:
        # Flax also asks for the value of a variable that holds only shapes or partitions.
        leaves = jax.tree.leaves(self.get_raw_value())
        if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves):
            return self.get_raw_value()
        return self.decoded()[options.get("index", ...)]
