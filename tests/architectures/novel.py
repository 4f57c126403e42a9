"""An architecture that computes what Llama does, and shares none of its layers' names."""

import json

import safetensors.numpy

from jquant.architectures import llama, registry

NAMES = {
    "model": "net",
    "layers": "stack",
    "embed_tokens": "words",
    "norm": "last",
    "self_attn": "mixer",
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "mlp": "ffn",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "input_layernorm": "first",
    "post_attention_layernorm": "second",
}


def renamed(name):
    return ".".join(NAMES.get(word, word) for word in name.split("."))


NOVEL = llama.relative(
    "novel",
    "NovelForCausalLM",
    read=llama.read,
    body="net",
    blocks="stack",
    ends={role: renamed(name) for role, name in llama.LLAMA.ends.items()},
    block={role: renamed(name) for role, name in llama.LLAMA.block.items()},
    fused={},
)


def register(monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "novel", NOVEL)


def from_llama(source, folder):
    """A float Llama's folder, as this architecture would have saved it."""
    folder.mkdir()
    tensors = safetensors.numpy.load_file(source / "model.safetensors")
    tensors = {renamed(name): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "novel", "architectures": [NOVEL.class_name]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
