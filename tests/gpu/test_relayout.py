import dataclasses

import jax.numpy as jnp
import numpy as np

import jquant
from jquant.array import with_spec
from jquant.array.ops.gpu import support
from jquant.formats.layout import LAYOUTS, Layout
from tests.reference import random_weight


def test_new_weights_are_returned_as_they_are():
    tree = {"kernel": random_weight("int3", 40, 20)[0], "bias": jnp.ones(20), "steps": 3}
    assert all(leaf is tree[name] for name, leaf in jquant.relayout(tree).items())


def test_another_layout_is_repacked(monkeypatch):
    panels = LAYOUTS["panels"]
    mirrored = Layout(None, lambda words, bits: panels.unpack(words[..., ::-1], bits), None)
    monkeypatch.setitem(LAYOUTS, "mirrored", mirrored)
    q, w = random_weight("int3", 2, 40, 20)
    other = with_spec(dataclasses.replace(q, codes=q.codes[..., ::-1]), layout="mirrored")
    assert "jquant.relayout" in support.unsupported_reason(other, jnp.bfloat16, fast=False)

    [restored] = jquant.relayout([other])
    assert support.unsupported_reason(restored, jnp.bfloat16, fast=False) is None
    np.testing.assert_array_equal(jquant.dequantize(restored), w)
