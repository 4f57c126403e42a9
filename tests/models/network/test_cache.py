"""The KV cache in 8 bits."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

import jquant
from tests.tiny_models import IDS, save_tiny

PEAKS = [[[3.0, 5.0], [2.0, 1.0]], [[4.0, 2.5], [1.5, 3.0]]]
CACHES = {
    "int8": "int8",
    "fp8": "FP8",
    "static": {"format": "int8", "scale": "abs_max", "rounding": "ties-away", "peaks": PEAKS},
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny(folder)


class ReferenceCache(transformers.DynamicCache):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def update(self, keys, values, layer, *args, **kwargs):
        pair = (self.round(x.numpy(), PEAKS[layer][i]) for i, x in enumerate((keys, values)))
        return super().update(*map(torch.tensor, pair), layer, *args, **kwargs)

    def round(self, x, static):
        peak = (
            np.float32(static)[:, None, None]
            if self.kind == "static"
            else abs(x).max(-1)[..., None]
        )
        if self.kind == "fp8":
            return (448 * x / peak).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * peak / 448
        return np.rint(127 * x / peak).clip(-127, 127) * peak / 127


def assert_same_codes(got, want, unrounded):
    """Float rounding may move a code or two, which is far less than what all the codes do."""
    assert np.abs(got - want).mean() < 0.1 * np.abs(unrounded - want).mean()


@pytest.mark.parametrize("kind", CACHES)
def test_logits_and_size(tiny, kind, tmp_path):
    folder, model = tiny
    want = model(torch.tensor(IDS), cache=ReferenceCache(kind)).logits.numpy()
    unrounded = model(torch.tensor(IDS)).logits.numpy()
    jquant.load_model(folder, {"kv_cache": CACHES[kind]}).save(tmp_path)
    lm = jquant.load_model(tmp_path, implementation="xla" if kind == "fp8" else "auto")
    assert_same_codes(lm.logits(IDS), want, unrounded)

    first, cache = lm.apply(lm.params, IDS[:, :12], lm.init_cache(2, 32))
    second, cache = lm.apply(lm.params, IDS[:, 12:], cache)
    assert_same_codes(np.concatenate([first, second], 1), want, unrounded)
    # Layers, keys and values, sequences, heads and slots, of 16 codes and a float32.
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(cache.layers)) == 2 * 2 * 2 * 2 * 32 * 20


def test_generation_uses_it(tiny):
    lm = jquant.load_model(
        tiny[0], {"kv_cache": CACHES["static"] | {"peaks": np.full((2, 2, 1), 0.3)}}
    )
    new = lm.generate_ids(IDS[:, :18], 6)
    chosen = lm.logits(np.concatenate([IDS[:, :18], new], 1)).argmax(-1)
    np.testing.assert_array_equal(new, chosen[:, 17:-1])


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ("int4", "kv_cache: Unknown format"),
        ({"scale": "abs_max"}, "needs a 'format'"),
        ({"format": "int8", "scale": "avg"}, "Unknown scale 'avg'"),
        ({"format": "int8", "scale": "abs_max"}, "calibrate=.*--calibrate"),
        (CACHES["static"] | {"peaks": PEAKS[:1]}, "has 2 layers of 2 heads"),
        (CACHES["static"] | {"peaks": [[[1], [-1]]]}, "finite magnitude"),
        ({"format": "int8", "peaks": PEAKS}, "'peaks' needs"),
    ],
)
def test_refusals(tiny, cache, message):
    with pytest.raises(ValueError, match=message):
        jquant.load_model(tiny[0], json.dumps({"kv_cache": cache}))


def test_a_tree_has_none():
    config = {"rules": [{"match": "*", "scheme": "int8"}], "kv_cache": "int8"}
    with pytest.warns(UserWarning, match="KV cache has no effect"):
        jquant.quantize_tree({"fc": {"kernel": np.ones((32, 16), np.float32)}}, config)
