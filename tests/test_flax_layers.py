"""The Quant layers against Flax's own, which hold the dequantized weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jquant
from tests.reference import normal, relative_error

IDS = jnp.array([[3, 0, 49], [7, 7, 1]])
KEY = jax.random.key(0)


def is_packed(node):
    return isinstance(node, jquant.QuantArray)


def dequantized(tree):
    return jax.tree.map(
        lambda w: jquant.dequantize(w) if is_packed(w) else w, tree, is_leaf=is_packed
    )


class Tied(nn.Module):
    dense: type = jquant.QuantDense
    embed: type = jquant.QuantEmbed
    dtype: type | None = None

    @nn.compact
    def __call__(self, ids):
        def layer(module, x, _):
            return jnp.tanh(module(x)), None

        table = self.embed(50, 40, dtype=self.dtype, name="table")
        dense = nn.remat(self.dense)(
            40, dtype=self.dtype, bias_init=nn.initializers.ones, name="layers"
        )
        scan = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return table.attend(scan(dense, table(ids), None)[0])


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 2e-6), (jnp.bfloat16, 2e-2)])
def test_linen_layers_under_scan_and_remat(dtype, tolerance):
    model, twin = Tied(dtype=dtype), Tied(nn.Dense, nn.Embed, dtype)
    variables = model.init(KEY, IDS)
    assert variables["params"]["layers"]["kernel"].shape == (3, 40, 40)
    got, want = jax.jit(model.apply)(variables, IDS), twin.apply(dequantized(variables), IDS)
    assert got.dtype == want.dtype
    assert relative_error(got, want) < tolerance


def test_float_parameters_are_refused_until_they_are_quantized():
    floats = Tied(nn.Dense, nn.Embed).init(KEY, IDS)
    with pytest.raises(ValueError, match=r"table: .*jquant.quantize_tree"):
        Tied().apply(floats, IDS)
    packed = jquant.quantize_tree(floats, "int8")
    assert (
        relative_error(Tied().apply(packed, IDS), Tied(nn.Dense, nn.Embed).apply(floats, IDS))
        < 0.02
    )


def test_codes_in_a_float_layer_are_an_error_that_names_it():
    with pytest.raises(Exception, match="layers"):
        Tied(dense=nn.Dense).apply(Tied().init(KEY, IDS), IDS)


def test_a_declared_scheme_and_shape_are_checked():
    x = normal(2, 40)
    variables = jquant.QuantDense(8, scheme="int4").init(KEY, x)
    with pytest.raises(ValueError, match="is int4-g32-sym, but the layer declares nf4"):
        jquant.QuantDense(8, scheme="nf4").apply(variables, x)
    with pytest.raises(ValueError, match=r"\(40, 8\), but the layer needs \(40, 9\)"):
        jquant.QuantDense(9).apply(variables, x)


def test_partitioning_annotations_are_kept():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    layer, x = jquant.QuantDense(16, kernel_init=init, use_bias=False), normal(2, 32)
    variables = layer.init(KEY, x)
    assert nn.get_partition_spec(variables)["params"]["kernel"] == jax.P(None, "model")
    want = x @ jquant.dequantize(variables["params"]["kernel"].value)
    assert relative_error(layer.apply(variables, x), want) < 2e-6


def test_a_packed_weight_can_be_an_attribute_of_a_module():
    class Custom(nn.Module):
        def setup(self):
            self.w = self.param("w", lambda _: jquant.quantize(np.eye(4, dtype=np.float32), "nf4"))

        def __call__(self, x):
            return x @ self.w

    variables = Custom().init(KEY, normal(4))
    np.testing.assert_allclose(jax.jit(Custom().apply)(variables, normal(4)), normal(4), rtol=1e-6)


class Net(nnx.Module):
    def __init__(self, linear=jquant.nnx.QuantLinear, embed=jquant.nnx.QuantEmbed, seed=0):
        rngs = nnx.Rngs(seed)
        self.table = embed(50, 40, rngs=rngs)
        self.layer = linear(40, 40, bias_init=nnx.initializers.ones, rngs=rngs)

    def __call__(self, ids):
        return self.table.attend(self.layer(self.table(ids)))


def test_nnx_layers_and_their_gradients():
    model, twin = Net(), Net(nnx.Linear, nnx.Embed)
    twin.table.embedding[...] = jquant.dequantize(model.table.embedding.get_value())
    twin.layer.kernel[...] = jquant.dequantize(model.layer.kernel.get_value())
    assert relative_error(nnx.jit(Net.__call__)(model, IDS), twin(IDS)) < 2e-6
    ours, theirs = (nnx.grad(lambda m: jnp.sum(m(IDS) ** 2))(m) for m in (model, twin))
    assert len(jax.tree.leaves(ours)) == 1
    assert relative_error(ours["layer"]["bias"][...], theirs["layer"]["bias"][...]) < 2e-6


def test_an_nnx_model_saves_and_loads(tmp_path):
    model = Net(seed=1)
    jquant.save(tmp_path / "net", model)
    np.testing.assert_array_equal(jquant.load(tmp_path / "net", like=Net())(IDS), model(IDS))
    with pytest.raises(ValueError, match=r"layer.kernel is nf4.* but not packed"):
        jquant.load(tmp_path / "net", like=Net(linear=nnx.Linear))


def test_summary_shows_what_was_quantized_skipped_and_saved():
    tree = {"a": {"kernel": normal(64, 32)}, "b": {"kernel": normal(64, 32), "bias": normal(32)}}
    tree["c"] = {"kernel": tree["a"]["kernel"]}
    rules = [{"match": "b", "scheme": None}, {"match": "*", "scheme": "int4"}]
    lines = jquant.summary(jquant.quantize_tree(tree, {"rules": rules})).splitlines()
    assert [line.split() for line in lines[1:4]] == [
        ["a", "64x32", "int4-g32-sym", "4.50", "1.2", "kB"],
        ["b", "64x32", "float32", "32.00", "8.2", "kB", "skipped"],
        ["c", "64x32", "int4-g32-sym", *["tied", "to", "a,", "and", "follows", "its", "rule"]],
    ]
    assert "4,128 weights in 9.5 kB" in lines[-1]
    assert "not fused" in jquant.summary(jquant.quantize_tree(tree, "int4-g24"))
