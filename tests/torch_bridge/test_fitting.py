"""`quantize_model(calibrate=...)` fits weights."""

import copy

import pytest
import torch
import transformers
from torch import nn

import torch_bridge
from tests.inputs_reference import config_of

pytestmark = pytest.mark.filterwarnings("error:.*rounded without calibration")
GENERATOR = torch.Generator().manual_seed(0)
MIXING = torch.randn(32, 32, generator=GENERATOR) * torch.logspace(0, -2, 32)[:, None] / 2


def samples(*shape):
    return torch.randn(*shape, 32, generator=GENERATOR) @ MIXING


def squared_errors(model, batches, call, config="int4"):
    """On inputs that it has not seen: with calibration, and without."""
    with torch.no_grad():
        expected = call(model)
        for given in batches, None:
            packed = torch_bridge.quantize_model(copy.deepcopy(model), config, calibrate=given)
            yield (call(packed) - expected).square().sum()


def test_batches_of_different_shapes_halve_the_error():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)), samples(64)
    fitted, plain = squared_errors(model, [samples(8, 32), samples(5, 40)], lambda m: m(x))
    assert fitted < plain / 2


def test_experts_are_fitted_and_a_batch_may_hold_keywords():
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.MixtralConfig(
        vocab_size=8, **sizes, num_key_value_heads=2, num_local_experts=2
    )
    batches = [dict(inputs_embeds=samples(8, 32), output_hidden_states=False)]
    model, x = transformers.MixtralModel(config).eval(), samples(2, 32)
    only = {"rules": [{"match": "*.experts.*", "scheme": "int4"}]}
    fitted, plain = squared_errors(model, batches, lambda m: m(inputs_embeds=x)[0], only)
    assert fitted < plain / 2


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Dropping(nn.Sequential):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x))


class Moded(nn.Sequential):
    def forward(self, x, mode):
        return super().forward(x if mode == "plain" else -x)


class Joining(nn.Sequential):
    def forward(self, parts):
        return super().forward(next(iter(parts.values())))


STATIC = config_of({"format": "int8", "scale": "abs_max"})


@pytest.mark.parametrize(("cls", "extras"), [(Dropping, [()]), (Moded, [("plain",), ("other",)])])
def test_hooks_serve_batches_that_no_one_function_runs(cls, extras):
    model, x = cls(nn.Linear(32, 32)), samples(16)
    with pytest.warns(UserWarning, match="activations, but not weights"):
        torch_bridge.quantize_model(model, STATIC, calibrate=[(x, *extra) for extra in extras])
    assert model[0].packed.input_peak.item() == x.abs().max()


def test_a_dict_in_a_batch_keeps_its_order():
    model, x = Joining(nn.Linear(32, 32)), samples(16)
    torch_bridge.quantize_model(model, STATIC, calibrate=[({"z": x, "a": 2 * x},)])
    assert model[0].packed.input_peak.item() == x.abs().max()


def test_a_module_that_cannot_be_traced_can_still_have_static_activations():
    model, x = Branching(nn.Linear(32, 32)), samples(16)
    with pytest.raises(ValueError, match=r"cannot fit .* reads the values"):
        torch_bridge.quantize_model(model, "int4", calibrate=[x])
    with pytest.warns(UserWarning, match="activations, but not weights"):
        torch_bridge.quantize_model(model, STATIC, calibrate=[x])
    assert model[0].packed.input_peak.item() == x.abs().max()
