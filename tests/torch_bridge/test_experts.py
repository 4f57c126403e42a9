"""Mixtures of experts. The reference is transformers' own forward, on decoded weights."""

import copy
import functools
import io

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.numpy import load_file

import jquant
from jquant.array import to_plain
from jquant.checkpoint import joining
from tests.foreign_checkpoints import write_folder
from tests.reference import decode, normal, relative_error
from tests.torch_bridge.test_transformers import convert
from torch_bridge import (
    JQuantConfig,
    from_flax,
    load_model,
    quantize_model,
    to_flax,
    to_jax,
    to_torch,
)
from torch_bridge.conversion import packed_weights

IDS = torch.tensor([[5, 9, 2, 40, 63], [1, 7, 7, 30, 11]])
SIZES = dict(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1, head_dim=32)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=2, initializer_range=0.1)
SIZES |= dict(num_local_experts=4, num_experts_per_tok=2, bos_token_id=1, eos_token_id=2)


def build(kind):
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **SIZES)).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    return model


def logits(model):
    with torch.no_grad():
        return model(IDS).logits.float().numpy()


def decoded_twin(model, kind):
    twin = build(kind)
    for key, weight in packed_weights(model).items():
        twin.get_parameter(key).data.copy_(torch.from_numpy(decode(to_plain(to_jax(weight)))))
    return twin


def stacks(model):
    return {key: w.scheme.format for key, w in packed_weights(model).items() if w.ndim == 3}


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_every_route_packs_the_experts_alike(kind, tmp_path):
    floats = build(kind)
    floats.save_pretrained(tmp_path / "float")
    model = quantize_model(build(kind), "int4")
    assert list(stacks(model).values()) == ["int4", "int4"]
    assert relative_error(got := logits(model), logits(decoded_twin(model, kind))) < 1e-5

    model.save_pretrained(tmp_path / "packed")
    assert convert(tmp_path / "float", tmp_path / "converted", "--quant", "int4") == 0
    torch.save(model, file := io.BytesIO())
    with torch.device("meta"):
        empty = quantize_model(build(kind), "int4")
    empty.load_state_dict(model.state_dict(), assign=True)
    empty.model.rotary_emb = model.model.rotary_emb
    for twin in (
        empty,
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        type(floats).from_pretrained(tmp_path / "float", quantization_config=JQuantConfig("int4")),
        type(floats).from_pretrained(tmp_path / "packed"),
        load_model(tmp_path / "converted", precision="exact"),
    ):
        assert np.array_equal(logits(twin), got)
        assert twin.num_parameters() == floats.num_parameters()


@pytest.mark.parametrize(
    ("rule", "implementation"),
    [({}, "cpu"), ({}, "torch"), ({"match": "*.down_proj"}, "auto")],
)
def test_gradients_export_and_the_way_back(rule, implementation):
    config = {"rules": [{"match": "*", "scheme": "int4"} | rule]}
    model = quantize_model(build("gpt_oss"), config, implementation=implementation)
    experts, twin = (m.model.layers[0].mlp.experts for m in (model, decoded_twin(model, "gpt_oss")))
    x = torch.from_numpy(normal(5, 64)).requires_grad_()
    args = x, torch.tensor([[3, 0], [1, 3], [3, 1], [0, 1], [1, 0]]), torch.rand(5, 2)
    got, want = (torch.autograd.grad(m(*args).square().sum(), x)[0] for m in (experts, twin))
    assert relative_error(got, want) < 1e-5

    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(experts, args, dynamic_shapes=[rows] * 3).run_decompositions()
    calls = [n for n in program.graph.nodes if n.target is torch.ops.jquant.gathered.default]
    assert len(calls) == len(stacks(model))
    (restored := copy.deepcopy(experts)).to_float()
    assert type(restored) is type(twin)
    fewer = [arg[:3] for arg in args]
    for variant in program.module(), restored:
        assert relative_error(variant(*fewer).detach(), twin(*fewer).detach()) < 1e-5


FLOAT_EXPERTS = {
    "rules": [{"match": "*.experts.*", "scheme": None}, {"match": "*", "scheme": "int8"}]
}


@pytest.mark.parametrize("route", ["state_dict", "meta", "flax"])
def test_experts_that_were_stored_in_float_beside_packed_layers_stay_so(route):
    stored = quantize_model(build("mixtral"), FLOAT_EXPERTS)
    with torch.device("meta" if route == "meta" else "cpu"):
        model = copy.deepcopy(quantize_model(build("mixtral"), "int8"))
    model.model.rotary_emb = stored.model.rotary_emb
    load = functools.partial(model.load_state_dict, stored.state_dict(), assign=route == "meta")
    with pytest.warns(UserWarning, match="stored in float beside packed ones"):
        from_flax(to_flax(stored), model) if route == "flax" else load()
    assert np.array_equal(logits(model), logits(stored))


def test_a_float_models_experts_are_packed_as_they_load():
    model = quantize_model(build("mixtral"), "int8")
    model.load_state_dict(build("mixtral").state_dict())
    assert len(stacks(model)) == 2


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "targets",
    [dict(target_modules="all-linear"), dict(target_modules=[], target_parameters=["down_proj"])],
)
def test_an_adapter_of_experts_loads_whole(targets, tmp_path):
    peft = pytest.importorskip("peft")
    model = quantize_model(build("mixtral"), "int8")
    config = peft.LoraConfig(r=2, init_lora_weights=False, **targets)
    adapted = peft.get_peft_model(decoded_twin(model, "mixtral"), config)
    adapted.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="adapts experts only in float"):
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    assert relative_error(logits(model), logits(adapted)) < 1e-5


def test_an_index_outside_the_stack():
    packed = to_torch(jquant.quantize(normal(3, 64, 16), "int4")).packed
    with pytest.raises(IndexError, match="3 is outside a stack of 3"):
        packed.gathered(torch.ones(2, 64), torch.tensor([0, 3]), "exact", "auto")


def test_a_router_that_is_a_linear_layer_is_packed_as_saved_models_have_it():
    assert "model.layers.0.mlp.router.weight" in packed_weights(
        quantize_model(build("phimoe"), "int4")
    )


def fp8(name, weight, random):
    scale = np.float32(random.uniform(0.05, 0.2))
    codes = (weight / scale).astype(ml_dtypes.float8_e4m3fn)
    return {name: codes, f"{name}_scale": scale}, codes.astype(np.float32) * scale


def gptq(name, weight, random):
    """With an order of the inputs that depends on the expert, and none for the first."""
    expert, layer = int(name.split(".")[-3]), name.removesuffix("weight")
    groups = np.roll(np.arange(64, dtype=np.int32) // 32, 5 * expert)
    codes, scales = random.integers(0, 16, (64, 64)), random.uniform(0.01, 0.03, (2, 64))
    words = (codes.reshape(8, 8, 64) << 4 * np.arange(8)[:, None]).sum(1).astype(np.uint32)
    parts = dict(qweight=words.view(np.int32), scales=scales.astype(np.float16), g_idx=groups)
    parts["qzeros"] = np.full((2, 8), 0x77777777, np.int32)
    values = (codes - 8) * parts["scales"].astype(np.float64)[groups]
    return {layer + part: array for part, array in parts.items()}, values.T


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (fp8, dict(quant_method="fp8")),
        (gptq, dict(quant_method="gptq", bits=4, group_size=32, sym=True, desc_act=True)),
    ],
)
def test_experts_imported_one_by_one_stay_packed(write, settings, tmp_path):
    model, random = build("mixtral"), np.random.default_rng(0)
    model.save_pretrained(tmp_path / "float")
    floats = load_file(tmp_path / "float/model.safetensors")
    tensors = dict(floats)
    for name in [name for name in floats if ".experts." in name]:
        parts, floats[name] = write(name, tensors.pop(name), random)
        tensors |= parts
    state = {name: torch.from_numpy(values.astype(np.float32)) for name, values in floats.items()}
    want = logits(type(model).from_pretrained(None, config=model.config, state_dict=state))
    folder = write_folder(tmp_path / "foreign", tensors, settings, **model.config.to_dict())
    assert convert(folder, tmp_path / "native") == 0
    for got in (
        load_model(folder, precision="exact"),
        type(model).from_pretrained(tmp_path / "native"),
    ):
        assert len(stacks(got)) == 2
        assert relative_error(logits(got), want) < 1e-5


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_fp8_stacks_in_blocks(kind, tmp_path):
    model = build(kind)
    tensors = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    for key, stack in [item for item in tensors.items() if item[1].ndim == 3]:
        scale = np.abs(normal(4, stack.shape[1] // 32, stack.shape[2] // 32)) + 0.1
        spread = scale.repeat(32, 1).repeat(32, 2)
        codes = (stack / spread).astype(ml_dtypes.float8_e4m3fn)
        stack[...] = codes.astype(np.float32) * spread
        tensors |= {key: codes, f"{key}_scale_inv": scale}
    settings = dict(quant_method="fp8", weight_block_size=[32, 32])
    got = load_model(
        write_folder(tmp_path, tensors, settings, **model.config.to_dict()), None, None, "exact"
    )
    assert list(stacks(got).values()) == ["fp8", "fp8"]
    assert relative_error(logits(got), logits(model)) < 1e-5


def mxfp4_tensors(model):
    """As gpt-oss's files hold them. The model gets the values of their codes."""
    random = np.random.default_rng(0)
    tensors = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    for key in [key for key in tensors if tensors[key].ndim == 3]:
        stack = tensors.pop(key).swapaxes(1, 2)
        codes = random.integers(0, 16, stack.shape, np.uint8)
        stack[...] = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) / 32
        blocks = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(4, -1, 2, 16)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": np.full(blocks.shape[:3], 122, "u1")}
    return tensors


def test_gpt_oss_mxfp4(tmp_path):
    tensors = mxfp4_tensors(model := build("gpt_oss"))
    write_folder(tmp_path, tensors, dict(quant_method="mxfp4"), **model.config.to_dict())
    got = load_model(tmp_path, precision="exact")
    assert list(stacks(got).values()) == ["mxfp4", "mxfp4"]
    assert relative_error(logits(got), logits(model)) < 1e-5


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8-b32x32"])
def test_joining_splits_tiles_at_a_seam(scheme):
    weights = [normal(rows, 64) * rows for rows in (40, 24)]
    plain = [to_plain(jquant.quantize(weight, scheme, axis=-1)) for weight in weights]
    assert np.array_equal(decode(joining.side_by_side(plain)), np.vstack(list(map(decode, plain))))
