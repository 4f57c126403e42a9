import copy

import pytest
import torch
from torch import nn

from tests.reference import relative_error
from torch_bridge import quantize_model
from torch_bridge.comparison import compare


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.idle, self.last, self.first = (nn.Linear(64, 64) for _ in range(3))
        self.dropout = nn.Dropout()

    def forward(self, x):
        return {"y": self.last(self.dropout(self.first(x).relu_())).tanh(), "rows": len(x)}


@pytest.fixture
def twins():
    torch.manual_seed(0)
    floats = Net()
    return quantize_model(copy.deepcopy(floats), "int8"), floats


@torch.no_grad()
def test_errors_over_all_batches_in_the_order_of_running(twins):
    (packed, floats), x = twins, torch.randn(9, 64) * torch.arange(1, 10)[:, None]
    result = compare(packed, floats, iter([x[:2], (x[2:5],), {"x": x[5:]}]))

    def linear(layer, x):
        weight = layer.weight.dequantize()
        return x.double() @ weight.double().T + layer.bias

    hidden = linear(floats.first, x)
    want = linear(floats.last, hidden.relu())
    got = linear(packed.last, linear(packed.first, x).relu())
    first = relative_error(linear(packed.first, x), hidden)
    last = relative_error(linear(packed.last, hidden.relu()), want), relative_error(got, want)
    assert list(result.layers) == ["first", "last", "idle"]
    assert result.layers["first"][1:] == pytest.approx((first, first), 1e-3)
    assert result.layers["last"][1:] == pytest.approx(last, 1e-3)
    assert result.layers["idle"] == ("int8-g32-sym", None, None)
    assert result.output == pytest.approx(relative_error(got.tanh(), want.tanh()), 1e-3)
    assert f"{last[0]:.2%}" in str(result).splitlines()[2]
    assert floats.training
    assert not any(module._forward_hooks for module in [*packed.modules(), *floats.modules()])


def test_mistakes_are_named(twins):
    (packed, floats), x = twins, torch.ones(1, 64)
    for arguments, message in [
        ((packed, packed, [x]), "packed in both"),
        ((floats, packed, [x]), "no packed layer"),
        ((packed, nn.ReLU(), [x]), "no layer 'idle'"),
        ((packed, floats, x), "list of batches"),
        ((packed, floats, []), "no batch"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(*arguments)
