import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import torch_bridge
from tests.moq_traces import RECORDS, TRACES, VECTORS, config_of, names_of, steps_of


def holding(tensors):
    """A module with parameters of these dotted names."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, nn.Parameter(torch.tensor(tensor)))
    return root


@pytest.mark.parametrize("name", TRACES)
def test_deepspeeds_traces(name):
    trace, steps = TRACES[name], steps_of(name)
    model = holding(dict(zip(names_of(trace), steps[0][0], strict=True)))
    optimizer = torch.optim.SGD(model.parameters(), 1, fused=True)
    hook = torch_bridge.MoQ(model, optimizer, config_of(trace))
    if trace.get("eigenvalues"):
        hook.update_eigenvalues(trace["eigenvalues"])
    for i, (before, update, after) in enumerate(steps):
        if "switch_before" in trace:
            assert hook.any_precision_switch == trace["switch_before"][i]
        # The traces move the weights even on an overflow, which the optimizer would not.
        for param, value in zip(model.parameters(), before + update, strict=True):
            param.data = torch.tensor(value)
        optimizer.found_inf = torch.tensor(float(i in trace.get("overflow_steps", ())))
        optimizer.step()
        assert (hook._clock.widths == trace["bits"][i]).all()
        assert (hook._clock.thresholds == trace["period"][i]).all()
        if after is not None:
            np.testing.assert_allclose([p.data for p in model.parameters()], after, atol=1e-6)


def test_eigenvalues_come_from_the_loss():
    data = {name[6:]: value for name, value in VECTORS.items() if name.startswith("eigen/")}
    x, y = torch.tensor(data.pop("x")), torch.tensor(data.pop("y"))
    model = holding(data)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    blocks = [f"blocks.{i}" for i in range(3)]
    hook = torch_bridge.MoQ(model, optimizer, target_bits=8, period=1, blocks=blocks, tol=1e-6)

    def loss():
        h = x
        for index in range(3):
            block = model.get_submodule(blocks[index])
            h = torch.tanh(h @ block.weight.T + block.bias)
        return ((h - y) ** 2).mean()

    with pytest.raises(ValueError, match="update_eigenvalues"):
        optimizer.step()
    hook.update_eigenvalues(loss)
    want = RECORDS["eigenvalue"]["normalized"]
    np.testing.assert_allclose(hook.state_dict()["eigenvalues"], want, rtol=1e-3)


def test_a_run_resumes_and_the_hook_comes_off():
    options = dict(start_bits=5, target_bits=3, period=2, rounding="stochastic", keep_floats=True)

    def train(model, steps, state=None):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        hook = torch_bridge.MoQ(model, optimizer, **options)
        if state:
            hook.load_state_dict(state)
        for _ in range(steps):
            model.weight.grad = torch.ones_like(model.weight)
            optimizer.step()
        return hook, optimizer

    whole = nn.Linear(32, 16)
    halves, start = copy.deepcopy(whole), whole.weight.data.clone()
    hook, optimizer = train(whole, 6)
    torch.save(train(halves, 3)[0].state_dict(), file := io.BytesIO())
    train(halves, 3, torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(whole.weight, halves.weight)
    assert hook.bits == {"weight": 3}
    assert len(whole.weight.unique()) <= 8
    torch.testing.assert_close(hook.state_dict()["floats"]["weight"], start - 6e-3)
    hook.remove()
    optimizer.step()
    torch.testing.assert_close(whole.weight, halves.weight - 1e-3)


def test_a_trained_model_packs_with_no_further_loss():
    model = nn.Sequential(nn.Embedding(16, 32), nn.Linear(32, 16))
    model[1].weight, ids = model[0].weight, torch.arange(4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    hook = torch_bridge.MoQ(model, optimizer, start_bits=3, target_bits=3, groups=16)
    with pytest.raises(ValueError, match="no layer yet"):
        hook.pack()
    model(ids).var().backward()
    optimizer.step()
    want = model(ids)
    torch.testing.assert_close(hook.pack()(ids), want)
    assert str(model[1].scheme) == "int3-channel-sym"
    assert model[0].packed is model[1].packed
