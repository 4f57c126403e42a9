"""Saves one of each thing that a user can: `python -m tests.golden.write FOLDER`.

It uses the public API only, so it runs on any release.
"""

import pickle
import sys
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import torch
from flax import nnx

import jquant
import torch_bridge

MODEL = Path(__file__).with_name("model")
RULES = [
    {"match": "*0", "scheme": "int4-g16-asym", "method": "minmax"},
    {"match": "*", "scheme": "nf4", "activations": {"format": "int8", "hadamard": 16}},
]
_FC = {"num_bits": 4, "group_size": 32, "group_dim": 1, "symmetric": False}
CONFIGS = {
    "native": {"rules": RULES, "kv_cache": "int8"},
    "paddle": {"weight_quantize_algo": "a8w8linear", "ignore_modules": [".*head"]},
    "deepspeed": {
        "weight_quantization": {"post_init_quant": {"fc": _FC}},
        "zero_optimization": {"stage": 3},
    },
}
FUNCTIONS = """concatenate dequantize load load_model matmul quantize quantize_tree relayout save
    shard split summary take update_slice""".split()  # noqa: SIM905
TORCH_FUNCTIONS = "from_flax", "load_model", "quantize_model", "to_flax", "to_jax", "to_torch"
X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)


class Gated(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def packed_params():
    kernels = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    params = {f"layer{i}": {"kernel": kernel} for i, kernel in enumerate(kernels)}
    return jquant.quantize_tree(params, {"rules": RULES})


def torch_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), Gated(32, 16))
    return torch_bridge.quantize_model(model, {"rules": RULES})


def nnx_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(32, 32, rngs=rngs), jquant.nnx.QuantLinear(32, 16, scheme="int8", rngs=rngs)
    return jquant.nnx.quantize_model(nnx.Sequential(*layers), {"rules": RULES[:1]})


def pickled(params, lm):
    """Each with the classes that it holds."""
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("model",))
    moq = optax.chain(optax.sgd(0.1), jquant.training.moq(target_bits=4, start_bits=4))
    return {
        "params": params,
        "sharded": jax.device_get(jquant.shard(params, jax.NamedSharding(mesh, jax.P("model")))),
        "configs": {name: jquant.QuantConfig.from_dict(each) for name, each in CONFIGS.items()},
        "paddle": jquant.config.PaddleConfig(**CONFIGS["paddle"]),
        "format": jquant.FORMATS["nf4"],
        "warning": jquant.FallbackWarning("slow"),
        "functions": {name: getattr(jquant, name) for name in FUNCTIONS},
        "torch functions": {name: getattr(torch_bridge, name) for name in TORCH_FUNCTIONS},
        "moq": moq.init({"kernel": X}),
        "nnx": nnx_model(),
        "lm": lm,
        "cache": lm.apply(lm.params, [[1, 2, 3]], lm.init_cache(1, 8))[1],
    }


def write(folder):
    params, lm = packed_params(), jquant.load_model(MODEL, precision="exact")
    lm.generate("a", 1)  # From here on, it holds its tokenizer.
    jquant.save(folder / "params.safetensors", params)
    lm.save(folder / "model")
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(folder.resolve() / "orbax", params)
    (folder / "orbax/commit_success.txt").write_text("")  # It holds the writer's own path.
    (folder / "params.msgpack").write_bytes(flax.serialization.to_bytes(params))
    (folder / "objects.pickle").write_bytes(pickle.dumps(pickled(params, lm)))
    torch.save(torch_model().state_dict(), folder / "state_dict.pt")
    torch.save(torch_model(), folder / "module.pt")
    ids, cache = np.zeros((1, 4), np.int32), lm.init_cache(1, 8)
    step = jquant.serving.export(jax.jit(lm.apply))(lm.params, ids, cache)
    (folder / "step.export").write_bytes(step.serialize())
    outputs = {"torch": torch_model()(torch.tensor(X)).detach(), "nnx": nnx_model()(X)}
    np.savez(folder / "outputs.npz", **outputs)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # An export would hold file paths.
    from tests.golden import write as module  # A pickle must name `Gated` by its module.

    module.write(Path(sys.argv[1]))
