import copy
import io
import multiprocessing
import pickle
import re
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import jquant
from jquant.array import to_plain
from tests.reference import NATIVE, VARIANTS, normal, random_weight, relative_error
from torch_bridge import QuantEmbedding, QuantLinear, to_jax, to_torch

WEIGHTS = [
    *((name, {}) for name in NATIVE),
    *((name, {}) for name in ("int8-channel-asym", "fp8-tensor", "fp8-b32x16")),
    *VARIANTS,
]
each_weight = pytest.mark.parametrize(("scheme", "grids"), WEIGHTS, ids=[w[0] for w in WEIGHTS])


def linear(scheme="int4", grids=None, inputs=100, outputs=37, **options):
    """A layer with random codes, and its float64 weight [in, out] and bias."""
    q, w = random_weight(scheme, inputs, outputs, **(grids or {}))
    layer = QuantLinear(inputs, outputs, **options)
    layer.weight, bias = to_torch(q.T), normal(outputs, seed=1)
    layer.bias.data.copy_(torch.from_numpy(bias))
    return layer, w, bias


def embedding(scheme="int4", grids=None):
    q, w = random_weight(scheme, 100, 37, **(grids or {}))
    layer = QuantEmbedding(37, 100)
    layer.weight = to_torch(q.T)
    return layer, w.T


def rows(*shape):
    return torch.from_numpy(normal(*shape))


def error(got, want):
    return relative_error(got.detach().double(), want)


def state_bytes(layer):
    state = {key: t for key, t in layer.state_dict().items() if key.startswith("weight")}
    return {key: (t.dtype, t.shape, t.view(torch.uint8).tolist()) for key, t in state.items()}


@each_weight
@pytest.mark.parametrize("implementation", ["cpu", "torch"])
def test_linear_and_its_gradients_equal_the_reference(scheme, grids, implementation):
    layer, w, bias = linear(scheme, grids, implementation=implementation)
    x, dy = rows(3, 100).requires_grad_(), normal(3, 37, seed=2)
    y = layer(x)
    y.backward(torch.from_numpy(dy))
    assert error(y, normal(3, 100) @ w + bias) < 2e-6
    assert error(x.grad, dy @ w.T) < 2e-6
    assert error(layer.bias.grad, dy.sum(0)) < 2e-6


@each_weight
def test_embedding_equals_the_reference(scheme, grids):
    layer, table = embedding(scheme, grids)
    ids = torch.tensor([[0, 36, 5], [16, 5, 31]])
    assert error(layer(ids), table[ids]) < 1e-6


@each_weight
def test_state_dict_is_the_file_layout_and_loads(scheme, grids):
    layer, _, _ = linear(scheme, grids)
    arrays = to_plain(random_weight(scheme, 100, 37, **grids)[0].T).to_arrays()
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    fresh = QuantLinear(100, 37)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    state = fresh.state_dict()
    assert set(state) == {"weight", "bias", *(f"weight.{name}" for name in arrays)}
    for name, array in arrays.items():
        assert state[f"weight.{name}"].view(torch.uint8).numpy().tobytes() == array.tobytes()
    assert torch.equal(fresh(rows(2, 100)), layer(rows(2, 100)))


@pytest.mark.parametrize("implementation", ["cpu", "torch"])
@pytest.mark.parametrize("lead", [(0,), (1,), (2,), (17,), (513,), (), (2, 1, 3), (2, 0)])
def test_odd_batches(lead, implementation):
    layer, w, bias = linear(implementation=implementation)
    x = rows(*lead, 100)
    np.testing.assert_allclose(layer(x).detach(), x.numpy() @ w + bias, atol=2e-5)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 5), (5, 1), (288, 288)])
@pytest.mark.parametrize("implementation", ["cpu", "torch"])
def test_odd_sizes(inputs, outputs, implementation):
    layer, w, bias = linear("int4-g256", None, inputs, outputs, implementation=implementation)
    assert error(layer(rows(2, inputs)), normal(2, inputs) @ w + bias) < 2e-6


def test_strided_inputs():
    layer, _, _ = linear()
    for x in rows(6, 200)[::2, ::2], rows(100, 3).T, rows(1, 100).expand(3, 100):
        assert torch.equal(layer(x), layer(x.contiguous()))


def test_fast_rounds_the_input():
    layer, w, bias = linear(precision="fast")
    assert 1e-5 < error(layer(rows(3, 100)), normal(3, 100) @ w + bias) < 1e-2


@pytest.mark.parametrize("scheme", ["int4-asym", "nvfp4", "mxfp4"])
def test_casts_leave_codes_and_scales_alone(scheme):
    layer, w, bias = linear(scheme)
    before = state_bytes(layer)
    casts = {
        torch.float16: nn.Module.half,
        torch.bfloat16: lambda m: m.to(torch.bfloat16),
        torch.float32: lambda m: m.type(torch.float32),
    }
    for dtype, cast in casts.items():
        y = cast(layer)(rows(3, 100).to(dtype))
        assert y.dtype == layer.weight.dtype == dtype
        assert error(y, normal(3, 100) @ w + bias) < 1e-2
        assert state_bytes(layer) == before


def test_an_embedding_follows_casts():
    layer, table = embedding()
    found = layer.half()(torch.tensor([3]))
    assert found.dtype == torch.float16
    assert error(found, table[[3]]) < 1e-3


@pytest.mark.parametrize("implementation", ["cpu", "torch"])
def test_autocast(implementation):
    layer, w, bias = linear(implementation=implementation)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(rows(3, 100))
    assert y.dtype == torch.bfloat16
    assert error(y, normal(3, 100) @ w + bias) < 1e-2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(clone):
    layer, _, _ = linear()
    held, want = layer.weight, layer(rows(2, 100))
    twin = clone(layer)
    layer.load_state_dict(linear("int8")[0].state_dict())
    assert torch.equal(twin(rows(2, 100)), want)
    assert twin.weight is not held


@pytest.mark.parametrize("assign", [True, False])
def test_meta_device(assign):
    layer, _, _ = linear("nvfp4")
    with torch.device("meta"):
        empty = QuantLinear(100, 37, scheme="nvfp4")
        assert empty(torch.empty(2, 100)).shape == (2, 37)
    shapes = {key: (t.shape, t.dtype) for key, t in layer.state_dict().items()}
    assert {k: (t.shape, t.dtype) for k, t in empty.state_dict().items()}.items() < shapes.items()
    empty = empty if assign else empty.to_empty(device="cpu")
    empty.load_state_dict(layer.state_dict(), assign=assign)
    assert torch.equal(empty(rows(2, 100)), layer(rows(2, 100)))
    assert all(buffer.is_meta for buffer in layer.to("meta").buffers())


def test_size_is_real():
    layer = QuantLinear(1024, 1024, bias=False, scheme="int4")
    size = 1024 * 1024 * 4.5 / 8
    assert layer.weight.nbytes == sum(buffer.nbytes for buffer in layer.buffers()) == size
    assert size < sum(t.nbytes for t in layer.state_dict().values()) < size + 200


def test_repr():
    assert repr(QuantEmbedding(9, 32, padding_idx=-1, scheme="nf4")) == (
        "QuantEmbedding(9, 32, padding_idx=8, scheme=nf4-g32-sym)"
    )
    assert "in_features=100, out_features=37, bias=True, scheme=int4-g32" in repr(linear()[0])


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"sparse": True}, {"scale_grad_by_freq": 1}])
def test_options_that_need_a_float_table_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        QuantEmbedding(4, 32, **option)


@pytest.mark.parametrize("index", [-1, 37, 47])
def test_an_index_out_of_range_raises_as_in_torch(index):
    with pytest.raises(IndexError):
        embedding()[0](torch.tensor([index]))


def test_bad_inputs_and_options():
    layer, _, _ = linear()
    for x in rows(2, 50), rows(2, 200), torch.ones(100, dtype=torch.int64):
        with pytest.raises(ValueError, match="100 features"):
            layer(x)
    with pytest.raises(ValueError, match="meta"):
        layer.to("meta")(rows(2, 100))
    with pytest.raises(ValueError, match="Did you mean 'fast'"):
        QuantLinear(4, 4, precision="fats")


def test_a_weight_that_the_core_cannot_serve():
    layer, w, bias = linear("int4-g8")
    with pytest.warns(jquant.FallbackWarning, match="multiple of 16"):
        assert error(layer(rows(3, 100)), normal(3, 100) @ w + bias) < 2e-6
    with pytest.raises(ValueError, match="multiple of 16"):
        linear("int4-g8", implementation="cpu")[0](rows(3, 100))


@pytest.mark.parametrize(
    ("device", "implementation", "count"),
    [("cuda", "auto", 1), ("cuda", "torch", 0), ("cuda", "xla", 0), ("meta", "auto", 0)],
)
def test_cuda_says_once_that_it_decodes_whole_weights(monkeypatch, device, implementation, count):
    # A torch without CUDA can multiply fake CUDA tensors, but not slice them or track gradients.
    monkeypatch.setattr("torch_bridge.ops.decode", lambda *_: torch.ones(32, 64, device=device))
    with FakeTensorMode(), torch.no_grad(), warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", jquant.FallbackWarning)
        for scheme in "int4", "int8":
            options = dict(scheme=scheme, implementation=implementation, device=device)
            y = QuantLinear(64, 32, **options)(torch.ones(2, 64, device=device))
            assert (y.shape, y.device.type) == ((2, 32), device)
    said = [str(notice.message) for notice in notices if notice.category is jquant.FallbackWarning]
    assert len(said) == count
    assert all(re.search("cuda.*whole weight.*torch.compile.*to_flax", text) for text in said)


def test_states_that_do_not_fit_name_the_layer():
    state = nn.Sequential(linear()[0]).state_dict()
    with pytest.raises(RuntimeError, match=r"0\.weight"):
        nn.Sequential(nn.Linear(100, 37)).load_state_dict(state, strict=False)
    for layer, cause in (QuantLinear(100, 37, scheme="nf4"), "nf4"), (QuantLinear(96, 37), "96"):
        with pytest.raises(ValueError, match=rf"0\.weight.*{cause}"):
            nn.Sequential(layer).load_state_dict(state)
    del state["0.weight.scale"]
    with pytest.raises(ValueError, match=r"0\.weight.*'scale' is missing"):
        nn.Sequential(QuantLinear(100, 37)).load_state_dict(state)
    with pytest.raises(RuntimeError, match=r'Missing.*"weight"'):
        QuantLinear(100, 37, bias=False).load_state_dict({})


def test_the_weight_acts_as_a_read_only_tensor():
    layer, w, _ = linear()
    weight, x = layer.weight, rows(3, 100)
    assert (weight.shape, weight.dtype) == ((37, 100), torch.float32)
    with torch.inference_mode():
        assert error(x @ weight.T, x.numpy() @ w) < 2e-6
    assert error(weight[-3:], w.T[-3:]) < 1e-6
    assert to_jax(weight.detach().half()).dtype == np.float16
    with pytest.warns(jquant.FallbackWarning, match="decodes a whole"):
        assert error(weight.sum(0), w.sum(1)) < 2e-6
    for write in weight.zero_, weight.data.normal_, lambda: weight.__setitem__(0, 1.0):
        with pytest.raises(ValueError, match="in place"), torch.no_grad():
            write()
    with pytest.raises(ValueError, match="in place"):
        weight.data = torch.zeros(37, 100)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_do_not_change_the_result_and_a_forked_child_runs():
    layer, w, _ = linear("int4", None, 512, 512, precision="fast")
    x, threads = rows(9, 512), torch.get_num_threads()
    layer.register_parameter("bias", None)
    try:
        torch.set_num_threads(1)
        want = layer(x).numpy()
        torch.set_num_threads(3)
        assert relative_error(want, x.numpy() @ w) < 1e-2
        assert np.array_equal(layer(x), want)
        check = lambda: sys.exit(not np.array_equal(layer(x), want))  # noqa: E731
        child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
        child.start()
        child.join(120)
        assert child.exitcode == 0
    finally:
        torch.set_num_threads(threads)


def test_vmap():
    layer, _, _ = linear()
    x = rows(4, 2, 100)
    assert torch.equal(torch.vmap(layer, in_dims=1, out_dims=1)(x), layer(x))


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_function_transforms(jacobian):
    with torch.inference_mode():
        layer, w, _ = linear()
    assert error(jacobian(layer)(rows(100)), w.T) < 2e-6


def test_forward_mode():
    layer, w, _ = linear()
    with forward_ad.dual_level():
        y = layer(forward_ad.make_dual(torch.ones(100), rows(100)))
        assert error(forward_ad.unpack_dual(y).tangent, normal(100) @ w) < 2e-6


def test_the_operator_is_registered_properly():
    packed = linear()[0].packed
    arguments = rows(3, 100).requires_grad_(), packed.parts(), packed.form, False
    torch.library.opcheck(torch.ops.jquant.matmul.default, arguments)


def chain(implementation):
    table, w1 = embedding("nvfp4")
    layer, w2, bias = linear(*VARIANTS[2], implementation=implementation)
    return nn.Sequential(table, layer), w1 @ w2 + bias


def test_compile():
    model, want = chain("cpu")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for ids in [3, 1], [4, 1, 5], [9, 2, 6, 5]:
        assert error(compiled(torch.tensor(ids)), want[ids]) < 2e-6


# Else inductor first builds a test program for each instruction set, and a header for later runs.
NO_PROBES = {"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False}


def test_inductor_calls_the_core_and_fuses_decoding(request):
    from torch._inductor.utils import run_and_get_code

    # That function resets dynamo, after which torch 2.8 caches code without holding its back end.
    # A later `torch.compile` would read the freed one.
    request.addfinalizer(torch.compiler.reset)

    first, w1, bias1 = linear("int4", None, 100, 256)
    second, w2, bias2 = linear("int4", None, 256, 128, implementation="torch")
    compiled = torch.compile(nn.Sequential(first, second), fullgraph=True, options=NO_PROBES)
    # That cache does not notice a change to what a composite op does.
    with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        y, (code,) = run_and_get_code(compiled, rows(1, 100))
    assert error(y, (normal(1, 100) @ w1 + bias1) @ w2 + bias2) < 2e-6
    assert "torch.ops.jquant.matmul" in code
    if torch.__version__ < "2.13":
        pytest.skip("this torch's inductor builds the float weight")
    buffers = re.findall(r"empty_strided_cpu\(\(([\d, ]+)\)", code)
    assert max(np.prod(list(map(int, re.findall(r"\d+", shape)))) for shape in buffers) <= 256


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, want = chain("auto")
    program = torch.export.export(
        model, (torch.tensor([1, 2]),), dynamic_shapes=({0: torch.export.Dim("n")},), strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert error(loaded(torch.tensor([7, 0, 36])), want[[7, 0, 36]]) < 2e-6
