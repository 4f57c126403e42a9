"""What runs in a forked child, and what raises there. An alarm ends a child that hangs."""

import os
import signal
import subprocess
import sys
import traceback

import flax.linen as nn
import numpy as np
import pytest
import torch
from flax import nnx

import jquant
import torch_bridge
from tests.reference import normal, random_weight, relative_error
from tests.sharding.helpers import LLAMA, pack_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
W, X = normal(256, 256), normal(4, 256)


def in_child(work):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_after_jax_has_started_what_needs_it_raises(tmp_path):
    (q, _), folder = random_weight("int4", 256, 256), pack_model(tmp_path / "lm", LLAMA)
    lm, tree = jquant.load_model(folder), {"params": {"kernel": W}}
    model, linear = (
        nnx.eval_shape(lambda: nnx.Linear(8, 8, rngs=nnx.Rngs(0))),
        torch.nn.Linear(8, 8),
    )
    calls = [
        lambda: jquant.quantize(W, "int4"),
        lambda: jquant.quantize_tree(tree, "int4"),
        lambda: jquant.linen.quantize_model(nn.Dense(256, False), tree, "int4", X),
        lambda: jquant.nnx.quantize_model(model, "int4"),
        lambda: torch_bridge.quantize_model(torch.nn.Sequential(linear), "int4"),
        lambda: torch_bridge.to_flax(linear),
        lambda: X @ q,
        lambda: jquant.dequantize(q),
        lambda: jquant.take(q, [1]),
        lambda: jquant.split(q, 2),
        lambda: jquant.shard(q, None),
        lambda: jquant.load_model(folder),
        lambda: jquant.load(folder),
        lambda: lm.logits([[1, 2]]),
        lambda: lm.generate_ids([[1, 2]]),
    ]

    def work():
        for call in calls:
            with pytest.raises(ValueError, match=r"forked after JAX had started.*'spawn'"):
                call()

    in_child(work)
    assert jquant.dequantize(q).shape == W.shape


def test_after_jax_has_started_torch_layers_and_saving_work(tmp_path):
    q, w = random_weight("int4", 256, 256, order=True)
    layer, x = torch_bridge.QuantLinear(256, 256, bias=False), normal(300, 256)
    layer.weight = torch_bridge.to_torch(q.T)
    layer(torch.tensor(x))
    options = dict(num_workers=1, multiprocessing_context="fork", timeout=60)
    (y,) = torch.utils.data.DataLoader([torch.tensor(x)], None, collate_fn=layer, **options)
    assert relative_error(y, x @ w) < 1e-5
    in_child(lambda: jquant.save(tmp_path / "q", q))
    np.testing.assert_array_equal(jquant.load(tmp_path / "q").codes, q.codes)


_FRESH = """
import os, signal, jax, numpy as np

def child():
    if not (pid := os.fork()):
        signal.alarm(60)
        import jquant
        try:
            q = jquant.quantize(np.ones((32, 16), "f"), "int8", method="minmax")
            print(q.shape, flush=True)
        except ValueError as error:
            print(str(error)[:23], flush=True)
        os._exit(0)
    os.waitpid(pid, 0)
"""


@pytest.mark.parametrize(
    ("parent", "want"),
    [
        ("import jquant.quantizer.quantize", "(32, 16)"),
        pytest.param(
            "jax.devices()",
            "This process was forked",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="Needs /proc."),
        ),
    ],
)
def test_a_fork_before_jax_starts_or_before_jquant_is_imported(parent, want):
    program = [sys.executable, "-c", f"{_FRESH}{parent}; child()"]
    assert subprocess.check_output(program, text=True).strip() == want
