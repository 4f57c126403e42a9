import copy
import pickle

import pytest
import torch
import transformers as tf
from torch import nn

from tests.reference import relative_error
from torch_bridge import QuantLinear, quantize_model
from torch_bridge.floats import dequantize_model

IDS = torch.tensor([[5, 9, 2, 40, 63]])


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def gpt2():
    torch.manual_seed(0)
    sizes = dict(vocab_size=64, n_embd=64, n_inner=64, n_layer=1, n_head=2, n_positions=64)
    return tf.GPT2LMHeadModel(tf.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2)).eval()


def test_classes_ties_and_hooks_come_back():
    floats = nn.Sequential(nn.Embedding(64, 64, 3), Doubled(64, 64), nn.Linear(64, 64))
    floats[2].weight = floats[0].weight
    model = pickle.loads(pickle.dumps(quantize_model(copy.deepcopy(floats), "int8")))
    model[1].register_forward_hook(lambda layer, args, y: y + 1)
    want = model(IDS).detach()
    assert dequantize_model(model) is model
    assert relative_error(model(IDS).detach(), want) < 1e-6
    assert [(type(m), vars(m).keys()) for m in model] == [(type(m), vars(m).keys()) for m in floats]
    assert list(model.state_dict()) == list(floats.state_dict())
    assert model[2].weight is model[0].weight
    assert all(parameter.requires_grad for parameter in model.parameters())


@torch.no_grad()
def test_a_transformers_model_saves_as_a_float_folder(tmp_path):
    model = quantize_model(gpt2(), "int8")
    want = model(IDS).logits
    model.save_pretrained(tmp_path / "packed")
    dequantize_model(model).save_pretrained(tmp_path / "float")
    assert "quant" not in (tmp_path / "float/config.json").read_text()
    again, report = type(model).from_pretrained(tmp_path / "float", output_loading_info=True)
    assert not any(report.values())
    assert list(map(type, model.modules())) == list(map(type, again.modules()))
    assert relative_error(again(IDS).logits, want) < 1e-5


def test_a_class_that_was_never_float_is_refused_before_any_change():
    class Own(QuantLinear):
        pass

    model = nn.Sequential(QuantLinear(64, 64), Own(64, 64))
    with pytest.raises(ValueError, match="Own was written as a packed layer"):
        dequantize_model(model)
    assert type(model[0]) is QuantLinear


@torch.no_grad()
def test_shift_scale_and_rotation_fold_into_the_weight_and_the_bias():
    torch.manual_seed(0)
    x, how = torch.randn(8, 64) + 20, {"shift": True, "smooth": True, "hadamard": 32}
    config = {"rules": [{"match": "*", "scheme": "int8", "activations": how}]}
    model = quantize_model(nn.Sequential(nn.Linear(64, 64)), config, calibrate=[x])
    want = model(x)
    assert relative_error(dequantize_model(model)(x), want) < 1e-5


@torch.no_grad()
def test_rounding_ends_with_a_warning():
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    floats = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, vocab_size=64))
    rule = {"match": "*.o_proj", "scheme": "int8", "activations": "int8"}
    model = quantize_model(copy.deepcopy(floats), {"rules": [rule], "kv_cache": "int8"})
    with pytest.warns(UserWarning, match="its inputs"), pytest.warns(UserWarning, match="KV cache"):
        dequantize_model(model)
    floats.load_state_dict(model.state_dict())
    assert torch.equal(model(IDS).logits, floats(IDS).logits)
