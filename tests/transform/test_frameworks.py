"""Models of other libraries than Flax, as their users write them."""

import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from benchmarks import zoo
from jquant.array import is_packed
from tests.reference import normal, relative_error
from tests.twins import decodes, twin

os.environ["KERAS_BACKEND"] = "jax"
SCHEME = {"rules": [{"match": "*", "scheme": "int4", "method": "minmax"}]}
SIZE, IDS = zoo.Size(vocabulary=64, width=32, heads=2, depth=1), jnp.array([[3, 30, 7]])


@pytest.mark.parametrize("name", ["equinox", "haiku", "keras"])
def test_a_transformer_is_packed_and_fused(name):
    model, floats, *_ = zoo.MODELS[name](SIZE)
    fn, packed = jquant.quantize_function(model, floats, SCHEME, IDS)
    leaves = jax.tree.leaves(packed, is_leaf=is_packed)
    assert [is_packed(leaf) for leaf in leaves] == [leaf.size >= 32 * 32 for leaf in leaves]
    assert not decodes(fn, packed, IDS)
    assert (
        relative_error(jax.jit(fn)(packed, IDS), jax.jit(model)(twin(floats, packed), IDS)) < 1e-5
    )


def test_keras_variables_are_taken_as_they_are():
    import keras

    layer, x = keras.layers.Dense(16), normal(2, 32)
    layer.build(x.shape)
    call = lambda params, x: layer.stateless_call(params, [], x)[0]  # noqa: E731
    fn, (kernel, bias) = jquant.quantize_function(call, layer.trainable_variables, SCHEME, x)
    assert relative_error(jax.jit(fn)([kernel, bias], x), x @ jquant.dequantize(kernel)) < 1e-5


def test_an_equinox_module_with_functions_in_it_saves_and_loads(tmp_path):
    def build():
        return eqx.nn.MLP(32, 16, 64, 1, jax.nn.gelu, key=jax.random.key(0))

    call, x = lambda model, x: model(x), normal(32)
    fn, packed = jquant.quantize_function(call, build(), SCHEME, x)
    jquant.save(tmp_path / "mlp", packed)
    fresh, like = jquant.quantize_function(call, eqx.filter_eval_shape(build), SCHEME, x)
    loaded = jquant.load(tmp_path / "mlp", like=like)
    np.testing.assert_array_equal(eqx.filter_jit(fresh)(loaded, x), eqx.filter_jit(fn)(packed, x))
