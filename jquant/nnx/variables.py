"""The variables of a converted model, which give floats to code that expects a float parameter."""

from typing import Any

import jax
import numpy as np

from jquant.array import is_packed
from jquant.array.views import View
from jquant.nnx.layers import Packed
from jquant.params.shard import annotated
from jquant.transform import tracing
from jquant.transform.packed import Options
from jquant.utils.errors import notice_once

# What code may ask of a parameter that it takes for a float array.
_ARRAY_METHODS = ("T", "astype", "reshape", "swapaxes", "transpose")


class Converted(Packed):
    """A packed weight of a float layer. While that is traced, it holds a float array instead.

    Read at any other time, it is decoded; but `get_value` gives it packed.

    Its metadata describe one layer, without the axes of any stack: `layer_shape` is the float
    weight's shape, and `packed_rank` the number of axes that it has when packed. `options` are
    those of its products.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        value = self.get_raw_value()
        return (
            value.shape[: -self.packed_rank] + self.layer_shape if is_packed(value) else value.shape
        )

    def packed(self, name: str) -> tracing.Packed:
        q, options = self.get_raw_value(), self.get_metadata().get("options", ())
        return tracing.Packed(name, annotated(q, self), View.of(q, self.shape), Options(*options))

    def decoded(self) -> jax.Array:
        value = self.get_raw_value()
        if not is_packed(value):
            return value
        notice_once(
            f"jquant decodes all of {value!r} for code outside its layer, which is slower than a "
            "fused op. Read it under jit, in a method of what jquant.nnx.quantize_model returns."
        )
        return tracing.decoded(value, View.of(value, self.shape))

    @property  # type: ignore[misc]
    def value(self) -> jax.Array:
        return self.decoded()

    def __jax_array__(self) -> jax.Array:
        return self.decoded()

    def __getitem__(self, key: Any) -> jax.Array:
        return self.decoded()[key]

    def __getattr__(self, name: str) -> Any:
        if name in _ARRAY_METHODS:
            return getattr(self.decoded(), name)
        if name in ("ndim", "size") and is_packed(q := self.get_raw_value()):
            return getattr(jax.ShapeDtypeStruct(self.shape, q.dtype), name)
        return super().__getattr__(name)


class Decoded(Converted):
    """The weight of a layer that is not Flax's own, whose code may read it by `get_value` too."""

    def get_value(self, **options: Any) -> Any:
        # Flax also asks for the value of a variable that holds only shapes or partitions.
        leaves = jax.tree.leaves(self.get_raw_value())
        if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves):
            return self.get_raw_value()
        return self.decoded()[options.get("index", ...)]
