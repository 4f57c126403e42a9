import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jquant
from jquant import training
from tests import tiny_models

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
W, X = (RNG.normal(size=shape).astype(np.float32) for shape in [(2, 64, 32), (2, 3, 64)])


def rules(scheme="nf4", **options):
    return {"rules": [{"match": "*", "scheme": scheme, "method": "minmax", **options}]}


def random_adapters(model, **options):
    shapes = jax.eval_shape(lambda: training.init_adapters(model, KEY, 2, **options))
    return jax.tree.map(lambda like: RNG.normal(0, 0.2, like.shape).astype(np.float32), shapes)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * abs(want).max())


@pytest.fixture(scope="module")
def params():
    return jquant.quantize_tree({"layer": {"kernel": W}}, rules())


def test_every_op_adds_the_adapter(params):
    adapters = random_adapters(params)
    q = training.with_adapters(params, adapters, scale=3)["layer"]["kernel"]
    w = jquant.dequantize(params["layer"]["kernel"])
    w = np.asarray(w) + 3 * adapters["layer"]["down"] @ adapters["layer"]["up"]
    ids, index = np.array([[1, -1]]), np.array([1, 0, 1])

    @jax.jit
    def ops(q):
        products = X @ q, X[0, 0] @ q, jquant.matmul(X[0], q, index=index)
        return *products, jquant.dequantize(q.T), *(jquant.take(q, ids, a) for a in range(3))

    products = X @ w, X[0, 0] @ w, np.einsum("ri,rio->ro", X[0], w[index])
    jax.tree.map(close, ops(q), (*products, w.mT, *(w.take(ids, a) for a in range(3))))


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_the_backward_pass_keeps_no_float_weight(params, implementation):
    def residuals(adapters, params, x):
        def apply(adapters, x):
            q = training.with_adapters(params, adapters)["layer"]["kernel"]
            return jquant.matmul(x, q, implementation=implementation)

        return jax.vjp(apply, adapters, x)[1]

    kept = jax.tree.leaves(jax.eval_shape(residuals, random_adapters(params), params, X))
    assert 0 < max(each.size for each in kept if each.dtype == np.float32) < W.size / 8


def test_the_compiled_backward_pass_decodes_one_weight_at_a_time():
    def loss(x, weights):
        return functools.reduce(lambda x, q: jnp.tanh(x @ q), weights, x).sum()

    q = jax.eval_shape(lambda: jquant.quantize(np.eye(256, dtype="f4"), "int4", method="minmax"))
    program = jax.jit(jax.grad(loss)).lower(np.ones((1, 256), np.float32), [q] * 8).compile()
    assert program.memory_analysis().temp_size_in_bytes < 3 * 4 * q.size


def test_adapters_start_at_nothing_save_alone_and_merge(params, tmp_path):
    first = training.init_adapters(params, KEY, rank=2)["layer"]
    assert np.all(first["down"])
    assert not np.any(first["up"])
    jquant.save(tmp_path / "adapters.safetensors", random_adapters(params))
    adapters = jquant.load(tmp_path / "adapters.safetensors")
    params = jquant.quantize_tree({"layer": {"kernel": W}}, rules(activations={"hadamard": 32}))
    adapted = training.with_adapters(params, adapters)
    with pytest.raises(ValueError, match="merge_adapters"):
        jquant.save(tmp_path / "model", adapted)
    merged = training.merge_adapters(
        params, adapters, scheme=jquant.Scheme("fp12", (32, 1), method="minmax")
    )
    want, got = (jquant.dequantize(tree["layer"]["kernel"]) for tree in (adapted, merged))
    assert np.linalg.norm(got - want) < 0.004 * np.linalg.norm(want)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(nn.Dense(32, name="dense")(x)), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, ids):
        options = dict(variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        table = nn.Embed(16, 32, name="table")
        x, _ = nn.scan(nn.remat(Layer), **options)(name="layers")(table(ids), None)
        return table.attend(x)


def test_gradients_through_a_scan_and_a_tied_table_are_the_float_models():
    ids, bias = np.arange(3), np.zeros((2, 32), np.float32)

    def tree(kernel, table):
        layers = {"dense": {"kernel": kernel, "bias": bias}}
        return {"params": {"layers": layers, "table": {"embedding": table}}}

    module, packed = jquant.linen.quantize_model(
        Scanned(), tree(W[:, :32] / 6, W[0, :16]), rules(), ids
    )
    assert list(random_adapters(packed)) == ["layers.dense"]
    adapters = random_adapters(packed, match=["*", "table"])

    def ours(adapters, packed):
        return module.apply(training.with_adapters(packed, adapters), ids).var()

    def floats(adapters, packed):
        dense, table = (each["down"] @ each["up"] for each in adapters.values())
        dense += jquant.dequantize(packed["params"]["layers"]["dense"]["kernel"])
        table = table.T + jquant.dequantize(packed["params"]["table"]["embedding"])
        return Scanned().apply(tree(dense, table), ids).var()

    jax.tree.map(close, *(jax.jit(jax.grad(f))(adapters, packed) for f in (ours, floats)))


def test_an_nnx_model_is_adapted_in_a_copy():
    model = nnx.Sequential(nnx.Linear(64, 32, rngs=nnx.Rngs(0)))
    model = jquant.nnx.quantize_model(model, rules())
    adapters, frozen = random_adapters(model), model(X)
    y = nnx.jit(lambda model, adapters: training.with_adapters(model, adapters)(X))(model, adapters)
    close(y, frozen + X @ adapters["layers.0"]["down"] @ adapters["layers.0"]["up"])
    np.testing.assert_array_equal(model(X), frozen)


def test_a_language_models_gradients_are_those_of_peft_on_the_torch_layers(tmp_path):
    peft = pytest.importorskip("peft")
    import torch

    import torch_bridge

    tiny_models.save_tiny(tmp_path / "floats", num_hidden_layers=1)
    lm = jquant.load_model(tmp_path / "floats", rules(), precision="exact")
    lm.save(tmp_path / "packed")
    adapters = random_adapters(lm.params, match=["*.k_proj", "*.down_proj"])

    def loss(adapters, params):
        return lm.apply(training.with_adapters(params, adapters, 2), tiny_models.IDS)[0].var()

    grads = jax.jit(jax.grad(loss))(adapters, lm.params)
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["k_proj", "down_proj"])
    model = torch_bridge.load_model(tmp_path / "packed", precision="exact")
    model = peft.get_peft_model(model, config)
    twins = {}
    for name, adapter in adapters.items():
        layer = model.base_model.model.get_submodule(name)
        assert isinstance(layer.base_layer, torch_bridge.QuantLinear)
        twins[name] = {"down": layer.lora_A.default.weight, "up": layer.lora_B.default.weight}
        jax.tree.map(lambda p, value: p.data.copy_(torch.tensor(value).T), twins[name], adapter)
    model(torch.tensor(tiny_models.IDS)).logits.var(correction=0).backward()
    jax.tree.map(lambda got, p: close(got, p.grad.numpy().T), grads, twins)
    model.save_pretrained(tmp_path / "adapters")
    assert len(jquant.load(tmp_path / "adapters" / "adapter_model.safetensors")) == 4
    assert config.base_model_name_or_path == str(tmp_path / "packed")


def test_refusals(params, tmp_path):
    adapters = random_adapters(params)
    for message, call in {
        "no packed weight": lambda: training.init_adapters({"kernel": W}, KEY),
        "Did you mean 'layer'": lambda: training.init_adapters(params, KEY, match="layr"),
        "1 or more": lambda: training.init_adapters(params, KEY, rank=0),
        "no packed layer 'other'": lambda: training.with_adapters(params, {"other": {}}),
        "layer: its adapter has": lambda: training.with_adapters(params, {"layer": {"down": X}}),
        "already": lambda: training.with_adapters(
            training.with_adapters(params, adapters), adapters
        ),
        "has an adapter": lambda: jquant.save(
            tmp_path / "adapted", training.with_adapters(params, adapters)
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
