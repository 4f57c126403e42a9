import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jquant
from benchmarks.flax_models import LinenTransformer, Size
from jquant.linen import quantize_model
from jquant.quantizer import tree
from tests.reference import normal, relative_error
from tests.twins import notes, packed_slices, randomized, twin

SIZE = Size(vocabulary=64, width=32, heads=2, depth=2)
IDS = np.array([[3, 30, 7]])
SCHEME = {"rules": [{"match": "*", "scheme": "int4", "method": "minmax"}]}
STACKED = dict(variable_axes={"params": 0}, split_rngs={"params": True})


def init(module, *args, **kwargs):
    return randomized(jax.eval_shape(lambda: module.init(jax.random.key(0), *args, **kwargs)))


def convert_and_compare(module, *args, config=SCHEME, **kwargs):
    floats = init(module, *args, **kwargs)
    converted, packed = quantize_model(module, floats, config, *args, **kwargs)
    got = jax.jit(lambda v: converted.apply(v, *args, **kwargs))(packed)
    want = jax.jit(lambda v: module.apply(v, *args, **kwargs))(twin(floats, packed))
    assert got.dtype == want.dtype
    assert relative_error(got, want) < (2e-6 if got.dtype == np.float32 else 2e-2)
    return converted, packed


def model_of(body):
    return type("Model", (nn.Module,), {"__call__": nn.compact(body)})()


@pytest.fixture(scope="module")
def transformer():
    module, variables = convert_and_compare(LinenTransformer(SIZE), IDS)
    return module, variables, jax.jit(module.apply)


def test_flaxs_layers_and_a_custom_one_are_fused(transformer):
    module, variables, _ = transformer
    lines = notes(jquant.summary(variables))
    assert "not fused" not in jquant.summary(variables)
    assert sum("int4-g32" in line for line in lines.values()) == 8
    assert jax.jit(module.apply).lower(variables, IDS).as_text().count("custom_call @jquant") >= 5


def test_scan_copies_no_weights(transformer):
    module, variables, _ = transformer
    assert not packed_slices(lambda v: module.apply(v, IDS), variables)
    stack = variables["params"]["layers"]["down"]["kernel"]
    by_hand = lambda q: jax.lax.map(lambda one: jnp.ones(128) @ one, q)  # noqa: E731
    assert packed_slices(by_hand, stack)


def test_results_save_and_load(transformer, tmp_path):
    _, variables, apply = transformer
    jquant.save(tmp_path / "ours", variables)
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "orbax", variables)
        orbax.wait_until_finished()
        from_orbax = orbax.restore(tmp_path / "orbax", variables)
    from_bytes = flax.serialization.from_bytes(variables, flax.serialization.to_bytes(variables))
    for loaded in jquant.load(tmp_path / "ours"), from_orbax, from_bytes:
        np.testing.assert_array_equal(apply(loaded, IDS), apply(variables, IDS))
        assert jquant.summary(loaded) == jquant.summary(variables)
    fresh, loaded = quantize_model(LinenTransformer(SIZE), loaded, SCHEME, IDS)
    np.testing.assert_array_equal(jax.jit(fresh.apply)(loaded, IDS), apply(variables, IDS))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Dense(16, dtype=jnp.bfloat16), (32,)),
        (nn.DenseGeneral((2, 8), axis=(-1, 1)), (3, 4, 5, 8)),
        (nn.DenseGeneral(16, batch_dims=(0,)), (2, 3, 32)),
        (nn.Einsum((2, 32, 16), "btd,ndh->bnth"), (2, 3, 32)),
        (nn.Einsum((2, 16, 32), "...nh,ndh->...d"), (3, 2, 32)),
        (nn.Einsum((16, 32), "b t d, v d -> v b"), (2, 3, 32)),
    ],
)
def test_each_known_layer(layer, shape):
    _, packed = convert_and_compare(layer, normal(*shape))
    assert list(packed) == ["params"]


@pytest.mark.parametrize("axis", [0, 1])
def test_nested_scan_vmap_and_jit(axis):
    def expert(_, x):
        return nn.jit(nn.Einsum)((2, 32, 16), "td,ndh->tnh", name="fc")(x).reshape(x.shape)

    def block(self, x, _):
        experts = nn.vmap(type(model_of(expert)), **STACKED)(name="experts")
        return experts(x) @ self.param("w", nn.initializers.ones, (32, 32)), None

    def body(_, x):
        options = STACKED | dict(variable_axes={"params": axis}, length=3)
        return nn.scan(type(model_of(block)), **options)(name="layers")(x, None)[0]

    module, x = model_of(body), normal(2, 5, 32)
    floats = init(module, x)
    converted, packed = quantize_model(module, floats, SCHEME, x)
    # Stacks come to the front, in the order that their axes have in the float parameter.
    layers = floats["params"]["layers"]
    layers["w"] = jnp.moveaxis(layers["w"], axis, 0)
    want = twin(floats, packed)
    want["params"]["layers"]["w"] = jnp.moveaxis(want["params"]["layers"]["w"], 0, axis)

    def value_and_gradient(module, variables):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(module.apply(variables, x)).sum()))(x)

    pairs = zip(
        value_and_gradient(converted, packed), value_and_gradient(module, want), strict=True
    )
    assert all(relative_error(*pair) < 1e-4 for pair in pairs)


class Doubled(nn.Dense):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Odd(nn.Module):
    """Reads parameters outside their layers, and has some that are not weights."""

    @nn.compact
    def __call__(self, ids):
        first, second = nn.Embed(32, 32, name="first"), nn.Embed(32, 32, name="second")
        x = first(ids) + second(ids) + self.param("position", nn.initializers.ones, (3, 32))
        x = Doubled(32, name="subclass")(nn.Conv(32, 3, name="conv")(x))
        x = nn.Dense(32, dot_general=lambda *a, **k: -jax.lax.dot_general(*a, **k), name="hook")(x)
        return jax.lax.dot(x[0], first.embedding) @ second.variables["params"]["embedding"].T


def test_products_are_fused_wherever_they_are_written():
    lines = notes(jquant.summary(convert_and_compare(Odd(), IDS)[1]))
    assert not {name for name in lines if "not fused" in lines[name]}
    assert {name for name in lines if "skipped" in lines[name]} == {"conv", "position"}
    assert "int4" in lines["subclass"]
    config = {"rules": [{"match": "conv", "scheme": "int4", "method": "minmax"}]}
    assert (
        "not fused"
        in notes(jquant.summary(convert_and_compare(Odd(), IDS, config=config)[1]))["conv"]
    )


class Pair(nn.Module):
    def setup(self):
        init = nn.with_partitioning(nn.initializers.zeros, ("data", "heads", None))
        self.large = nn.Einsum((32, 2, 16), "td,dnh->tnh", kernel_init=init)
        self.small = nn.Dense(16)
        self.tied = nn.Dense(16)

    def __call__(self, x):
        self.sow("seen", "x", x)
        return self.large(x).sum(1) + self.heads(x)

    def heads(self, x):
        return self.small(x) + self.tied(x)


def test_ties_order_donation_and_annotations(monkeypatch):
    x = normal(3, 32)
    floats = {"params": init(Pair(), x)["params"]}
    params, order = floats["params"], []
    params["tied"]["kernel"] = params["small"]["kernel"]

    def spy(name, *args, quantize=tree.quantize_layer):
        order.append((name, params["small"]["kernel"].is_deleted()))
        return quantize(name, *args)

    monkeypatch.setattr(tree, "quantize_layer", spy)
    module, packed = quantize_model(Pair(), floats, SCHEME, x, donate=True)
    assert order == [("small", False), ("large", True)]
    assert packed["params"]["tied"]["kernel"] is packed["params"]["small"]["kernel"]
    assert packed["params"]["large"]["kernel"].names == ("data", "heads")

    y, state = module.apply(packed, x, mutable=True)
    assert state["params"] is packed["params"]
    assert "seen" in state
    heads = module.apply(packed, x, method=Pair.heads)
    with pytest.warns(jquant.FallbackWarning, match="decodes all of"):
        large = module.bind(packed).large(x)
    assert relative_error(large.sum(1) + heads, y) < 1e-6


def test_options_reach_the_kernel():
    x, layer = normal(3, 32), nn.Dense(16)
    results = []
    for options in {}, {"precision": "fast"}:
        module, packed = quantize_model(layer, init(layer, x), SCHEME, x, **options)
        results.append(module.apply(packed, x))
    assert 1e-4 < relative_error(*results) < 2e-2
    module, packed = quantize_model(layer, packed, None, x, implementation="xla")
    assert "custom_call" not in jax.jit(module.apply).lower(packed, x).as_text()


def test_mistakes(transformer):
    floats = init(LinenTransformer(SIZE), IDS)
    with pytest.raises(ValueError, match=r"embed\.embedding must be a packed weight"):
        transformer[0].apply(floats, IDS)
    with pytest.raises(ValueError, match="no 'params'"):
        quantize_model(LinenTransformer(SIZE), floats["params"], "int4", IDS)
    config = {"rules": [{"match": "layers.0.*", "scheme": "int8"}]}
    with pytest.raises(ValueError, match="would split"):
        quantize_model(LinenTransformer(SIZE), floats, config, IDS)
    x = normal(3, 32)
    with pytest.warns(UserWarning, match="never uses large"):
        quantize_model(Pair(), init(Pair(), x), SCHEME, x, method="heads")
