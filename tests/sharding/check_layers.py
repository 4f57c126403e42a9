"""Flax's partitioning annotations. test_devices.py runs this file."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jquant
from tests.reference import normal, random_weight, relative_error
from tests.sharding.helpers import AUTO, EXPLICIT, collectives, mesh, run, share

INIT = nn.initializers.normal(1.0)
SCHEME = jquant.Scheme("int8", (32, 1), method="minmax")


class Mlp(nn.Module):
    dense: type = jquant.QuantDense

    @nn.compact
    def __call__(self, x):
        x = self.dense(768, use_bias=False, name="up")(x)
        return self.dense(64, use_bias=False, name="down")(nn.relu(x))


@pytest.mark.parametrize(
    ("kind", "placed", "converted"),
    [(AUTO, False, False), (EXPLICIT, True, False), (AUTO, True, True)],
)
def test_linen(kind, placed, converted):
    (up, a), (down, b) = random_weight("int4", 64, 768), random_weight("int4-g128", 768, 64)
    boxes = (
        nn.Partitioned(up, (None, "model")),
        nn.LogicallyPartitioned(down, ("mlp", None), rules=[("mlp", "model")]),
    )
    variables = {"params": {"up": {"kernel": boxes[0]}, "down": {"kernel": boxes[1]}}}
    model, x, devices = Mlp(), normal(4, 64), mesh(kind, model=4)
    if converted:
        model, variables = jquant.linen.quantize_model(Mlp(nn.Dense), variables, None, x)
    if placed:
        variables = jquant.shard(variables, devices)
        assert share(variables) < 1.05 * (up.nbytes + down.nbytes) / 4
    with jax.set_mesh(devices):
        y, compiled = run(model.apply, variables, x)
    assert relative_error(y, np.maximum(x @ a, 0) @ b) < 2e-6
    assert collectives(compiled) == {"all-reduce": 1}


def test_a_table_is_used_where_flax_puts_it():
    q, w = random_weight("int8", 128, 256)
    variables = {"params": {"embedding": nn.Partitioned(q.T, ("model", None))}}
    layer, devices, x = jquant.QuantEmbed(256, 128), mesh(EXPLICIT, model=4), normal(4, 128)
    placed = jax.device_put(variables, nn.get_sharding(variables, devices))
    with jax.set_mesh(devices):
        y, compiled = run(lambda v: layer.apply(v, x, method="attend"), placed)
    assert relative_error(y, x @ w) < 2e-6
    assert collectives(compiled) == {"all-reduce": 1}


class Tied(nnx.Module):
    def __init__(self, embed, linear, **options):
        rngs, init = nnx.Rngs(0), nnx.with_partitioning(INIT, ("model", None))
        self.table = embed(128, 128, embedding_init=init, rngs=rngs, **options)
        self.layer = linear(128, 128, kernel_init=init, rngs=rngs, **options)

    def __call__(self, ids):
        return self.table.attend(self.layer(self.table(ids)))


@pytest.mark.parametrize(("kind", "converted"), [(AUTO, False), (EXPLICIT, True)])
def test_nnx_shards_as_it_builds(kind, converted):
    ids = np.array([0, 70, 127])
    with jax.set_mesh(mesh(kind, model=4)):
        if converted:
            config = {"rules": [{"match": "*", "scheme": "int8", "method": "minmax"}]}
            model = jquant.nnx.quantize_model(Tied(nnx.Embed, nnx.Linear), config)
        else:
            model = Tied(jquant.nnx.QuantEmbed, jquant.nnx.QuantLinear, scheme=SCHEME)
        y, compiled = run(lambda model: model(ids), model)
    weights = model.table.embedding.get_value(), model.layer.kernel.get_value()
    assert [share(q) for q in weights] == [q.nbytes / 4 for q in weights]
    assert weights[0].codes.sharding.spec == jax.P(None, "model")
    table, kernel = (np.asarray(jquant.dequantize(q), np.float64) for q in weights)
    assert relative_error(y, table[ids] @ kernel @ table.T) < 2e-6
    assert collectives(compiled).keys() == {"all-reduce"}
