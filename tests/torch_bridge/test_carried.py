"""torch's operations on a packed weight, against all that the weight can carry."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import torch_bridge
from tests.carried_reference import INPUTS, OUTPUTS, carrying
from tests.inputs_reference import W, X, expected, packed
from tests.reference import normal, relative_error

ALL = "order zero double scale shift hadamard static adapter"
ROWS = torch.tensor(normal(3, INPUTS, seed=9))


def holding(q):
    layers = torch.nn.ModuleDict({"fc": torch.nn.Linear(*q.shape, bias=False)})
    return torch_bridge.from_flax({"params": {"fc": {"kernel": q}}}, layers)


@pytest.mark.parametrize("traits", [ALL, "dynamic", "adapter"])
def test_every_product_and_read(traits):
    q, values, product = carrying(traits, 2)
    stack, x, y = torch_bridge.to_torch(q), ROWS, product(ROWS.numpy())
    w, ones = stack[1], torch.ones(OUTPUTS)
    model = holding(torch_bridge.to_jax(w))
    back = torch_bridge.to_torch(torch_bridge.to_flax(model)["params"]["fc"]["kernel"])
    for name, got, want in [
        ("dequantize", stack.dequantize(), values),
        ("rows", w.T[torch.tensor([5, 0])], values[1].T[[5, 0]]),
        ("linear", F.linear(x, w.T), y[1]),
        ("mm", x.mm(w), y[1]),
        ("addmm", torch.addmm(ones, x, w, beta=2, alpha=3), 2 + 3 * y[1]),
        ("mv", w.T.mv(x[0]), y[1, 0]),
        ("from the left", stack.mT @ x.T, y.swapaxes(1, 2)),
        ("stack", x @ stack, y),
        ("vector", x[0] @ stack, y[:, 0]),
        ("bmm", torch.bmm(x.expand(2, -1, -1), stack), y),
        ("layer", model.fc(x), y[1]),
        ("to_flax", x @ back, y[1]),
    ]:
        assert relative_error(got, want) < 1e-5, name


def test_what_would_be_lost_is_said():
    model = holding(carrying(ALL).q)
    with pytest.raises(ValueError, match="has an adapter"):
        model.state_dict()
    with pytest.warns(UserWarning, match="does not round its inputs"):
        model.fc.weight * 2


def test_a_new_weight_keeps_what_was_measured_of_the_inputs():
    q = packed("all")
    model = holding(dataclasses.replace(q, scale=0 * q.scale, output_shift=0 * q.output_shift))
    model.fc.weight = torch.tensor(W.T)
    got = model.fc(torch.tensor(np.float32(X)))
    assert relative_error(got, expected("all")[0]) < 1e-5
