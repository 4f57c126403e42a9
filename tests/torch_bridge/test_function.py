"""`to_function`, against the torch module that it was given."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import jquant
import torch_bridge
from jquant.array import is_packed
from tests.reference import relative_error
from tests.twins import decodes

TEXT = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
TEXT |= dict(num_attention_heads=2, initializer_range=0.2)
DECODER = TEXT | dict(num_key_value_heads=1, head_dim=16)
EXPERTS = DECODER | dict(num_local_experts=4, num_experts_per_tok=2)
WHISPER = dict(vocab_size=64, d_model=32, num_mel_bins=8, max_source_positions=5, init_std=0.2)
WHISPER |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
WHISPER |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in dict(layers=1, attention_heads=2, ffn_dim=32).items()
}
RNG = np.random.default_rng(0)
IDS, PIXELS = RNG.integers(1, 64, (2, 6)), np.float32(RNG.normal(size=(2, 3, 16, 16)))
WORDS = dict(input_ids=IDS, attention_mask=np.int64(np.arange(6) < [[6], [4]]))
MODELS = {
    "BertForMaskedLM": (TEXT, WORDS),
    "T5ForConditionalGeneration": (
        dict(vocab_size=64, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2),
        WORDS | dict(decoder_input_ids=IDS[:, :3]),
    ),
    "WhisperForConditionalGeneration": (
        WHISPER,
        dict(input_features=PIXELS[:, 0, :8, :10], decoder_input_ids=IDS),
    ),
    "ViTForImageClassification": (
        TEXT | dict(image_size=16, patch_size=8),
        dict(pixel_values=PIXELS),
    ),
    "ResNetForImageClassification": (
        dict(embedding_size=8, hidden_sizes=[32], depths=[1]),
        dict(pixel_values=PIXELS),
    ),
    "LlamaForCausalLM": (DECODER | dict(tie_word_embeddings=True), WORDS),
    "MixtralForCausalLM": (EXPERTS, WORDS),
    "Qwen3MoeForCausalLM": (EXPERTS | dict(moe_intermediate_size=32), WORDS),
    "GptOssForCausalLM": (EXPERTS | dict(sliding_window=3), WORDS),
}
INT4 = {"rules": [{"match": "*", "scheme": "int4", "method": "minmax"}]}


def build(name):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    return cls(cls.config_class(**MODELS[name][0])).eval()


def in_torch(model, *args, **kwargs):
    args, kwargs = jax.tree.map(torch.tensor, (args, kwargs))
    with torch.no_grad():
        result = model(*args, **kwargs)
    return getattr(result, "logits", result).numpy()


@pytest.mark.filterwarnings("ignore:.*stay float")
@pytest.mark.parametrize("config", [None, INT4], ids=["float", "int4"])
@pytest.mark.parametrize("name", MODELS)
def test_an_architecture_matches_torch(name, config):
    model, inputs = build(name), MODELS[name][1]
    stored = {t.data_ptr(): key for key, t in reversed(model.state_dict().items())}
    fn, params = torch_bridge.to_function(
        torch_bridge.quantize_model(model, config) if config else model, **inputs
    )
    assert params.keys() == set(stored.values())
    assert any(map(is_packed, params.values())) == bool(config)
    assert all(is_packed(w) == bool(config) for key, w in params.items() if key.endswith("_proj"))
    program = jax.jit(fn).lower(params, **inputs)
    assert "@_dequantize" not in program.as_text()
    got = program.compile()(params, **inputs)["logits"]
    assert relative_error(got, in_torch(model, **inputs)) < 1e-5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 32), nn.Linear(32, 64)
        self.head.weight, self.drop = self.embed.weight, nn.Dropout()
        self.register_buffer("positions", torch.randn(8, 32), persistent=False)

    def forward(self, ids, flip=False):
        x = self.drop(self.embed(ids) + self.positions[: ids.shape[1]])
        return self.head(x.flip(1) if flip else x.cumsum(1))


def test_other_shapes_and_settings_work_and_the_module_stays_as_it_was():
    model = Net()
    fn, params = torch_bridge.to_function(model, torch.tensor(IDS[:1, :1]), flip=True)
    assert model.training
    assert relative_error(jax.jit(fn)(params, IDS), in_torch(model.eval(), IDS, flip=True)) < 1e-5
    assert relative_error(fn(params, IDS[:1], flip=False), in_torch(model, IDS[:1])) < 1e-5
    model(torch.tensor(IDS)).square().sum().backward()
    grads = jax.jit(jax.grad(lambda p: jnp.square(fn(p, IDS, flip=False)).sum()))(params)
    assert relative_error(grads["embed.weight"], model.embed.weight.grad.numpy()) < 1e-5


@pytest.mark.parametrize("packed_first", [False, True])
def test_the_result_goes_on_to_quantize_function_and_to_a_file(packed_first, tmp_path):
    model, config = Net().eval(), {"rules": [INT4["rules"][0] | {"match": "embed"}]}
    source = torch_bridge.quantize_model(model, config) if packed_first else model
    fn, params = jquant.quantize_function(*torch_bridge.to_function(source, IDS), config, IDS)
    jquant.save(tmp_path / "net", params)
    assert not decodes(fn, params, IDS)
    expected = in_torch(torch_bridge.quantize_model(model, config), IDS)
    assert relative_error(jax.jit(fn)(jquant.load(tmp_path / "net"), IDS), expected) < 1e-5


SERVER = """
import sys, numpy as np
sys.modules["torch"] = None
import jquant
with open("net.jax", "rb") as file:
    exported = jquant.serving.deserialize(file.read())
np.save("logits", exported.call(jquant.load("net"), np.load("ids.npy")))
"""


@pytest.mark.skipif(torch.__version__ < "2.9", reason="symbolic sizes need torch 2.9")
def test_an_export_serves_any_shape_with_no_torch(tmp_path):
    model = torch_bridge.quantize_model(Net().eval(), INT4)
    fn, params = torch_bridge.to_function(model, IDS[:1, :3])

    def export(*constraints):
        shape = jax.export.symbolic_shape("b, t", constraints=constraints)
        return jquant.serving.export(jax.jit(fn))(params, jax.ShapeDtypeStruct(shape, np.int32))

    with pytest.raises(ValueError, match="<= 8"):
        export()
    (tmp_path / "net.jax").write_bytes(export("t <= 8").serialize())
    jquant.save(tmp_path / "net", params)
    np.save(tmp_path / "ids", np.int32(IDS))
    subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, check=True)
    assert relative_error(np.load(tmp_path / "logits.npy"), in_torch(model, IDS)) < 1e-5


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_dict_keeps_the_examples_order():
    batch = {"z": PIXELS[0, 0], "a": PIXELS[0, 1]}
    model = Calls(lambda items: torch.cat([*items[0].values(), *items[-1].values()]))
    fn, params = torch_bridge.to_function(model, [batch])
    assert np.array_equal(jax.jit(fn)(params, [batch] * 2), np.vstack([*batch.values()] * 2))


def test_strides_count_from_where_a_slice_starts():
    x, model = PIXELS[0, 0], Calls(lambda x: x[2:, 1:].as_strided((3, 2), (17, 2)))
    assert np.array_equal(torch_bridge.to_function(model, x)[0]({}, x), in_torch(model, x))
    with pytest.raises(ValueError, match="outside of its input"):
        torch_bridge.to_function(Calls(lambda x: x[:1].as_strided((2,), (16,))), x)[0]({}, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Embedding(64, 32),
        lambda: torch_bridge.quantize_model(nn.Embedding(64, 32), "int8"),
        lambda: nn.EmbeddingBag(64, 32),
        lambda: Calls(lambda ids: torch.arange(64.0).index_select(0, ids[:, 0])),
        lambda: Calls(lambda ids: torch.arange(64.0)[:, None].gather(0, ids)),
    ],
    ids=["table", "packed", "bag", "index_select", "gather"],
)
def test_a_negative_id_is_out_of_range(make):
    model, ids = make(), np.array([[63], [0], [-1], [-64], [64]])
    fn, params = torch_bridge.to_function(model, ids)
    got = jax.jit(fn)(params, ids)
    np.testing.assert_allclose(got[:2], in_torch(model, ids[:2]), atol=1e-6)
    assert np.isnan(got[2:]).all()


def test_64_bits_are_narrowed_only_where_nothing_is_lost():
    model = Calls(lambda x: (x.double() * 0 + torch.finfo(torch.float64).min).softmax(0))
    assert torch_bridge.to_function(model, PIXELS)[0]({}, PIXELS).max() == 0.5
    with pytest.raises(ValueError, match=r"argument \[0\] holds 4294967297, .*jax_enable_x64"):
        torch_bridge.to_function(model, torch.tensor([1, 2**32 + 1]))
    model.register_buffer("primes", torch.tensor([2**40]))
    with pytest.raises(ValueError, match="primes holds 1099511627776"):
        torch_bridge.to_function(model, PIXELS)


def test_one_error_names_all_that_is_missing():
    layers = Calls(torch.lgamma), Calls(lambda x: x + torch.rand(3)), Calls(torch.nonzero)
    with pytest.raises(ValueError, match="cannot run") as error:
        torch_bridge.to_function(nn.Sequential(*layers), torch.ones(3))
    assert str(error.value).splitlines()[1:4] == [
        "  lgamma in 0 (Calls)",
        "  rand (it draws random numbers) in 1 (Calls)",
        "  nonzero (the shape of its result depends on the data) in 2 (Calls)",
    ]


def test_refusals():
    x = torch.ones(3)
    with pytest.raises(ValueError, match="reads the values of tensors"):
        torch_bridge.to_function(Calls(lambda x: x if x.sum() > 0 else -x), x)
    with pytest.raises(ValueError, match="returns a slice"):
        torch_bridge.to_function(Calls(slice), x)
    with pytest.raises(ValueError, match="not a function"):
        torch_bridge.to_function(lambda x: x, x)
    with pytest.raises(TypeError, match=r"Linear was called with a tuple\. Give its arguments one"):
        torch_bridge.to_function(nn.Linear(3, 2), (x,))
    fn, params = torch_bridge.to_function(nn.Linear(3, 2), x)
    with pytest.raises(ValueError, match=r"bias is missing in the parameters, but \(2,\)"):
        fn({"weight": params["weight"]}, x)
    with pytest.raises(ValueError, match="weight is packed, but was float"):
        fn(params | {"weight": jquant.quantize(params["weight"], "int8")}, x)
