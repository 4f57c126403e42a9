import subprocess
import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jquant
from benchmarks.flax_models import NnxTransformer, Size
from jquant.nnx import quantize_model
from tests.reference import normal, relative_error
from tests.twins import decodes, notes, packed_slices, randomized, twin

SIZE = Size(vocabulary=64, width=32, heads=2, depth=2)
IDS = np.array([[3, 30, 7]])
SCHEME = {"rules": [{"match": "*", "scheme": "int4", "method": "minmax"}]}

call = nnx.jit(lambda model, x: model(x))


def build(make):
    definition, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return nnx.merge(definition, randomized(state))


def convert_and_compare(make, x):
    model = build(make)
    converted = quantize_model(model, SCHEME)
    definition, floats = nnx.split(model)
    want = call(nnx.merge(definition, twin(floats, nnx.state(converted))), x)
    assert relative_error(call(converted, x), want) < 2e-6
    return converted


@pytest.fixture(scope="module")
def transformer():
    return convert_and_compare(lambda rngs: NnxTransformer(SIZE._replace(mixers=True), rngs), IDS)


def test_flaxs_layers_and_custom_ones_are_fused(transformer):
    lines = notes(jquant.summary(transformer))
    assert not decodes(lambda model: model(IDS), transformer)
    assert sum("int4-g32" in line for line in lines.values()) == 9
    assert isinstance(transformer, NnxTransformer)
    assert isinstance(transformer.embed, jquant.nnx.QuantEmbed)


def test_scan_copies_no_weights():
    model = quantize_model(build(lambda rngs: NnxTransformer(SIZE, rngs)), SCHEME)
    x = normal(1, 1, 32)
    assert not packed_slices(lambda model: model(IDS), model)
    run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    assert len(packed_slices(lambda layers: run(x, layers), model.layers)) == 6


def test_results_save_and_load(transformer, tmp_path):
    definition, state = nnx.split(transformer)
    blank = jax.tree.map(jnp.zeros_like, state)
    jquant.save(tmp_path / "ours", transformer)
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "orbax", state)
        orbax.wait_until_finished()
        from_orbax = orbax.restore(tmp_path / "orbax", blank)
    ours = jquant.load(tmp_path / "ours", like=nnx.merge(definition, blank))
    data = flax.serialization.to_bytes(nnx.to_pure_dict(nnx.as_pure(state)))
    pure = flax.serialization.from_bytes(nnx.to_pure_dict(nnx.as_pure(blank)), data)
    nnx.replace_by_pure_dict(blank, pure)
    again = quantize_model(transformer, SCHEME)
    for loaded in ours, nnx.merge(definition, from_orbax), nnx.merge(definition, blank), again:
        np.testing.assert_array_equal(call(loaded, IDS), call(transformer, IDS))
        assert jquant.summary(loaded) == jquant.summary(transformer)


def test_gradients_reach_the_float_parameters_only(transformer):
    gradients = jax.eval_shape(nnx.grad(lambda model: model(IDS).sum()), transformer)
    assert {path[-1] for path, _ in nnx.to_flat_state(gradients)} == {"bias", "scale"}


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda r: nnx.LinearGeneral((4, 8), (2, 8), axis=(1, -1), rngs=r), (3, 4, 5, 8)),
        (lambda r: nnx.LinearGeneral(32, 16, batch_axis={0: 2}, rngs=r), (2, 3, 32)),
        (lambda r: nnx.Einsum("btd,ndh->bnth", (2, 32, 16), (2, 16), rngs=r), (2, 3, 32)),
    ],
)
def test_each_known_layer(make, shape):
    assert "not fused" not in jquant.summary(convert_and_compare(make, normal(*shape)))


class Doubled(nnx.Linear):
    def __call__(self, x):
        return x @ self.kernel + x @ self.kernel.get_value()


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Embed(48, 32, rngs=rngs)
        self.head = nnx.Einsum("btd,vd->btv", (48, 32), rngs=rngs)
        self.head.kernel = self.table.embedding
        shared = Doubled(32, 32, use_bias=False, rngs=rngs)
        self.steps = nnx.List([shared, nnx.Conv(32, 32, 3, rngs=rngs), shared])

    def __call__(self, ids):
        x = self.table(ids)
        for step in self.steps:
            x = step(x)
        return self.head(x)


def test_ties_subclasses_and_outside_readers():
    model = convert_and_compare(Tied, IDS)
    assert model.head.kernel is model.table.embedding
    assert model.steps[0] is model.steps[2]
    lines = notes(jquant.summary(model))
    assert "tied to" in lines["table"] + lines["head"]
    assert not decodes(lambda model: model(IDS), model)
    assert "skipped" in lines["steps.1"]
    table = model.table.embedding
    with pytest.warns(jquant.FallbackWarning, match="outside its layer"):
        reads = table[...], table.value, table.T.T, jnp.asarray(table)
    for read in reads:
        np.testing.assert_array_equal(read, jquant.dequantize(table.get_value()))


def test_the_model_is_copied_unless_donated_and_keeps_annotations():
    metadata = dict(out_sharding=("heads", None, "data"), eager_sharding=False)
    layer = nnx.LinearGeneral((2, 16), 16, axis=(1, 2), kernel_metadata=metadata, rngs=nnx.Rngs(0))
    converted = quantize_model(layer, SCHEME)
    assert converted.kernel.out_sharding == ("heads", "data")
    assert converted.bias is not layer.bias
    assert type(layer) is nnx.LinearGeneral
    assert not layer.kernel[...].is_deleted()
    quantize_model(layer, SCHEME, donate=True)
    assert layer.kernel[...].is_deleted()


def test_mistakes(transformer):
    with pytest.raises(ValueError, match=r"add jquant\.nnx\.Packed to the filter"):
        transformer.layers.up(normal(1, 32))
    with pytest.raises(ValueError, match=r"jquant\.linen\.quantize_model"):
        quantize_model({}, "int4")


class Custom(nnx.Module):
    """Its weights have no telling names, and it keeps state in itself and in an argument."""

    def __init__(self, rngs):
        self.rows, self.head = (nnx.Param(jax.random.normal(rngs(), (48, 32))) for _ in range(2))
        self.layer, self.calls = nnx.Linear(32, 32, rngs=rngs), nnx.Variable(jnp.zeros(()))

    def step(self, ids, cache, *, scale):
        self.calls[...] += 1
        cache[...] = self.layer(self.rows[ids])
        return scale * cache[...] @ self.head.T


def test_an_example_call_shows_each_use_and_state_is_kept():
    model, cache = build(Custom), nnx.Cache(jnp.zeros((1, 3, 32)))
    with pytest.warns(jquant.FallbackWarning, match="75% .* no example call"):
        quantize_model(model, SCHEME)
    converted = quantize_model(model, SCHEME, IDS, cache, method="step", scale=2)
    assert not cache[...].any()
    definition, floats = nnx.split(model)
    reference = nnx.merge(definition, twin(floats, nnx.state(converted)), copy=True)
    step, theirs = lambda model, cache: model.step(IDS, cache, scale=3), nnx.clone(cache)
    assert not decodes(step, converted, cache)
    assert relative_error(nnx.jit(step)(converted, cache), step(reference, theirs)) < 2e-6
    assert relative_error(cache[...], theirs[...]) < 2e-6
    assert converted.calls[...] == reference.calls[...] == model.calls[...] + 1


class Log:
    def __init__(self):
        self.seen = []


class Imperative(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(32, 32, rngs=rngs)

    def __call__(self, x, seen):
        y = self.layer(x)
        getattr(seen, "seen", seen).append(y)
        return y

    def keeping(self, x):
        self.y = nnx.Intermediate(self.layer(x))

    def until_small(self, x):
        while jnp.abs(x).max() > 1:
            x = self.layer(x) / 100
        return x


def test_methods_keep_their_effects_on_python_objects():
    model, x = quantize_model(build(Imperative), SCHEME), normal(2, 32)
    want = x @ jquant.dequantize(model.layer.kernel.get_value()) + model.layer.bias[...]

    def effects(model, x):
        log, items = Log(), []
        model(x, log), model(x, items), model.keeping(x)
        return log.seen[0], items[0], model.y[...]

    assert not decodes(effects, model, x)
    for results in jax.jit(effects)(model, x), effects(model, x):
        assert all(relative_error(result, want) < 2e-6 for result in results)
    assert relative_error(model.until_small(x), want / 100) < 2e-6


FRESH = """
import sys, jax, numpy as np, jquant
from flax import nnx
from benchmarks.flax_models import NnxTransformer, Size

shapes = nnx.eval_shape(lambda: NnxTransformer(Size(64, 32, 2, 2, True), nnx.Rngs(0)))
model = jquant.load(sys.argv[1], like=jquant.nnx.quantize_model(shapes, "int4"))
assert not [a for a in jax.live_arrays() if a.dtype == np.float32 and a.size >= 32 * 32]
np.save(sys.argv[2], nnx.jit(lambda model, x: model(x))(model, np.array([[3, 30, 7]])))
"""


def test_a_fresh_process_loads_a_model_and_builds_no_floats(transformer, tmp_path):
    jquant.save(tmp_path / "model", transformer)
    command = [sys.executable, "-c", FRESH, tmp_path / "model", tmp_path / "y.npy"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), call(transformer, IDS))


def test_weights_stay_packed_where_nnxs_transforms_write_them_back():
    class Model(nnx.Module):
        def __init__(self, rngs):
            layer = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))
            self.layers = layer(jax.random.split(rngs(), 2))

        def __call__(self, x):
            step = nnx.remat(lambda layer, x: layer(x))
            return nnx.scan(step, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.layers, x)

    model = convert_and_compare(Model, normal(2, 32))
    assert isinstance(model.layers.kernel.get_raw_value(), jquant.QuantArray)
