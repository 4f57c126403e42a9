"""What `jquant.matmul` lowers to for a GPU. None of this needs a card or CUDA's compiler."""

import functools
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest

import jquant
from jquant.array import with_spec
from jquant.array.ops import backends
from jquant.array.ops.gpu import binding, support
from jquant.array.ops.matmul import matmul_each
from jquant.formats.activations import Activations
from jquant.quantizer.inputs import Inputs
from pallas_kernels import tiles
from pallas_kernels.tiles import Card
from tests.inputs_reference import hadamard
from tests.reference import normal, random_weight, relative_error

KERNEL = "mosaic_gpu"
AUTO = (jax.sharding.AxisType.Auto,)
X = jnp.ones((3, 256), jnp.bfloat16)

pytestmark = pytest.mark.filterwarnings("ignore:.*CPU kernels")


def weight(scheme="int4", shape=(256, 64), **options):
    return random_weight(scheme, *shape, **options)[0].astype(jnp.bfloat16)


def lowered(function, *arguments, platform="cuda"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def named(x, q):
    return jquant.matmul(x, q, implementation="pallas")


@pytest.fixture
def on_a_gpu(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(backends, "default_platform", lambda: "cuda")
    yield
    jax.clear_caches()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("function", "stack"),
    [
        (jquant.matmul, ()),
        (jax.vmap(jquant.matmul, (0, None)), ()),
        (jax.vmap(jquant.matmul), (3,)),
        (jax.grad(lambda x, q: jnp.sum(jquant.matmul(x, q) ** 2)), ()),
    ],
    ids=["jit", "vmap", "experts", "grad"],
)
def test_auto_picks_one_kernel(function, stack):
    q = weight(shape=(*stack, 256, 64), order=not stack)
    assert lowered(function, X, q).count(f"custom_call @{KERNEL}") == 1


@pytest.mark.kernels
def test_a_balanced_weight_is_one_kernel_too(on_a_gpu):
    q = Inputs(Activations(hadamard=32), {"input_scale": jnp.ones(256)}).attach(weight("lloyd3"))
    assert lowered(jquant.matmul, X, q).count(f"custom_call @{KERNEL}") == 1


def test_the_gpu_rotates_the_inputs_that_the_cpus_kernel_would_have():
    (q, w), x = random_weight("int4", 64, 16), normal(3, 64)
    (got,) = binding.matmul(x, [with_spec(q, activations=Activations(hadamard=32))], True)
    assert relative_error(got, x @ hadamard(32, 64) @ w) < 1e-6


@pytest.mark.kernels
def test_a_kernel_can_be_exported():
    exported = jax.export.export(jax.jit(named), platforms=["cuda"])(X, weight())
    assert KERNEL in exported.mlir_module()


@pytest.mark.kernels
def test_an_export_may_serve_several_platforms_or_any_number_of_rows():
    fast = jax.jit(functools.partial(jquant.matmul, precision="fast"))
    q = weight().astype(jnp.float32)
    both = jax.export.export(fast, platforms=["tpu", "cuda"])(X.astype(jnp.float32), q)
    assert KERNEL in both.mlir_module()
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 256"), jnp.float32)
    with pytest.warns(jquant.FallbackWarning, match="no symbolic dimension"):
        assert KERNEL not in jax.export.export(fast, platforms=["cuda"])(x, q).mlir_module()


@pytest.mark.kernels
def test_many_rows_are_fused_unless_the_table_says_otherwise(monkeypatch, tmp_path):
    monkeypatch.setattr(tiles, "TABLES", tmp_path)
    assert KERNEL in lowered(named, jnp.ones((257, 256), X.dtype), weight())
    tiles.record(tiles.Problem(4, 1, 512, 256, 64), support.card(), None)
    assert KERNEL not in lowered(named, jnp.ones((300, 256), X.dtype), weight())


@pytest.mark.kernels
@pytest.mark.parametrize(("schemes", "launches"), [("int4 int4 int4", 1), ("int4 int6 int4", 2)])
def test_weights_that_are_packed_alike_share_a_launch(schemes, launches):
    weights = [weight(name, (256, 16 + 8 * n)) for n, name in enumerate(schemes.split())]
    each = functools.partial(matmul_each, implementation="pallas", precision="exact")
    assert lowered(each, X, weights).count(f"custom_call @{KERNEL}") == launches


@pytest.mark.kernels
def test_fast_float32_reaches_the_kernel(on_a_gpu):
    fast, x = functools.partial(jquant.matmul, precision="fast"), X.astype(jnp.float32)
    q = weight().astype(jnp.float32)
    assert KERNEL in lowered(fast, x, q)
    assert jax.eval_shape(fast, x, q).dtype == jnp.float32
    assert "precision='fast'" in str(jquant.summary({"kernel": q}))


def on_mesh(tree, spec):
    sharding = jax.NamedSharding(jax.sharding.AbstractMesh((2,), ("model",), AUTO), spec)
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


@pytest.mark.kernels
@pytest.mark.parametrize("check_vma", [True, False])
def test_each_shard_gets_a_kernel(check_vma):
    columns = jax.P(None, "model")
    x, q = on_mesh(X, jax.P()), on_mesh(weight(), columns)
    specs = dict(in_specs=(jax.P(), columns), out_specs=columns, check_vma=check_vma)
    text = lowered(jax.shard_map(jquant.matmul, mesh=x.sharding.mesh, **specs), x, q)
    assert KERNEL in text
    assert "all_gather" not in text


@pytest.mark.kernels
def test_each_shard_indexes_its_experts_with_more_rows_than_there_are_experts():
    rows = jax.P("model")
    x, index = on_mesh((jnp.ones((12, 256), X.dtype), jnp.zeros(12, jnp.int32)), rows)
    specs = dict(mesh=x.sharding.mesh, in_specs=(rows, jax.P(), rows), out_specs=rows)
    product = jax.shard_map(lambda x, q, index: jquant.matmul(x, q, index=index), **specs)
    assert KERNEL in lowered(product, x, on_mesh(weight(shape=(3, 256, 64)), jax.P()), index)


@pytest.mark.kernels
def test_xla_serves_a_mesh_outside_shard_map():
    with pytest.warns(jquant.FallbackWarning, match="shard_map"):
        text = lowered(jquant.matmul, on_mesh(X, jax.P()), on_mesh(weight(), jax.P(None, "model")))
    assert KERNEL not in text


@pytest.mark.kernels
def test_a_named_kernel_refuses_the_cpu():
    with pytest.raises(ValueError, match="'pallas' runs only on the platform 'cuda'"):
        named(X, weight())


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("x", "q", "reason"),
    [
        (X.astype(jnp.float32), "int4", "float32; pass dtype=jnp.bfloat16 or precision='fast'"),
        (X, "int4-g24", "multiple of 16, not 24"),
    ],
)
def test_xla_serves_the_rest_with_a_notice(on_a_gpu, x, q, reason):
    with pytest.warns(jquant.FallbackWarning, match=reason):
        assert KERNEL not in lowered(jquant.matmul, x, weight(q))
    with pytest.raises(ValueError, match=reason):
        lowered(named, x, weight(q))


@pytest.mark.parametrize(
    ("version", "capability", "reason"),
    [((0, 10, 2), (9, 0), "need jax 0.11.2"), ((0, 11, 2), (7, 5), "not the Tesla T4")],
)
def test_old_cards_and_versions_get_one_notice(on_a_gpu, monkeypatch, version, capability, reason):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(support, "card", functools.partial(Card, "Tesla T4", capability, 40))
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        text = lowered(lambda x, a, b: x @ a + x @ b, X, weight("int4"), weight("fp8"))
    assert KERNEL not in text
    assert [reason in str(notice.message) for notice in notices] == [True]
    with pytest.raises(ValueError, match=reason):
        named(X, weight())


def test_the_cpu_never_imports_the_kernels():
    program = (
        "import sys, jax.numpy as jnp, jquant\n"
        "w = jnp.ones((32, 32), jnp.bfloat16)\n"
        "assert (w @ jquant.quantize(w, 'int4'))[0, 0] == 32\n"
        "assert not {'pallas_kernels.matmul', 'jax.experimental.pallas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
