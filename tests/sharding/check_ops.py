"""Packed weights on a mesh, against the float64 reference. test_devices.py runs this file."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.array import to_plain
from jquant.array.ops.grouped import grouped_matmul
from tests.array.ops.test_grouped import expected as by_groups
from tests.carried_reference import carrying
from tests.reference import VARIANTS, normal, random_weight, relative_error
from tests.sharding.helpers import AUTO, EXPLICIT, collectives, mesh, run, share

ROWS, COLUMNS = jax.P("model"), jax.P(None, "model")
ONE_SUM = {"all-reduce": 1}


def on(spec, kind=AUTO, **sizes):
    return jax.NamedSharding(mesh(kind, **sizes or {"model": 4}), spec)


def assert_same(sharded, q):
    ours, theirs = to_plain(sharded).to_arrays(), to_plain(q).to_arrays()
    assert {k: v.tobytes() for k, v in ours.items()} == {k: v.tobytes() for k, v in theirs.items()}


def check_product(x, q, w, expected):
    y, compiled = run(jquant.matmul, x, q)
    assert relative_error(y, x @ w) < 2e-6
    assert collectives(compiled) == expected
    assert "jquant_matmul" in compiled.as_text()


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("place", [jquant.shard, jax.device_put])
@pytest.mark.parametrize(("spec", "expected"), [(COLUMNS, {}), (ROWS, ONE_SUM)])
def test_columns_need_no_collective_and_rows_one_sum(kind, place, spec, expected):
    q, w = random_weight("int4", 256, 64)
    sharded = place(q, on(spec, kind))
    check_product(normal(4, 256), sharded, w, expected)
    assert share(sharded) == q.nbytes / 4


@pytest.mark.parametrize(
    ("scheme", "shape", "options", "devices"),
    [
        ("int4-g128", (768, 64), {}, 4),
        ("int8-channel", (256, 64), {}, 2),
        ("nvfp4", (256, 64), {}, 8),
        ("int4-g32-asym", (256, 64), dict(zero=np.uint8, order=True), 4),
        ("int5-g32-asym", (200, 50), VARIANTS[-1][1], 4),
    ],
    ids=["split groups", "channels", "two levels", "act-order", "padding"],
)
def test_any_rows_split(scheme, shape, options, devices):
    q, w = random_weight(scheme, *shape, **options)
    sharded = jquant.shard(q, on(ROWS, EXPLICIT, model=devices))
    check_product(normal(4, shape[0]), sharded, w, ONE_SUM)
    assert (sharded.shape, sharded.scheme) == (q.shape, q.scheme)
    assert share(sharded) < 1.35 * q.nbytes / devices
    assert_same(sharded, q)


@pytest.mark.parametrize(
    ("scheme", "options"), [*VARIANTS, ("fp8-b48x24", {}), ("int6-tensor", {})]
)
def test_cutting_loses_nothing(scheme, options):
    q, _ = random_weight(scheme, 2, 100, 50, **options)
    first = jquant.shard(q, on(jax.P(None, "data", "model"), data=2, model=4))
    assert_same(first, q)
    assert_same(jquant.shard(first.T, on(jax.P(None, None, "model"), model=8)).T, q)


def test_a_table_is_split_by_its_shape():
    q, w = random_weight("int8", 64, 250)
    table = jquant.shard(q.T, on(ROWS, EXPLICIT, data=2, model=4))
    ids = np.array([0, 70, -1, 250])
    rows, compiled = run(
        jquant.take, table, jax.device_put(ids, on(jax.P("data"), EXPLICIT, data=2, model=4))
    )
    np.testing.assert_allclose(rows, [*w.T[ids[:3]], np.full(64, np.nan)], rtol=1e-6)
    assert collectives(compiled) == ONE_SUM
    assert table.codes.addressable_shards[0].data.shape == (2, 64 * 8)
    np.testing.assert_allclose(jquant.dequantize(table), w.T, rtol=1e-6)


def test_experts_stay_on_their_devices():
    (q, w), x, index = random_weight("int4", 4, 256, 64), normal(4, 256), np.array([3, 0, 0, 2])
    experts = jquant.shard(q, on(ROWS))
    y, compiled = run(lambda x, q: jquant.matmul(x, q, index=index), x, experts)
    assert relative_error(y, np.einsum("ri,rio->ro", x, w[index])) < 2e-6
    assert collectives(compiled) == ONE_SUM
    check_product(x, experts, w, {})


@pytest.mark.parametrize(
    ("spec", "kind", "expected"),
    [(ROWS, EXPLICIT, ONE_SUM), (COLUMNS, AUTO, ONE_SUM), (jax.P(None, None, "model"), AUTO, {})],
)
def test_a_grouped_product_moves_no_weight(spec, kind, expected):
    (q, w), x, sizes = random_weight("int4", 4, 128, 64), normal(12, 128), np.array([3, 0, 7, 1])
    experts = jquant.shard(q, on(spec, kind))
    y, compiled = run(grouped_matmul, x, experts, sizes)
    assert relative_error(y, by_groups(x, w, sizes)) < 2e-6
    assert collectives(compiled) == expected


def test_each_device_has_groups_of_its_own_inside_shard_map():
    (q, w), x = random_weight("int4", 4, 64, 16), normal(12, 64)
    sizes, specs = np.array([1, 5, 4, 2]), dict(in_specs=jax.P("model"), out_specs=ROWS)
    product = jax.shard_map(grouped_matmul, mesh=mesh(AUTO, model=2), **specs)
    y, pull_back = jax.jit(lambda x: jax.vjp(lambda x: product(x, q, sizes), x))(x)
    assert relative_error(y, by_groups(x, w, sizes)) < 2e-6
    assert relative_error(pull_back(y)[0], by_groups(np.asarray(y), w.mT, sizes)) < 2e-6


def test_vmap_and_grad():
    (q, w), x = random_weight("int4-g128", 768, 64), normal(4, 768)
    gradient = jax.vmap(jax.grad(lambda x, q: jnp.sum((x @ q) ** 2)), (0, None))
    assert relative_error(jax.jit(gradient)(x, jquant.shard(q, on(ROWS))), 2 * x @ w @ w.T) < 2e-6


@pytest.mark.parametrize(("spec", "kind"), [(ROWS, EXPLICIT), (COLUMNS, EXPLICIT), (ROWS, AUTO)])
def test_an_inputs_part_and_an_adapter(spec, kind):
    config = {
        "rules": [
            {"match": "*", "scheme": "int4", "activations": {"format": "int8", "hadamard": 128}}
        ]
    }
    how = jquant.QuantConfig.from_dict(config).scheme_for("layer").activations.stored()
    q, _ = random_weight("int4", 256, 64)
    parts = dict(input_shift=normal(256, 1), input_scale=normal(256, 1), output_shift=normal(1, 64))
    adapter = normal(256, 2), normal(2, 64)
    q = dataclasses.replace(q, spec=q.spec._replace(activations=how), adapter=adapter, **parts)
    x = jax.device_put(normal(4, 256), on(COLUMNS, kind))
    assert relative_error(x @ jquant.shard(q, on(spec, kind)), normal(4, 256) @ q) < 2e-6


def test_a_sharded_stack_keeps_all_that_it_carries():
    q, w, product = carrying("order zero scale shift hadamard static adapter", 4)
    x, index = normal(3, 64, seed=9), np.array([3, 0, 1])
    by_members = jquant.shard(q, on(jax.P("model"), EXPLICIT))
    y = jquant.matmul(x, by_members, index=index)
    assert relative_error(y, product(x)[index, range(3)]) < 1e-5
    by_outputs = jquant.shard(q, on(jax.P(None, None, "model")))
    y = jquant.matmul(x[:, :24], by_outputs.T, index=index, implementation="xla")
    assert relative_error(y, np.einsum("ro,rio->ri", x[:, :24], w[index])) < 1e-5
    piece = jquant.split(by_outputs, [5])[1]
    assert share(piece.codes) == piece.codes.nbytes / 4
    assert relative_error(x @ piece, product(x)[..., 5:]) < 1e-5


def test_an_empty_spec_gathers_a_weight_still_packed():
    q, w = random_weight("int4-g128", 768, 64)
    sharded, x = jquant.shard(q, on(ROWS, EXPLICIT)), normal(4, 768)
    y, compiled = run(lambda q: x @ jquant.shard(q, on(jax.P(), EXPLICIT)), sharded)
    assert relative_error(y, x @ w) < 2e-6
    assert collectives(compiled) == {"all-gather": 2}
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * q.nbytes


def test_each_device_quantizes_its_own_shard():
    w = normal(256, 64)
    whole, split = (
        jquant.quantize(w, "int8", method="minmax"),
        jax.device_put(w, on(ROWS, EXPLICIT)),
    )
    q, compiled = run(lambda w: jquant.quantize(w, "int8", method="minmax"), split)
    assert collectives(compiled) == {}
    for each in q, jquant.quantize(split, "int8", method="minmax"):
        assert share(each) == whole.nbytes / 4
        assert_same(each, whole)


@pytest.mark.parametrize("shape", [(256, 64), (768, 64)])
def test_the_callers_own_shard_map(shape):
    (q, w), x = (
        random_weight("int4-g64" if shape[0] == 256 else "int4-g128", *shape),
        normal(4, shape[0]),
    )
    specs = dict(mesh=mesh(model=4), in_specs=(COLUMNS, ROWS), out_specs=jax.P())
    by_rows = jax.shard_map(lambda x, q: jax.lax.psum(x @ q, "model"), **specs)
    y, compiled = run(by_rows, x, q if shape[0] == 256 else jquant.shard(q, on(ROWS)))
    assert relative_error(y, x @ w) < 2e-6
    assert "jquant_matmul" in compiled.as_text()


@pytest.mark.parametrize(
    ("scheme", "shape", "spec", "reason"),
    [
        ("int4", (48, 64), ROWS, "no padding"),
        ("int4", (64, 16), COLUMNS, "multiple of 16"),
        ("int4-g128", (192, 64), ROWS, "split its groups"),
    ],
)
def test_shard_map_cannot_split_words_or_groups(scheme, shape, spec, reason):
    decode = jax.shard_map(jquant.dequantize, mesh=mesh(model=2), in_specs=spec, out_specs=spec)
    with pytest.raises(ValueError, match=reason):
        jax.eval_shape(decode, random_weight(scheme, *shape)[0])


@pytest.mark.parametrize(
    ("sharding", "reason"),
    [(ROWS, "jax.set_mesh"), (on(ROWS), "stack of 3"), (on(jax.P(*[None] * 4)), "more axes")],
)
def test_a_bad_sharding_is_refused(sharding, reason):
    with pytest.raises(ValueError, match=f"^w: .*{reason}"):
        jquant.shard({"w": random_weight("int4", 3, 64, 64)[0]}, sharding)


def test_saving_and_loading(tmp_path):
    q, _ = random_weight("int3-g128-asym", 768, 50, order=True)
    tree = {"a": q, "tied": q, "b": q.T, "floats": normal(8, 3), "steps": np.arange(2)}
    specs = {"a": ROWS, "tied": ROWS, "b": ROWS, "floats": ROWS, "steps": jax.P()}
    with jax.set_mesh(mesh(EXPLICIT, model=4)):
        sharded = jquant.shard(tree, specs)
    jquant.save(tmp_path, sharded)
    like = jquant.load(tmp_path, like=sharded)
    assert jax.tree.structure(like) == jax.tree.structure(sharded)
    other = jquant.load(tmp_path, sharding=lambda name, shape: on(specs[name], model=8))
    assert share(other["floats"]) == 12
    for each in like, other, jquant.load(tmp_path):
        assert each["a"] is each["tied"]
        assert each["steps"].dtype == np.int64
        assert_same(each["a"], q)
        assert_same(each["b"], q.T)
        np.testing.assert_array_equal(each["floats"], tree["floats"])
