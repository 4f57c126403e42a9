"""Writes converted Flax models with custom layers. README.md says which jquant did.

python -m tests.golden.converted FOLDER
"""

import pickle
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

import jquant

IDS, INIT = np.array([[3, 30, 7]]), nn.initializers.normal(0.2)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        heads = nn.DenseGeneral((2, 16), use_bias=False, name="heads")(x).reshape(x.shape)
        return x + jnp.einsum("bti,oi->bto", heads, self.param("w", INIT, (32, 32))), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids):
        blocks = nn.scan(Block, variable_axes={"params": 1}, split_rngs={"params": True}, length=2)
        x, _ = blocks(name="layers")(nn.Embed(32, 32, name="embed")(ids), None)
        return x @ self.param("linear", INIT, (32, 32))


class Mixer(nnx.Module):
    def __init__(self, rngs):
        self.w = nnx.Param(INIT(rngs.params(), (32, 32)))

    def __call__(self, x):
        return x @ self.w[...]


def nnx_model(rngs):
    return nnx.Sequential(
        nnx.Embed(32, 32, rngs=rngs),
        Mixer(rngs),
        nnx.LinearGeneral(32, (2, 16), rngs=rngs),
        nnx.Einsum("btnh,nhd->btd", (2, 16, 32), rngs=rngs),
    )


def write(folder):
    floats = Linen().init(jax.random.key(0), IDS)
    module, variables = jquant.linen.quantize_model(Linen(), floats, "int4", IDS)
    jquant.save(folder / "linen.safetensors", variables)
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(folder.resolve() / "orbax", variables)
    (folder / "orbax/commit_success.txt").write_text("")  # It holds the writer's own path.
    model = jquant.nnx.quantize_model(nnx_model(nnx.Rngs(0)), "int4", implementation="xla")
    jquant.save(folder / "nnx.safetensors", model)
    (folder / "nnx.pickle").write_bytes(pickle.dumps(model))
    np.savez(folder / "outputs.npz", linen=module.apply(variables, IDS), nnx=model(IDS))


if __name__ == "__main__":
    from tests.golden import converted  # A pickle must name `Mixer` by its module.

    converted.write(Path(sys.argv[1]))
