"""For tests of converted models: the float parameters that packed ones stand for."""

import jax
import numpy as np

from jquant.array import is_packed, to_plain
from tests.reference import decode


def randomized(tree):
    """Flax starts biases at zero, which would hide a mistake in adding them."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: jax.device_put(rng.normal(0, 0.2, a.shape).astype(a.dtype)), tree)


def twin(floats, packed):
    """`floats`, with the reference value of each packed weight. Both have the same leaves."""
    leaves, structure = jax.tree.flatten(floats)
    return structure.unflatten(
        jax.device_put(decode(to_plain(q)).reshape(w.shape).astype(w.dtype)) if is_packed(q) else q
        for w, q in zip(leaves, jax.tree.leaves(packed, is_leaf=is_packed), strict=True)
    )


def packed_slices(function, *args):
    """The compiled program's copies of a slice of packed codes."""
    lines = jax.jit(function).lower(*args).compile().as_text().splitlines()
    return [line for line in lines if " = u32[" in line and " dynamic-slice(" in line]


def decodes(function, *args):
    """Whether the program decodes a whole weight or member, on a platform with a kernel."""
    return "@_dequantize" in jax.jit(function).lower(*args).as_text()


def notes(summary):
    """Each line of a summary, by the layer's name."""
    return {line.split()[0]: line for line in summary.splitlines()}
