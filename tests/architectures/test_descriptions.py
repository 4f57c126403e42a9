"""A description is all that an architecture needs. tests/sharding checks the same on a mesh."""

import json

import gguf
import jax
import numpy as np
import pytest
import torch
import transformers

import jquant
from jquant.architectures.registry import FAMILIES, read_architecture
from jquant.architectures.tensors import has_bias, is_table, tensor_infos
from jquant.array.trees import offloaded_bytes
from tests.architectures import novel
from tests.reference import relative_error
from tests.tiny_models import IDS, logits, save_tiny

READ = [name for name, family in FAMILIES.items() if family.read]
QUICK = {"rules": [{"match": "*", "scheme": "int8", "method": "minmax"}]}


@pytest.mark.parametrize("model_type", READ)
@pytest.mark.parametrize("switches", [{}, {"attention_bias": True, "tie_word_embeddings": False}])
def test_the_tensors_are_those_of_transformers(model_type, switches):
    if model_type == "ministral":  # Its class has no default for this.
        switches = switches | {"head_dim": 128}
    if model_type in (
        "gpt2",
        "mistral",
        "ministral",
        "mixtral",
        "phi3",
    ):  # They have no such switch.
        switches = {key: on for key, on in switches.items() if key != "attention_bias"}
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=2, **switches)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    fields = json.loads(config.to_json_string())
    infos = tensor_infos(read_architecture(fields))
    assert {i.name: i.shape for i in infos} == {n: p.shape for n, p in model.named_parameters()}
    assert type(model).__name__ == FAMILIES[model_type].class_name
    for info in (info for info in infos if info.name.endswith(".weight")):
        layer = model.get_submodule(info.layer)
        assert is_table(info.layer) == isinstance(layer, torch.nn.Embedding)
        if info.kind in ("linear", "conv1d") and info.block is not None:
            assert has_bias(fields, info.layer) == (layer.bias is not None)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A Llama's folder, its twin's, and transformers' logits."""
    root = tmp_path_factory.mktemp("novel")
    model = save_tiny(root / "llama", intermediate_size=64, num_key_value_heads=4)
    return root / "llama", novel.from_llama(root / "llama", root / "novel"), logits(model)


@pytest.fixture(autouse=True)
def _registered(monkeypatch, tmp_path):
    novel.register(monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_new_description_loads_saves_and_offloads(folders, tmp_path):
    _, folder, expected = folders
    assert relative_error(jquant.load_model(folder).logits(IDS), expected) < 1e-5
    (lm := jquant.load_model(folder, QUICK)).save(tmp_path / "packed")
    zero = {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}
    offloaded = jquant.load_model(tmp_path / "packed", zero)
    assert offloaded_bytes(offloaded.params) > 0
    np.testing.assert_array_equal(offloaded.logits(IDS), lm.logits(IDS))


def test_a_new_description_calibrates_as_llama_does(folders):
    config = {"rules": [{"match": "*", "scheme": "int4"}]}
    windows = np.random.default_rng(0).integers(0, 96, (4, 32))
    llama, twin = (jquant.load_model(each, config, calibrate=windows) for each in folders[:2])
    by_name = {
        novel.renamed(jax.tree_util.keystr(path, simple=True, separator=".").replace("s_", "s.")): a
        for path, a in jax.tree.leaves_with_path(llama.params)
    }
    for path, leaf in jax.tree.leaves_with_path(twin.params):
        name = jax.tree_util.keystr(path, simple=True, separator=".").replace("stack_", "stack.")
        np.testing.assert_array_equal(leaf, by_name.pop(name))
    assert not by_name


def test_a_new_description_goes_through_gguf(run, tmp_path):
    model = save_tiny(tmp_path / "llama")
    folder, file = novel.from_llama(tmp_path / "llama", tmp_path / "novel"), tmp_path / "a.gguf"
    code, _, message = run("convert", folder, file, "--to", "gguf")
    assert code == 0, message
    names = {tensor.name for tensor in gguf.GGUFReader(file).tensors}
    assert {"token_embd.weight", "blk.1.attn_q.weight", "blk.0.ffn_down.weight"} < names
    assert relative_error(jquant.load_model(file).logits(IDS), logits(model)) < 1e-5
