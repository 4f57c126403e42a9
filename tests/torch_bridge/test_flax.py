import flax.linen as linen
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import jquant
from tests.reference import NATIVE, VARIANTS, normal, random_weight, relative_error
from torch_bridge import QuantLinear, from_flax, quantize_model, to_flax, to_jax, to_torch

WEIGHTS = [*((name, {}) for name in NATIVE), *VARIANTS]


def randomized(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1.5) if "running_var" in name else (-0.3, 0.3)))
    return model.eval()


def run(model, x):
    with torch.no_grad():
        return model(torch.from_numpy(x)).numpy()


@pytest.mark.parametrize(
    "dtype",
    [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.uint32, np.int8],
)
def test_every_bit_pattern_crosses_without_a_copy(dtype):
    raw = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    array = jnp.asarray(raw.view(dtype))
    tensor = to_torch(array)
    back = to_jax(tensor)
    assert str(tensor.dtype) == f"torch.{np.dtype(dtype)}"
    assert tensor.data_ptr() == back.unsafe_buffer_pointer()
    is_copied = "float8" in str(tensor.dtype) and torch.__version__ < "2.9"
    assert is_copied or tensor.data_ptr() == array.unsafe_buffer_pointer()
    assert back.dtype == dtype
    assert np.asarray(back).tobytes() == raw.tobytes()


def test_trees_keep_their_shape_ties_and_wide_values():
    strided = torch.arange(12.0).reshape(3, 4).T[::2].requires_grad_()
    tree = to_jax({"a": [strided, strided], "big": torch.tensor(2**40), "name": "x", "no": None})
    assert tree["a"][0] is tree["a"][1]
    assert tree["a"][0].tolist() == [[0, 4, 8], [2, 6, 10]]
    back = to_torch(tree)
    assert (back["big"].item(), back["name"], back["no"]) == (2**40, "x", None)
    assert to_torch(np.arange(3)[::-1]).tolist() == [2, 1, 0]


def test_a_packed_stack_crosses_without_a_copy():
    q, w = random_weight("int4-g32-asym", 2, 40, 20, zero=np.uint8, order=True)
    tensor = to_torch(q)
    assert relative_error(tensor.dequantize(), w) < 1e-6
    assert to_jax(tensor).codes.unsafe_buffer_pointer() == q.codes.unsafe_buffer_pointer()
    assert to_jax(tensor.mT).shape == (2, 20, 40)


@pytest.mark.parametrize(("scheme", "grids"), WEIGHTS, ids=[w[0] for w in WEIGHTS])
def test_flax_to_file_to_torch_to_file_to_flax(scheme, grids, tmp_path):
    from safetensors.torch import load_file, save_file

    q, _ = random_weight(scheme, 100, 37, **grids)
    variables, x = {"params": {"kernel": q, "bias": jnp.asarray(normal(37))}}, normal(3, 100)
    jquant.save(tmp_path / "first.safetensors", variables)
    layer = from_flax(jquant.load(tmp_path / "first.safetensors"), nn.Linear(100, 37))
    save_file(layer.state_dict(), tmp_path / "torch.safetensors")
    again = QuantLinear(100, 37)
    again.load_state_dict(load_file(tmp_path / "torch.safetensors"))
    jquant.save(tmp_path / "last.safetensors", to_flax(again, like=variables))

    first, last = (load_file(tmp_path / f"{name}.safetensors") for name in ("first", "last"))
    assert first.keys() == last.keys()
    for name, tensor in first.items():
        assert torch.equal(tensor.view(torch.uint8), last[name].view(torch.uint8)), name
    assert relative_error(run(again, x), jquant.QuantDense(37).apply(variables, x)) < 1e-6


class Vision(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(6, (3, 2), padding="VALID", feature_group_count=2, name="conv")(x)
        x = linen.BatchNorm(use_running_average=True, name="bn")(x)
        x = linen.ConvTranspose(8, (2, 3), strides=(2, 2), padding="VALID", name="up")(x)
        x = linen.GroupNorm(2, epsilon=1e-5, name="gn")(x).mean((1, 2))
        return linen.Dense(8)(linen.RMSNorm(name="norm")(x))


class TorchVision(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 6, (3, 2), groups=2), nn.BatchNorm2d(6)
        self.up, self.gn = nn.ConvTranspose2d(6, 8, (2, 3), stride=2), nn.GroupNorm(2, 8)
        self.norm, self.fc = nn.RMSNorm(8, 1e-6), nn.Linear(8, 8)

    def forward(self, x):
        x = self.gn(self.up(self.bn(self.conv(x.permute(0, 3, 1, 2)))))
        return self.fc(self.norm(x.mean((2, 3))))


def test_convolutions_norms_and_renaming():
    model, x, rename = randomized(TorchVision()), normal(2, 5, 5, 4), {"fc": "Dense_0"}
    variables, want = to_flax(model, rename=rename), run(model, x)
    model.fc.bias.data.zero_()
    assert relative_error(jax.jit(Vision().apply)(variables, x), want) < 1e-5
    with torch.device("meta"):
        empty = TorchVision().eval()
    for fresh in TorchVision().eval(), empty:
        assert np.array_equal(run(from_flax(variables, fresh, rename=rename), x), want)


def test_every_mismatch_is_reported_and_nothing_changes():
    variables = to_flax(randomized(TorchVision()), rename=lambda name: name.replace("fc", "head"))
    variables["params"]["gn"]["scale"] = jnp.ones(9)
    model = TorchVision()
    before = model.conv.weight.clone()
    with pytest.raises(ValueError, match="differ") as caught:
        from_flax(variables, model)
    for fault in (
        "fc.weight is missing",
        "fc.bias is missing",
        "head/kernel is extra",
        "head/bias is extra",
        "gn/scale has shape (9,)",
    ):
        assert fault in str(caught.value)
    assert torch.equal(model.conv.weight, before)
    with pytest.raises(ValueError, match="'fcc' matches no tensor"):
        to_flax(model, rename={"fcc": "head"})


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return x + jquant.QuantDense(64, name="mlp")(linen.LayerNorm(1e-5, name="ln_1")(x)), None


class Scanned(linen.Module):
    @linen.compact
    def __call__(self, ids):
        embed = jquant.QuantEmbed(64, 64, name="embed")
        stack = linen.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        return embed.attend(stack(name="layers")(embed(ids), None)[0])


class Unrolled(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.head, self.embed = nn.Linear(64, 64, bias=False), nn.Embedding(64, 64)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(
            nn.ModuleDict({"ln_1": nn.LayerNorm(64), "mlp": nn.Linear(64, 64)})
            for _ in range(depth)
        )

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + layer.mlp(layer.ln_1(x))
        return self.head(x)


def test_scanned_stacks_and_ties():
    model, ids = quantize_model(randomized(Unrolled()), "int8"), np.array([[3, 9, 63]])
    variables = to_flax(model, scanned=["layers"])
    assert set(variables["params"]) == {"embed", "layers"}
    assert relative_error(jax.jit(Scanned().apply)(variables, ids), run(model, ids)) < 1e-5
    back = from_flax(variables, Unrolled())
    assert back.head.weight is back.embed.weight
    assert np.array_equal(run(back, ids), run(model, ids))
    for depth in 2, 4:
        with pytest.raises(ValueError, match=r"layers/mlp/kernel has shape \(3, 64, 64\)"):
            from_flax(variables, Unrolled(depth))


def test_float_variables_are_quantized_into_packed_layers():
    source, ids = randomized(Unrolled()), np.array([1, 2])
    model = from_flax(to_flax(source), quantize_model(Unrolled(), "int8"))
    assert np.array_equal(run(model, ids), run(quantize_model(source, "int8"), ids))


def test_layers_that_differ_cannot_be_stacked():
    model = quantize_model(Unrolled(), {"rules": [{"match": "layers.1.*", "scheme": "int8"}]})
    with pytest.raises(ValueError, match=r"Cannot stack layers\.0\.mlp\.weight"):
        to_flax(model, scanned=["layers"])


def test_copies_of_a_tie_must_agree():
    variables = to_flax(randomized(Unrolled()))
    table = variables["params"]["embed"]["embedding"]
    variables["params"]["head"] = {"kernel": table.T}
    assert np.array_equal(from_flax(variables, Unrolled()).head.weight.detach(), table)
    variables["params"]["head"] = {"kernel": table}
    with pytest.raises(ValueError, match="tied in torch"):
        from_flax(variables, Unrolled())


def test_nnx_models_and_sequentials():
    def build(seed):
        rngs = nnx.Rngs(seed)
        inner = nnx.Sequential(nnx.Linear(6, 3, rngs=rngs))
        dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        return nnx.Sequential(nnx.Linear(4, 6, rngs=rngs), dropout, inner)

    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Sequential(nn.Linear(6, 3))).eval()
    source, x = build(0), normal(2, 4)
    assert relative_error(run(from_flax(source, model), x), source(x)) < 1e-6
    assert np.array_equal(to_flax(model, like=build(1))(x), source(x))


def test_what_dlpack_and_numpy_cannot_carry_is_refused():
    for array in jnp.zeros(2, jnp.int4), np.zeros(2, jnp.uint4):
        with pytest.raises(ValueError, match=r"torch has no type u?int4"):
            to_torch(array)
    pairs = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    for tensor in pairs, torch.eye(2).to_sparse():
        with pytest.raises(ValueError, match="cannot leave torch"):
            to_jax(tensor)


class Attention(nn.ModuleDict):
    def __init__(self):
        super().__init__({name: nn.Linear(64, 64) for name in ("query", "key", "value", "out")})

    def forward(self, x):
        heads = (self[name](x).unflatten(-1, (4, 16)).transpose(1, 2) for name in list(self)[:3])
        return self.out(
            nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        )


@pytest.mark.parametrize("scheme", [None, "int8"])
@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_attention_kernels_with_an_axis_of_heads(framework, scheme):
    model, x = randomized(Attention()), normal(1, 5, 64)
    model = quantize_model(model, scheme) if scheme else model
    if framework == "linen":
        layer = linen.MultiHeadDotProductAttention(4)
        result = to_flax(model, like=jax.eval_shape(layer.init, jax.random.key(0), x))
        apply = jquant.quantize_function(layer.apply, result, None, x)[0] if scheme else layer.apply
        y = jax.jit(apply)(result, x)
    else:
        layer = nnx.eval_shape(
            lambda: nnx.MultiHeadAttention(4, 64, decode=False, rngs=nnx.Rngs(0))
        )
        result = to_flax(model, like=layer)
        result = jquant.nnx.quantize_model(result, None) if scheme else result
        y = nnx.jit(type(result).__call__)(result, x)
    assert relative_error(y, run(model, x)) < 1e-5
    back = from_flax(result, Attention())
    assert np.array_equal(run(back, x), run(model, x))
    assert not scheme or to_jax(back.query.weight).spec.origin is None


def test_torchs_attention_is_cut_into_flaxs():
    model, x = randomized(nn.MultiheadAttention(64, 4, batch_first=True)), normal(1, 5, 64)
    layer = linen.MultiHeadDotProductAttention(4)
    variables = to_flax(model, like=jax.eval_shape(layer.init, jax.random.key(0), x))
    want = model(*[torch.from_numpy(x)] * 3)[0].detach()
    assert relative_error(jax.jit(layer.apply)(variables, x), want) < 1e-5
    for given in variables, to_flax(model):
        back = from_flax(given, nn.MultiheadAttention(64, 4))
        assert all(map(torch.equal, back.parameters(), model.parameters()))


def test_a_kernel_of_the_same_size_must_still_split_into_inputs_and_outputs():
    with pytest.raises(ValueError, match=r"kernel has shape \(4, 2, 6\)"):
        from_flax({"kernel": jnp.ones((4, 2, 6))}, nn.Linear(6, 8, bias=False))
