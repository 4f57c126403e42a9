import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jquant
from jquant import training
from jquant.training.linen import TrainableDense
from jquant.training.nnx import TrainableLinear

VECTORS = load_file(Path(__file__).parents[1] / "vectors" / "paddle" / "qat_linear.safetensors")
W, X, G = VECTORS["w"], VECTORS["x"], VECTORS["grad_y"]
R = np.kron(np.eye(2, dtype=np.float32), VECTORS["hadamard32"])
FIRST = {"input_scale": np.float32(1), "batches": np.int32(0)}


def paddle(algorithm, hadamard=False, **fields):
    tracking = dict(apply_online_actscale_step=3, actscale_moving_rate=0.25)
    return dict(weight_quantize_algo=algorithm, apply_hadamard=hadamard, **tracking | fields)


def passes(config):
    """For each batch: the output, the new scale, and the gradients of the input and the kernel."""
    layer, stats = TrainableDense(32, use_bias=False, scheme=config), FIRST

    @jax.jit
    def step(x, stats):
        def apply(x, w):
            variables = {"params": {"kernel": w}, "batch_stats": stats}
            return layer.apply(variables, x, mutable="batch_stats")

        y, pull, new = jax.vjp(apply, x, W, has_aux=True)
        return y, new["batch_stats"], *pull(G)

    for x in X[:5]:
        y, stats, dx, dw = step(x, stats)
        yield y, stats["input_scale"], dx, dw


def fp8(x, scale, dtype=ml_dtypes.float8_e4m3fn):
    top = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x / scale, -top, top).astype(dtype).astype(np.float64) * scale


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-6 * abs(want).max())


@pytest.mark.parametrize(
    "case", ["a8w8linear.plain", "a8w8linear.had", "a8w4linear.plain", "a8w4linear.had"]
)
def test_paddles_integer_vectors(case):
    want = {name[len(case) + 1 :]: v for name, v in VECTORS.items() if name.startswith(case)}
    products = want["x_codes"] @ want["w_codes"].astype(np.float64) * want["w_scale"]
    for i, (y, scale, dx, dw) in enumerate(passes(paddle(case[:10], case.endswith("had")))):
        close(y, products[i] * want["x_scale_used"][i])
        close(scale, want["x_scale_stored"][i])
        close(dx, G @ want["w_dequant"].T)
        close(dw, X[i].T @ G)


@pytest.mark.parametrize(
    ("kind", "hadamard", "flag"),
    [("hybrid", True, "quant_weight_grad"), ("e4m3", False, "quant_input_grad")],
)
def test_fp8_has_paddles_scales_with_448_for_its_488(kind, hadamard, flag):
    def mended(name):
        return (VECTORS[f"fp8linear.{name}"] * (32 if name == "had.w_scale" else 1) - 1e-8) * (
            488 / 448
        ) + 1e-8

    case, turn, side = ("had", R, 32) if hadamard else ("plain", np.eye(64, dtype=np.float32), 1)
    w = turn @ fp8(turn @ W, mended(f"{case}.w_scale")) / side
    if kind == "hybrid":
        codes = VECTORS["fp8linear.hybrid.grad_codes"].view(ml_dtypes.float8_e5m2)
        g = codes.astype(np.float64) * VECTORS["fp8linear.hybrid.grad_scale"]
    else:
        g = fp8(G, mended("e4m3.grad_scale"))
    config = paddle("fp8linear", hadamard, fp8_format_type=kind, **{flag: True})
    for i, (y, scale, dx, dw) in enumerate(passes(config)):
        x = fp8(X[i] @ turn, mended(f"{case}.x_scale_used")[i]) @ turn / side
        close(y, x @ w)
        close(scale, mended(f"{case}.x_scale_stored")[i])
        close(dx, (g if flag == "quant_input_grad" else G) @ w.T)
        close(dw, x.T @ g if flag == "quant_weight_grad" else X[i].T @ G)


def test_an_nnx_layer_is_saved_with_its_scale_and_packs_into_paddles_codes(tmp_path):
    want = {name[15:]: v for name, v in VECTORS.items() if name.startswith("a8w4linear.had")}
    layer = TrainableLinear(64, 32, scheme=paddle("a8w4linear", True), rngs=nnx.Rngs(0))
    layer.kernel[...] = W
    fresh, call = nnx.clone(layer), nnx.jit(lambda layer, x: layer(x))
    with pytest.raises(ValueError, match="no training batch"):
        training.nnx.pack_model(layer)
    for x in X[:5]:
        call(layer, x)
    jquant.save(tmp_path / "layer", layer)
    layer = jquant.load(tmp_path / "layer", like=fresh)
    layer.eval()
    y = (
        want["x_codes"][5]
        @ want["w_codes"].astype(float)
        * want["w_scale"]
        * want["x_scale_used"][5]
    )
    close(call(layer, X[5]), y)
    packed = training.nnx.pack_model(layer)
    close(jquant.dequantize(packed.kernel.get_value()), want["w_dequant"])
    close(call(packed, X[5]), y)


def test_epsilon_is_added_to_both_scales_and_an_untrained_layer_uses_the_batchs():
    layer = TrainableDense(32, use_bias=False, scheme=paddle("a8w8linear", scale_epsilon=0.01))
    y = jax.jit(layer.apply)({"params": {"kernel": W}, "batch_stats": FIRST}, X[0])
    of_x, of_w = abs(X[0]).max() / 127 + 0.01, abs(W).max(0) / 127 + 0.01
    close(y, np.rint(X[0] / of_x) @ np.rint(W / of_w) * of_x * of_w)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.DenseGeneral(32, (-2, -1), name="mix")(x.reshape(-1, 2, 16)), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
        axes = {"params": 0, "batch_stats": 0}
        layers = nn.scan(Layer, variable_axes=axes, split_rngs={"params": True}, length=2)
        table = nn.Embed(16, 32, name="table")
        return table.attend(layers(name="layers")(table(ids), None)[0])


RULES = [
    {"match": "table", "scheme": "int4", "method": "minmax"},
    {
        "match": "*",
        "scheme": "int3",
        "method": "minmax",
        "activations": {"format": "int8", "scale": "abs_max"},
    },
]
IDS = np.arange(4)


def test_a_prepared_linen_model_packs_into_what_it_computed():
    floats = jax.jit(Model().init)(jax.random.key(0), IDS)
    module, variables = training.linen.prepare_model(Model(), floats, {"rules": RULES}, IDS)
    variables |= jax.jit(lambda v: module.apply(v, IDS, mutable="batch_stats")[1])(variables)
    want = jax.jit(module.apply)(variables, IDS + 3)
    assert (
        0.05
        < jnp.linalg.norm(want - jax.jit(Model().apply)(floats, IDS + 3)) / jnp.linalg.norm(want)
        < 0.5
    )
    module, packed = training.linen.pack_model(module, variables, IDS)
    assert list(packed) == ["params"]
    close(jax.jit(module.apply)(packed, IDS + 3), want)


class Twin(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.table = nnx.Embed(16, 32, rngs=rngs)
        self.mix = nnx.LinearGeneral((2, 16), 32, axis=(-2, -1), rngs=rngs)

    def __call__(self, ids):
        return self.table.attend(self.mix(self.table(ids).reshape(-1, 2, 16)))


def test_a_prepared_nnx_model_packs_into_what_it_computed():
    floats, call = Twin(), nnx.jit(lambda model, ids: model(ids))
    model = training.nnx.prepare_model(floats, {"rules": RULES})
    grads = nnx.jit(nnx.grad(lambda model: (model(IDS) ** 2).sum()))(model)
    assert all(np.any(grad) for grad in jax.tree.leaves(grads))
    model = nnx.view(model, use_running_average=True)
    want = call(model, IDS + 3)
    assert not np.allclose(want, call(floats, IDS + 3), atol=1e-3)
    close(call(training.nnx.pack_model(model), IDS + 3), want)


def test_straight_through_has_the_packed_values_and_the_floats_gradient():
    config = {"rules": [{"match": "a", "scheme": "nf4", "method": "minmax"}]}
    params = {"a": {"kernel": W}, "b": {"kernel": W + 1}}
    values, tangents = jax.jit(
        lambda p: jax.jvp(lambda p: training.straight_through(p, config), (p,), (p,))
    )(params)
    close(
        values["a"]["kernel"],
        jquant.dequantize(jquant.quantize_tree(params, config)["a"]["kernel"]),
    )
    jax.tree.map(np.testing.assert_array_equal, (values["b"], tangents), (params["b"], params))


ON_TWO_DEVICES = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
from jax import P
from jquant.training.linen import TrainableDense

layer = TrainableDense(16, scheme=dict(weight_quantize_algo="fp8linear", quant_weight_grad=True))
x = np.random.default_rng(0).normal(size=(2, 32)).astype("f4") * np.float32([[1], [9]])
params = {"kernel": x.T.repeat(8, 1), "bias": x[0, :16]}

def step(params, x):
    def loss(params):
        y, new = layer.apply({"params": params}, x, mutable="batch_stats")
        return (y**2).sum(), new["batch_stats"]["input_scale"][None]
    return jax.grad(loss, has_aux=True)(params)

mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
specs = dict(mesh=mesh, in_specs=(P(), P("data")), out_specs=(P(), P("data")))
grads, scales = jax.jit(jax.shard_map(step, **specs))(params, x)
np.testing.assert_allclose(scales, [abs(x).max() / 448 + 1e-8] * 2, rtol=1e-6)
np.testing.assert_allclose(grads["kernel"], jax.jit(step)(params, x)[0]["kernel"], rtol=1e-4)
"""


def test_devices_agree_on_scales_and_gradients():
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], check=True)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (paddle("a8w8linear", actscale_moving_rate=2), "from 0 to 1"),
        (paddle("a8w8linear", quant_input_grad=True), "no effect"),
        (paddle("a8w8linear", smooth=True), "need calibration"),
        (paddle("a8w8linear", True, hadamard_block_size=128), "do not divide"),
        (paddle("a8w8linear", ignore_modules=["head"]), "use prepare_model"),
        (paddle("fp8linear", fp8_format_type="e3m4"), "fp8_format_type"),
    ],
)
def test_refusals(scheme, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(TrainableDense(32, scheme=scheme).init, jax.random.key(0), X[0])


def test_missing_scales_are_named():
    with pytest.raises(ValueError, match="keeps the scale of its inputs in 'batch_stats'"):
        TrainableDense(32, use_bias=False).apply({"params": {"kernel": W}}, X[0])
