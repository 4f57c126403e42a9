"""Some releases of flax cannot import `flax.nnx` on some of jax. Only NNX's layers may suffer."""

import os
import subprocess
import sys

import flax
import jax
import pytest

from tests.test_imports import ROOT, modules_in, within

MODEL = ROOT / "tests" / "golden" / "model"
NEED_NNX = ["jquant.nnx", "jquant.training.nnx"]

BLOCK = """
import sys

class Broken:
    def find_spec(self, name, *_):
        if name == "flax.nnx":
            raise {error}("flax.nnx is broken")

sys.meta_path.insert(0, Broken())
"""

LINEN = """
import flax.linen as nn, jax, numpy as np, optax
import jquant
from jquant import training

key, x = jax.random.key(0), np.eye(32, dtype="f4")
layer = jquant.QuantDense(16, scheme="nf4")
assert layer.apply(layer.init(key, x), x).any()

model = nn.Sequential([nn.Dense(16)])
floats = model.init(key, x)
module, packed = jquant.linen.quantize_model(model, floats, "int8", x)
y = module.apply(packed, x)
np.testing.assert_allclose(y, model.apply(floats, x), atol=0.01)
assert "int8" in jquant.summary(packed)
jquant.save("packed", packed)
placed = jquant.shard(jquant.load("packed", like=packed), jax.sharding.Mesh(jax.devices(), "x"))
np.testing.assert_allclose(module.apply(placed, x), y, atol=1e-6)

adapted = training.with_adapters(packed, training.init_adapters(packed, key, rank=2))
np.testing.assert_allclose(module.apply(adapted, x), y, atol=1e-6)
moq = optax.chain(optax.sgd(0.1), training.moq(target_bits=4))
assert optax.tree.norm(moq.update(floats, moq.init(floats), floats)[0]) > 0
trainable = training.linen.TrainableDense(16)
assert trainable.apply(trainable.init(key, x), x).any()
"""

TORCH = """
import torch, torch_bridge

new = lambda: torch.nn.Sequential(torch.nn.Linear(32, 16))
model, x = torch_bridge.quantize_model(new(), "int4"), torch.ones(32)
variables = torch_bridge.to_flax(model, like=torch_bridge.to_flax(model))
assert torch.equal(torch_bridge.from_flax(variables, new())(x), model(x))
"""


@pytest.fixture
def without_nnx(tmp_path, monkeypatch):
    """Runs code in a new process, and gives what it printed."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(code, error="ImportError"):
        command = [sys.executable, "-c", BLOCK.format(error=error) + code]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    return run


def test_every_other_module_imports(without_nnx):
    names = modules_in("jquant") | modules_in("torch_bridge")
    left_out = [*NEED_NNX, "jquant.__main__"]
    without_nnx(f"import {', '.join(name for name in names if not within(name, left_out))}")


@pytest.mark.parametrize("code", [LINEN, TORCH], ids=["linen", "torch"])
def test_layers_work(without_nnx, code):
    without_nnx(code)


def test_the_command_line_generates_the_same_text(without_nnx, run):
    args = ["generate", str(MODEL), "--prompt", "Hello", "-n", "4"]
    status, text, _ = run(*args)
    assert not status
    assert text.strip()
    assert without_nnx(f"from jquant.cli import main; main({args})") == text


@pytest.mark.parametrize(
    ("code", "error"),
    [("jquant.nnx", "ImportError"), ("from jquant.training import nnx", "AttributeError")],
)
def test_the_nnx_layers_name_the_pair_that_fails(without_nnx, code, error):
    said = without_nnx(f"import jquant\ntry: {code}\nexcept ImportError as e: print(e)", error)
    assert f"flax {flax.__version__} does not import with jax {jax.__version__}" in said
