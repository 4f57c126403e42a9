import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jquant
from tests.inputs_reference import config_of
from tests.reference import relative_error

RNG = np.random.default_rng(0)
MIXING = RNG.normal(size=(32, 32)) * np.geomspace(0.5, 0.002, 32)[:, None]
*BATCHES, HELD_OUT = (RNG.normal(size=(5, 64, 32, 32)) @ MIXING).astype(np.float32)
STATIC = config_of({"format": "int8", "scale": "abs_max"})


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x)), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return nn.Dense(32)(blocks()(x, None)[0])


def mlp():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(32, 32, rngs=rngs), nnx.gelu, nnx.Linear(32, 32, rngs=rngs))


def test_a_scanned_linen_model_gains_on_inputs_that_it_has_not_seen(capsys):
    variables = jax.jit(Scanned().init)(jax.random.key(0), HELD_OUT)
    module, plain = jquant.linen.quantize_model(Scanned(), variables, "int3", HELD_OUT)
    _, fitted = jquant.linen.quantize_model(Scanned(), variables, "int3", calibrate=iter(BATCHES))
    assert jax.tree.structure(fitted) == jax.tree.structure(plain)
    expected, apply = jax.jit(Scanned().apply)(variables, HELD_OUT), jax.jit(module.apply)
    errors = [relative_error(apply(each, HELD_OUT), expected) for each in (fitted, plain)]
    assert errors[0] < errors[1] / 2
    assert "Calibrating" in capsys.readouterr().err


def test_an_nnx_model_gains_too():
    model = mlp()
    fitted, plain = (jquant.nnx.quantize_model(model, "int3", calibrate=c) for c in (BATCHES, None))
    errors = [relative_error(each(HELD_OUT), model(HELD_OUT)) for each in (fitted, plain)]
    assert errors[0] < errors[1] / 2


class Decoder(nnx.Module):
    def __init__(self):
        self.mlp, self.steps = mlp(), nnx.Variable(jnp.zeros(()))

    def decode(self, x, cache, *, gain):
        self.steps[...] += 1
        cache.seen[...] += x
        return self.mlp(cache.seen[...]) * gain


class Cache(nnx.Module):
    def __init__(self):
        self.seen = nnx.Cache(jnp.zeros(HELD_OUT.shape))


@pytest.mark.parametrize("by_name", [True, False])
def test_an_nnx_method_is_calibrated_and_changes_nothing(by_name):
    model, cache = Decoder(), Cache()
    if by_name:
        call = dict(method="decode", calibrate=[(x, cache) for x in BATCHES])
    else:
        method = lambda model, x, state, gain: model.decode(x, state, gain=gain)  # noqa: E731
        call = dict(method=method, calibrate=BATCHES, state=cache)
    fitted = jquant.nnx.quantize_model(model, "int3", gain=2.0, **call)
    assert not any(v[...].any() for v in (model.steps, fitted.steps, cache.seen))
    np.testing.assert_array_equal(model.mlp(HELD_OUT), mlp()(HELD_OUT))
    direct = jquant.nnx.quantize_model(mlp(), "int3", calibrate=BATCHES)
    np.testing.assert_array_equal(fitted.decode(HELD_OUT, cache, gain=1), direct(HELD_OUT))
    np.testing.assert_array_equal(cache.seen[...], HELD_OUT)


def test_a_recurrent_layer_is_observed_at_every_step():
    class Recurrent(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            cell, state = nn.GRUCell(32), jnp.zeros_like(x)
            for _ in range(3):
                state, _ = cell(state, nn.Dropout(0.5, deterministic=not train)(x))
            return state

    variables = jax.jit(Recurrent().init, static_argnums=2)(jax.random.key(0), HELD_OUT, False)
    batches = [(batch, False) for batch in BATCHES]
    module, fitted = jquant.linen.quantize_model(Recurrent(), variables, STATIC, calibrate=batches)
    got = jax.jit(module.apply, static_argnums=2)(fitted, HELD_OUT, False)
    # The first state is zero, and a peak from it alone would clip all the others away.
    assert relative_error(got, Recurrent().apply(variables, HELD_OUT, False)) < 0.05


def test_a_layer_that_cannot_be_followed_is_rounded_with_a_warning():
    class Branching(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(32, 32, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return jax.lax.cond(x.sum() > 0, lambda: self.layer(x), lambda: x)

    with pytest.warns(UserWarning, match="layer: rounded without calibration"):
        fitted = jquant.nnx.quantize_model(Branching(), "int3", calibrate=BATCHES)
    plain = jquant.nnx.quantize_model(Branching(), "int3")
    np.testing.assert_array_equal(fitted.layer(HELD_OUT), plain.layer(HELD_OUT))
    with pytest.raises(ValueError, match=r"layer: its inputs cannot be measured, .* cond"):
        jquant.nnx.quantize_model(Branching(), STATIC, calibrate=BATCHES)


def test_explicit_mesh_axes_are_refused():
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Explicit,))
    batch = jax.device_put(HELD_OUT, jax.NamedSharding(mesh, jax.P("data")))
    with pytest.raises(ValueError, match="Explicit mesh axes"):
        jquant.nnx.quantize_model(mlp(), "int3", calibrate=[batch])


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "holds no batch"),
        ([HELD_OUT[:0]], "are empty"),
        (HELD_OUT, "a list of batches"),
        ([HELD_OUT, HELD_OUT[:2]], "batch 1 .* one shape"),
        ([HELD_OUT, HELD_OUT * jnp.nan], r"layers\.0: in batch 1, .* NaN"),
    ],
)
def test_bad_batches_are_refused(batches, message):
    model = mlp()
    with pytest.raises(ValueError, match=message):
        jquant.nnx.quantize_model(model, "int3", calibrate=batches, donate=True)
    assert np.isfinite(model(HELD_OUT)).all()
