import pytest
import torch
import transformers as tf

from tests.reference import relative_error
from tests.torch_bridge.test_floats import IDS, gpt2
from torch_bridge import QuantLinear, holder, quantize_model

peft = pytest.importorskip("peft")
# PEFT remarks on the tied head, and takes a packed Conv1D for a Linear.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapted(**options):
    config = peft.LoraConfig(r=2, target_modules=["c_attn", "c_proj"], **options)
    return peft.get_peft_model(quantize_model(gpt2(), "int8"), config).eval()


@torch.no_grad()
@pytest.mark.parametrize("safe", [False, True])
def test_a_merged_model_gives_the_adapted_ones_outputs(safe, tmp_path):
    model = adapted(init_lora_weights=False)
    want = model(IDS).logits
    with pytest.warns(UserWarning, match="makes each adapted layer float"):
        merged = model.merge_and_unload(safe_merge=safe)
    merged.save_pretrained(tmp_path)
    again = tf.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert isinstance(again.transformer.h[0].mlp.c_fc, QuantLinear)
    for each in merged, again, again.dequantize():
        assert relative_error(each(IDS).logits, want) < 1e-5
    assert not isinstance(again.lm_head, QuantLinear)


def test_a_copy_of_a_packed_head_trains_and_loads(tmp_path):
    model = adapted(modules_to_save=["lm_head"])
    head, before = model.lm_head, model(IDS).logits.detach()
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD([head.weight], 1.0).step()
    after = model(IDS).logits.detach()
    assert relative_error(after, before) > 0.1
    assert isinstance(head.original_module, QuantLinear)
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(quantize_model(gpt2(), "int8"), tmp_path)
    assert not any(parameter.requires_grad for parameter in again.parameters())
    assert torch.equal(again(IDS).logits, after)


def test_an_adapter_that_holds_its_head_packed_still_loads(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(holder, "ON_VISIT", [])
        model = adapted(modules_to_save=["lm_head"])
        model.lm_head.modules_to_save.default.weight = torch.randn(64, 64)
        model.save_pretrained(tmp_path)
        want = model(IDS).logits.detach()
    again = peft.PeftModel.from_pretrained(quantize_model(gpt2(), "int8"), tmp_path)
    assert relative_error(again(IDS).logits, want) < 1e-5
