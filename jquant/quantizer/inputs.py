"""A weight's inputs part: the space in which it has the weight quantized, and how it is added."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jquant.array import QuantArray, with_spec
from jquant.array.ops.inputs import transformed
from jquant.array.ops.rounding import rotated
from jquant.formats.activations import Activations, check_blocks
from jquant.formats.scheme import Scheme


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["parts"], meta_fields=["how", "folded"]
)
@dataclasses.dataclass(frozen=True)
class Inputs:
    """An inputs part, before there is a packed weight to hold it. A pytree.

    Attributes:
        parts: Those of `spec.INPUT_PARTS` that there are, as float32 vectors [in], [1] or [out].
        folded: Whether the layer before has taken over the parts, so that the weight holds none.
    """

    how: Activations
    parts: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)
    folded: bool = False

    @jax.jit
    def map_inputs(self, x: jax.Array) -> jax.Array:
        """x [..., in] as the stored weight meets it, but not rounded."""
        return transformed(x, self.parts, self.how.hadamard)

    @jax.jit
    def map_weight(self, w: jax.Array) -> jax.Array:
        """The float32 weight [..., in, out] that is to be quantized and stored."""
        check_blocks(self.how.hadamard, w.shape[-2])
        w = w.astype(jnp.float32)
        w = w / self.parts["input_scale"][:, None] if "input_scale" in self.parts else w
        # H H is `hadamard` times the identity, so (x H) (H w / hadamard) is x w.
        return rotated(w, self.how.hadamard, axis=-2) / (self.how.hadamard or 1)

    def attach(self, q: QuantArray) -> QuantArray:
        """Given `map_weight(w)` packed, the packed `w`."""
        held = {} if self.folded else self.parts
        # A packed weight holds them as grids: [in, 1] or [1, 1], and [1, out].
        parts = {n: p[:, None] if n.startswith("input") else p[None] for n, p in held.items()}
        return with_spec(dataclasses.replace(q, **parts), activations=self.how.stored())  # type: ignore[arg-type]


def quantize_with_inputs(
    w: jax.Array,
    scheme: Scheme,
    transposed: bool,
    quantize: Callable[[jax.Array, Scheme], QuantArray],
    inputs: Inputs | None = None,
) -> QuantArray:
    """Packs by a scheme that has activations, given how to pack [..., in, out] by one without."""
    inputs = inputs or _without_data(scheme)
    mapped = inputs.map_weight(w.mT if transposed else w)
    q = inputs.attach(quantize(mapped, dataclasses.replace(scheme, activations=None)))
    return with_spec(q, transposed=transposed, dtype=w.dtype)


def _without_data(scheme: Scheme) -> Inputs:
    how = scheme.activations or Activations()
    how.check_without_data()
    return Inputs(how)
