"""Training on a mesh, against the same on one device. test_devices.py runs this file."""

import jax
import numpy as np
import optax

import jquant
from jquant import training
from tests.reference import normal, random_weight, relative_error
from tests.sharding.helpers import AUTO, EXPLICIT, mesh, share

W, X, COLUMNS = normal(64, 64), normal(4, 64), jax.P(None, "model")


def test_moq_rounds_and_packs_a_split_weight():
    moq = training.moq(start_bits=4, target_bits=4, groups=2)
    with jax.set_mesh(mesh(EXPLICIT, model=4)):
        params = {"kernel": jax.device_put(W, COLUMNS)}
        updates, state = moq.update(params, moq.init(params), params)
        params = optax.apply_updates(params, updates)
        packed = jquant.quantize_tree(params, training.moq_grids(state))
        again = training.fake_quantize(params["kernel"], 4)
    assert share(params) == share(again) == W.nbytes / 4
    assert (
        relative_error(jquant.dequantize(packed["kernel"]), training.fake_quantize(2 * W, 4, 2))
        < 1e-6
    )


def test_a_layer_has_the_gradients_of_one_device():
    layer = training.linen.TrainableDense(64, use_bias=False, scheme="fp8linear")

    @jax.jit
    @jax.grad
    def gradient(w, x):
        return (layer.apply({"params": {"kernel": w}}, x, mutable="batch_stats")[0] ** 2).sum()

    with jax.set_mesh(mesh(EXPLICIT, data=2, model=2)):
        split = gradient(jax.device_put(W, COLUMNS), jax.device_put(X, jax.P("data")))
    assert share(split) == W.nbytes / 2
    assert relative_error(split, gradient(W, X)) < 2e-6


def test_a_merged_weight_stays_in_its_shards():
    q, w = random_weight("int4", 96, 64)
    params = jquant.shard({"a": q}, jax.NamedSharding(mesh(AUTO, model=4), jax.P("model")))
    adapter = {"down": normal(96, 2), "up": normal(2, 64)}
    scheme = jquant.Scheme("int8", (32, 1), method="minmax")
    merged = training.merge_adapters(params, {"a": adapter}, scheme=scheme)["a"]
    assert merged.spec.shards == params["a"].spec.shards
    assert relative_error(jquant.dequantize(merged), w + np.matmul(*adapter.values())) < 0.01
