"""`quantize_function`: what it packs, what it says, and what its results work with."""

import pickle
import types

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import lax

import jquant
from tests.reference import normal, relative_error
from tests.twins import decodes, notes, randomized, twin

SCHEME = {"rules": [{"match": "*", "scheme": "int4", "method": "minmax"}]}
IDS = np.array([[3, 30, 7]])
SHAPES = {
    "table": (512, 32),
    "position": (4, 32),
    "layers": {
        "heads": (2, 32, 2, 16),
        "experts": (2, 4, 32, 32),
        "gain": (2, 32),
        "b": (2, 4, 32),
    },
}


def abstract(shapes):
    like = lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32)  # noqa: E731
    return jax.tree.map(like, shapes, is_leaf=lambda node: isinstance(node, tuple))


def model(params, ids, *, last=False):
    def layer(x, w):
        x += jnp.einsum("td,dnh->tnh", x * w["gain"], w["heads"]).reshape(x.shape)
        chosen = jnp.ravel(ids) % 4
        order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=4)
        y = lax.ragged_dot(x[order], w["experts"], sizes) + w["b"][chosen[order]]
        return x.at[order].add(jnp.tanh(y)), None

    x = params["table"][ids] + params["position"][: ids.shape[1]]
    x, _ = lax.scan(layer, x.reshape(-1, 32), params["layers"])
    return (x[-1] if last else x) @ params["table"].T


@pytest.fixture(scope="module")
def converted():
    floats = randomized(abstract(SHAPES))
    fn, packed = jquant.quantize_function(model, floats, SCHEME, IDS)
    return fn, packed, twin(floats, packed), jax.jit(fn)


def test_it_works_under_each_transformation_and_for_other_shapes(converted):
    fn, packed, floats, compiled = converted
    other = np.arange(8).reshape(2, 4) * 9

    def gradient(fn, params):
        return jax.grad(lambda position: jnp.sin(fn(params | {"position": position}, IDS)).sum())

    calls = [
        lambda fn, params: fn(params, other, last=True),
        lambda fn, params: gradient(fn, params)(params["position"]),
    ]
    for call in calls:
        got = jax.jit(call, static_argnums=0)(fn, packed)
        assert relative_error(got, jax.jit(call, static_argnums=0)(model, floats)) < 1e-5
    mapped = jax.jit(jax.vmap(fn, (None, 0)))(packed, other[:, None])
    assert relative_error(mapped, jax.jit(model)(floats, other).reshape(mapped.shape)) < 1e-5
    assert relative_error(fn(packed, IDS), compiled(packed, IDS)) < 1e-6
    program = compiled.lower(packed, IDS).compile()
    assert program.memory_analysis().temp_size_in_bytes < floats["table"].nbytes / 4


def test_an_export_serves_any_batch(converted):
    def head(params, ids):
        return jnp.einsum("btd,dnh->btnh", params["table"][ids], params["layers"]["heads"][1])

    _, packed, floats, compiled = converted
    data = jquant.serving.export(compiled)(packed, IDS).serialize()
    np.testing.assert_array_equal(
        jquant.serving.deserialize(data).call(packed, IDS), compiled(packed, IDS)
    )
    fn, _ = jquant.quantize_function(head, packed, None, IDS)
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), jnp.int32)
    exported = jquant.serving.export(jax.jit(fn))(packed, any_batch)
    ids = np.tile(IDS, (5, 1))
    assert relative_error(exported.call(packed, ids), head(floats, ids)) < 1e-5


def test_it_saves_and_loads_with_no_floats(converted, tmp_path):
    _, packed, _, compiled = converted
    _, like = jquant.quantize_function(model, abstract(SHAPES), SCHEME, IDS)
    jquant.save(tmp_path / "ours", packed)
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "orbax", packed)
        orbax.wait_until_finished()
        from_orbax = orbax.restore(tmp_path / "orbax", like)
    fresh, loaded = jquant.quantize_function(model, jquant.load(tmp_path / "ours"), None, IDS)
    np.testing.assert_array_equal(jax.jit(fresh)(loaded, IDS), compiled(packed, IDS))
    for each in (
        loaded,
        from_orbax,
        jquant.load(tmp_path / "ours", like=like),
        pickle.loads(pickle.dumps(packed)),
        flax.serialization.from_bytes(like, flax.serialization.to_bytes(packed)),
    ):
        assert jax.tree.structure(each) == jax.tree.structure(packed)
        np.testing.assert_array_equal(compiled(each, IDS), compiled(packed, IDS))


def test_the_summary_tells_what_became_of_each_matrix(converted):
    fn, packed, *_ = converted
    lines = notes(jquant.summary(fn))
    assert {name for name in lines if lines[name].endswith("  fused")} == {
        "table",
        "layers.heads",
        "layers.experts",
    }
    assert "skipped: used only by add" in lines["position"]
    assert "skipped: only looked up, and named like a constant" in lines["layers.b"]
    assert "stack of vectors" in lines["layers.gain"]
    assert notes(jquant.summary(packed))["position"].endswith("skipped")


def test_rules_go_by_paths():
    rules = [("position", "int8"), ("layers.*.heads", None), ("*", "int2")]
    config = {"rules": [{"match": match, "scheme": scheme} for match, scheme in rules]}
    _, packed = jquant.quantize_function(model, abstract(SHAPES), config, IDS)
    weights = packed["position"], packed["layers"]["heads"], packed["table"]
    assert [getattr(w, "scheme", None) and w.scheme.bits for w in weights] == [8, None, 2]


def test_one_warning_tells_of_a_large_share_that_is_left():
    def fn(params, x):
        y = lax.conv(x[None], params["filter"], (1,), "SAME")[0].T @ params["w"]
        return y @ params["cache"], params["cache"].at[0].set(y[0])

    shapes = {"filter": (32, 32, 3), "w": (32, 32), "cache": (32, 32), "spare": (32, 96)}
    with pytest.warns(jquant.FallbackWarning, match="88% .* filter is a convolution") as caught:
        fn, _ = jquant.quantize_function(fn, abstract(shapes), "int8", normal(32, 5))
    assert len(caught) == 1
    lines = notes(jquant.summary(fn))
    assert "state that the model updates" in lines["cache"]
    assert "not used by the example call" in lines["spare"]


def test_a_use_that_the_example_did_not_show_is_told_once():
    def fn(params, x, norm=False):
        return x @ params["w"] / (jnp.linalg.norm(params["w"]) if norm else 1)

    floats, x = {"w": normal(32, 16)}, normal(32)
    packed_fn, packed = jquant.quantize_function(fn, floats, SCHEME, x)
    with pytest.warns(jquant.FallbackWarning, match="w is decoded for mul"):
        y = packed_fn(packed, x, norm=True)
    assert relative_error(y, fn(twin(floats, packed), x, True)) < 1e-5
    packed_fn(packed, x, norm=True)


def test_ties_other_leaves_and_other_results_pass_through():
    def fn(params, ids):
        return {"y": params["act"](params["in"][ids]) @ params["out"].T, "name": "m", "all": params}

    table = jnp.asarray(normal(40, 32))
    floats = {"in": table, "out": table, "act": jnp.tanh, "count": 3}
    fn, packed = jquant.quantize_function(fn, floats, SCHEME, IDS, donate=True)
    assert packed["in"] is packed["out"]
    assert table.is_deleted()
    result = fn(packed, IDS)
    assert result["name"] == "m"
    assert all(result["all"][name] is leaf for name, leaf in packed.items())
    w = np.asarray(jquant.dequantize(packed["in"]), np.float64)
    assert relative_error(result["y"], np.tanh(w[IDS]) @ w.T) < 1e-5


def test_python_may_read_values_outside_jit():
    def fn(params, x, until=None):
        y = x @ params["w"]
        return y if until is None or y.sum() > until else -y

    floats, x = {"w": normal(32, 16)}, normal(32)
    packed_fn, packed = jquant.quantize_function(fn, floats, SCHEME, x)
    with pytest.warns(jquant.FallbackWarning, match="decodes every weight"):
        assert relative_error(packed_fn(packed, x, 1e9), -packed_fn(packed, x)) < 1e-5


def test_options_reach_the_kernel():
    fn, floats, x = lambda w, x: x @ w, normal(32, 16), normal(3, 32)
    exact, packed = jquant.quantize_function(fn, floats, SCHEME, x)
    fast, _ = jquant.quantize_function(fn, packed, None, x, precision="fast")
    assert 1e-4 < relative_error(fast(packed, x), exact(packed, x)) < 2e-2
    assert decodes(
        jquant.quantize_function(fn, packed, None, x, implementation="xla")[0], packed, x
    )


def test_mistakes():
    floats, x = {"w": normal(32, 16)}, normal(32)
    with pytest.raises(ValueError, match="function of the parameters first, not a dict"):
        jquant.quantize_function(floats, floats, "int4", x)
    with pytest.raises(ValueError, match=r"never uses \['w'\].* closure"):
        jquant.quantize_function(lambda _, x: x @ floats["w"], floats, "int4", x)
    words = r"only matrices are \['w'\], and the first is used only by exp.* name it in a rule"
    with pytest.raises(ValueError, match=words):
        jquant.quantize_function(lambda p, x: x @ jnp.exp(p["w"]), floats, "int4", x)
    config = {"rules": [{"match": "v", "scheme": "int4"}]}
    with pytest.raises(ValueError, match="Did you mean 'w'"):
        jquant.quantize_function(lambda p, x: x @ p["w"], floats, config, x)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_table_that_looks_like_a_constant_gets_a_warning(sign, recwarn):
    def model(p, ids):
        return jnp.cos(p["angles"][ids]) * p["embed"][ids] + p["items"][ids]

    angles = np.float32(sign * np.arange(64)[:, None] * 1e4 ** -np.linspace(0, 1, 32))
    floats = {"angles": jnp.asarray(angles), "embed": 99 * normal(64, 32), "items": normal(64, 32)}
    rules = [{"match": "angles", "scheme": None}, {"match": "*", "scheme": "int8"}]
    fn, packed = jquant.quantize_function(model, floats, {"rules": rules}, IDS)
    assert relative_error(fn(packed, IDS), model(floats, IDS)) < 0.01
    jax.eval_shape(lambda: jquant.quantize_function(model, floats, {"rules": rules}, IDS)[1])
    assert not recwarn
    with pytest.warns(UserWarning, match='size 63.* {"match": "angles", "scheme": null} first'):
        jquant.quantize_function(model, floats, "int8", IDS, donate=True)


def test_adapters_and_routers_stay_float_and_a_table_in_a_loop_does_not():
    def model(p, ids):
        def step(x, token):
            return x @ p["w"] + x @ p["lora_a"] @ p["lora_b"] + p["table"][token] * p["gain"][
                0
            ], None

        return jax.lax.scan(step, jnp.ones(32), ids)[0] @ p["router"]

    shapes = dict(w=(32, 32), table=(256, 32), gain=(2, 32), router=(32, 4))
    shapes |= dict(lora_a=(32, 16), lora_b=(16, 32))
    floats, ids = {name: normal(*shape) for name, shape in shapes.items()}, np.array([200, 3])
    fn, packed = jquant.quantize_function(model, floats, SCHEME, ids)
    assert [name for name, w in packed.items() if isinstance(w, jquant.QuantArray)] == [
        "table",
        "w",
    ]
    assert "an adapter" in notes(jquant.summary(fn))["lora_a"]
    assert (
        relative_error(jax.jit(fn)(packed, ids), jax.jit(model)(twin(floats, packed), ids)) < 1e-5
    )


def test_a_result_that_is_no_pytree_leaks_no_tracer():
    x, model = normal(2, 32), lambda p, x: types.SimpleNamespace(y=x @ p["w"])
    fn, packed = jquant.quantize_function(model, {"w": normal(32, 32)}, SCHEME, x)
    with pytest.warns(jquant.FallbackWarning, match="returns a SimpleNamespace"):
        assert relative_error(fn(packed, x).y, x @ jquant.dequantize(packed["w"])) < 1e-5
