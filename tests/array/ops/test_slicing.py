import jax
import numpy as np
import pytest

import jquant
from tests.reference import VARIANTS, normal, random_weight, relative_error

CASES = [
    ("int4-g32", {}, -1, [16, 48]),
    ("int3-g32-asym", {}, -1, [5, 40]),
    ("nf4-g32", {}, -2, [32, 64]),
    ("int8-channel", {}, -2, [64]),
    ("fp6-g64", {}, -2, [16, 50]),
    ("fp8-b32x24", {}, -1, [16, 40]),
    ("nvfp4", {}, -1, [32]),
    ("int4-tensor", {}, 0, [1]),
    (*VARIANTS[2], -1, [20]),
    (*VARIANTS[4], -1, [12]),
]


def assert_holds(q, want):
    np.testing.assert_allclose(jquant.dequantize(q), want, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("scheme", "grids", "axis", "cuts"), CASES)
def test_split_and_concatenate_keep_every_weight(scheme, grids, axis, cuts):
    q, w = random_weight(scheme, *([2] if axis == 0 else []), 100, 52, **grids)
    pieces, wanted = jquant.split(q, cuts, axis), np.split(w, cuts, axis)
    for piece, want in zip(pieces, wanted, strict=True):
        assert_holds(piece, want)
    assert_holds(jquant.concatenate(pieces[::-1], axis), np.concatenate(wanted[::-1], axis))


def test_whole_groups_keep_the_scheme_and_the_bytes():
    q, w = random_weight("int4-g32", 96, 64)
    for axis, count in (0, 2), (1, 3):
        pieces = jax.jit(jquant.split, static_argnums=(1, 2))(q.T, count, axis)
        assert_holds(pieces[1], np.split(w.T, count, axis)[1])
        joined = jquant.concatenate(pieces, axis)
        assert jax.tree.all(jax.tree.map(np.array_equal, joined, q.T))


@pytest.mark.parametrize("scheme", ["int4-g32", "fp8-tensor", "nvfp4"])
def test_shards_of_very_different_sizes_load_into_one_weight(scheme):
    shards = {
        0: 100 * normal(64, 32),
        48: 0.01 * normal(64, 16, seed=1),
        32: normal(64, 16, seed=2),
    }
    fused = jquant.quantize(np.zeros((64, 64), np.float32), scheme)
    for start, shard in shards.items():
        fused = jquant.update_slice(fused, jquant.quantize(shard, scheme), start)
    x = normal(3, 64, seed=3)
    for start, shard in shards.items():
        alone = np.asarray(jquant.dequantize(jquant.quantize(shard, scheme)))
        columns = slice(start, start + shard.shape[1])
        np.testing.assert_array_equal(jquant.dequantize(fused)[:, columns], alone)
        assert relative_error((x @ fused)[:, columns], x @ alone) < 1e-6


def test_bad_input():
    q = random_weight("int4", 32, 32)[0]
    for call, message in [
        (lambda: jquant.concatenate([]), "one or more"),
        (lambda: jquant.concatenate([q, random_weight("nf4", 32, 32)[0]]), "their format"),
        (lambda: jquant.concatenate([q, random_weight("int4", 64, 32)[0]]), "their shape"),
        (lambda: jquant.concatenate([q, q.T]), "their grouped axis"),
        (lambda: jquant.split(q, 3), "3 equal pieces"),
        (lambda: jquant.split(q, [8, 40]), "must ascend"),
        (lambda: jquant.split(q, 2, axis=2), "out of range"),
        (lambda: jquant.update_slice(q, q, 16), "does not fit"),
        (lambda: jquant.update_slice(q, normal(32, 8), 0), "jquant.quantize"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
