"""Shared by the checks that run on several devices."""

import json
import os
import re

import jax
import numpy as np
import safetensors.numpy

from jquant.architectures.registry import read_architecture
from jquant.architectures.tensors import tensor_infos
from jquant.array import to_plain
from jquant.checkpoint.writer import write_checkpoint
from tests.reference import random_weight

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
LLAMA = dict(
    model_type="llama",
    vocab_size=250,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=32,
    tie_word_embeddings=True,
)
IDS = np.random.default_rng(0).integers(0, 250, (2, 5))


def environment(devices):
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}


def mesh(kind=AUTO, **sizes):
    devices = np.reshape(jax.devices()[: np.prod(list(sizes.values()))], list(sizes.values()))
    return jax.sharding.Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def collectives(compiled):
    """How many of each kind a program has. Where XLA has merged some, each operand counts."""
    pattern = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\((.*?)\)"
    counts = {}
    for kind, operands in re.findall(pattern, compiled.as_text()):
        counts[kind] = counts.get(kind, 0) + operands.count("%")
    return counts


def run(function, *arguments):
    """The result, and the compiled program."""
    compiled = jax.jit(function).lower(*arguments).compile()
    return compiled(*arguments), compiled


def saved(folder):
    tensors = safetensors.deserialize((folder / "model.safetensors").read_bytes())
    return dict(tensors)


def share(tree):
    """The bytes on the fullest device."""
    held = {}
    for shard in (s for leaf in jax.tree.leaves(tree) for s in leaf.addressable_shards):
        held[shard.device] = held.get(shard.device, 0) + shard.data.nbytes
    return max(held.values())


def write_model(folder, config):
    """A float checkpoint, whose norms and biases are random too."""
    rng = np.random.default_rng(0)
    tensors = {
        info.name: (rng.normal(size=info.shape) * 0.1 + (info.kind == "scale")).astype(np.float32)
        for info in tensor_infos(read_architecture(config))
    }
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def pack_model(folder, config, **options):
    """A packed checkpoint of random codes, which takes no time to quantize."""

    def tensor(seed, info):
        if len(info.shape) == 1:
            return np.random.default_rng(seed).uniform(0.2, 0.5, info.shape).astype(np.float32)
        return to_plain(random_weight("int4", *info.shape[::-1], seed=seed, **options)[0].T)

    infos = enumerate(tensor_infos(read_architecture(config)))
    files = {"config.json": json.dumps(config).encode()}
    write_checkpoint(folder, [(info.name, tensor(i, info)) for i, info in infos], files=files)
    return folder
