"""`quantize_function` on a mesh. test_devices.py runs this file."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jquant
from tests.reference import normal, relative_error
from tests.sharding.helpers import AUTO, EXPLICIT, collectives, mesh, run, share
from tests.twins import decodes, twin

SCHEME = {"rules": [{"match": "*", "scheme": "int4", "method": "minmax"}]}
IDS = np.array([[3, 70, 127], [0, 5, 64]])
FLOATS = {
    "table": normal(128, 64) / 4,
    "heads": normal(2, 64, 4, 32) / 8,
    "out": normal(2, 4, 32, 64) / 8,
    "experts": normal(2, 4, 64, 64) / 8,
}
SPECS = {
    "table": P("model"),
    "heads": P(None, None, "model"),
    "out": P(None, "model"),
    "experts": P(None, "model"),
}


def placed(tree, specs, devices):
    return {
        name: jax.device_put(w, jax.NamedSharding(devices, specs[name])) for name, w in tree.items()
    }


def model(params, ids, rows=None):
    def layer(x, w):
        hidden = jnp.tanh(jnp.einsum("btd,dnh->btnh", x, w["heads"]))
        x += jnp.einsum("btnh,nhd->btd", hidden, w["out"], out_sharding=rows)
        return x + jnp.tanh(jnp.einsum("btd,edf->ebtf", x, w["experts"])).mean(0), None

    layers = {name: w for name, w in params.items() if name != "table"}
    x, _ = lax.scan(layer, params["table"].at[ids].get(out_sharding=rows), layers)
    return x @ params["table"].T


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_sharded_floats_give_sharded_weights_that_never_move(kind, tmp_path):
    devices = mesh(kind, data=2, model=4)
    fn = functools.partial(model, rows=P("data") if kind == EXPLICIT else None)
    with jax.set_mesh(devices):
        ids = jax.device_put(IDS, P("data"))
        fn, packed = jquant.quantize_function(fn, placed(FLOATS, SPECS, devices), SCHEME, ids)
        y, compiled = run(fn, packed, ids)
        assert not decodes(fn, packed, ids)
        jquant.save(tmp_path / "saved", packed)
        loaded = jquant.load(tmp_path / "saved", like=packed)
        assert jax.tree.structure(loaded) == jax.tree.structure(packed)
    assert share(packed) == sum(q.nbytes for q in packed.values()) / 4
    assert relative_error(y, model(twin(FLOATS, packed), IDS)) < 1e-5
    moves = [
        line for line in compiled.as_text().splitlines() if " all-" in line or "-permute" in line
    ]
    assert not [line for line in moves if "u32[" in line]


def by_hand(params, x):
    def on_device(w, x):
        def layer(x, w):
            hidden = jnp.tanh(jnp.einsum("bd,dnh->bnh", x, w["heads"]))
            y = jnp.einsum("bnh,nhd->bd", hidden, w["out"]) + jnp.tanh(x @ w["experts"][0])
            return x + lax.psum(y, "model"), None

        x, _ = lax.scan(layer, x, {name: w[name] for name in ("heads", "out", "experts")})
        return x @ w["table"].T

    return jax.shard_map(on_device, in_specs=(SPECS, P("data")), out_specs=P("data", "model"))(
        params, x
    )


@pytest.mark.parametrize(("kind", "sharded"), [(AUTO, False), (AUTO, True), (EXPLICIT, True)])
def test_inside_the_models_own_shard_map(kind, sharded):
    devices = mesh(kind, data=2, model=4)
    with jax.set_mesh(devices):
        x = jax.device_put(normal(4, 64), P("data"))
        floats = placed(FLOATS, SPECS, devices) if sharded else FLOATS
        fn, packed = jquant.quantize_function(by_hand, floats, SCHEME, x)
        y, compiled = run(fn, packed, x)
        assert not decodes(fn, packed, x)
        want = jax.jit(by_hand)(placed(twin(FLOATS, packed), SPECS, devices), x)
    assert relative_error(y, want) < 1e-5
    assert collectives(compiled) == {"all-reduce": 1}


def test_inside_the_callers_shard_map():
    def mlp(w, x):
        return jnp.tanh(x @ w["up"]) @ w["down"]

    floats, x = {"up": normal(32, 256) / 8, "down": normal(256, 32)}, normal(4, 32)
    specs = {"up": P(None, "model"), "down": P("model")}
    fn, packed = jquant.quantize_function(mlp, floats, SCHEME, x)
    with jax.set_mesh(mesh(AUTO, model=4)):
        summed = lambda w, x: lax.psum(fn(w, x), "model")  # noqa: E731
        y = jax.jit(jax.shard_map(summed, in_specs=(specs, P()), out_specs=P()))(packed, x)
    assert relative_error(y, mlp(twin(floats, packed), x)) < 1e-5


def test_annotations_follow_a_kernel_that_is_reshaped():
    init = nn.with_partitioning(nn.initializers.normal(), (None, None, "model"))
    layer, x = nn.DenseGeneral(64, axis=(1, 2)), normal(4, 2, 32)
    floats = {"params": {"kernel": init(jax.random.key(0), (2, 32, 64)), "bias": jnp.zeros(64)}}
    fn, packed = jquant.quantize_function(layer.apply, floats, SCHEME, x)
    sharded = jquant.shard(packed, devices := mesh(AUTO, model=4))
    q = sharded["params"]["kernel"].value
    assert q.codes.sharding.spec == P(None, "model")
    with jax.set_mesh(devices):
        y = jax.jit(fn)(sharded, x)
    assert relative_error(y, x.reshape(4, 64) @ np.asarray(jquant.dequantize(q))) < 1e-5
