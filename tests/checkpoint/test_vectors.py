"""Checkpoints from the real writers, against their own dequantizers and transformers' logits."""

import json
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import jquant
from jquant.checkpoint import safetensors_files
from jquant.checkpoint.gguf.blocks import BLOCK_TYPES
from jquant.checkpoint.reader import Checkpoint
from jquant.interop.gguf.encode import encode
from tests import reference
from tests.foreign_checkpoints import altered, run, vector

MODELS = """
    awq-gemm-g64 bnb-fp4 bnb-int8 bnb-nf4-dq ct-fp8-dynamic ct-mxfp4 ct-nvfp4 ct-w4a16
    ct-w4a16-actorder-group ct-w4a16-asym ct-w8a8-int fp8-block128 gguf-k-mixed gguf-q4_0
    gguf-q4_k_m gguf-q8_0 gptq-2bit-asym gptq-3bit gptq-4bit-g64 gptq-legacy-4bit-descact
    gptq-legacy-8bit-perchannel gptq-v2-4bit-asym
""".split()  # noqa: SIM905
# Their writers round the decoded weights to bfloat16.
ROUNDED = {"ct-nvfp4", "ct-w4a16-actorder-group"}
K_PROJ = "model.layers.0.self_attn.k_proj.weight"


@pytest.mark.parametrize("name", MODELS)
def test_weight_and_logits(name):
    expected = load_file(vector(name) / "expected.safetensors")
    weight = jquant.dequantize(jquant.load(vector(name))[K_PROJ])
    np.testing.assert_allclose(weight, expected["weight"], 2**-8 if name in ROUNDED else 2**-22)

    lm = jquant.load_model(vector(name), precision="exact", implementation="cpu")
    if name in ROUNDED:
        lm.params = _rounded_as_upstream(lm.params)
    logits = lm.logits(expected["input_ids"])
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=2e-5)


def _rounded_as_upstream(params):
    def decode(leaf):
        packed = isinstance(leaf, jquant.QuantArray)
        return jquant.dequantize(leaf, ml_dtypes.bfloat16).astype(np.float32) if packed else leaf

    return jax.tree.map(decode, params, is_leaf=lambda leaf: isinstance(leaf, jquant.QuantArray))


def test_gpt_oss_experts_are_out_by_in():
    folder = vector("gptoss-mxfp4")
    experts = jquant.load(folder)["model.layers.0.mlp.experts.down_proj"]
    expected = load_file(folder / "expected.safetensors")["weight"]
    np.testing.assert_array_equal(jquant.dequantize(experts), expected.swapaxes(1, 2))


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("gguf")])
def test_names_are_the_float_models_and_size_is_the_files(name):
    tensors = Checkpoint(vector(name))
    layer = ["input_layernorm", "post_attention_layernorm"]
    layer += [f"self_attn.{part}_proj" for part in "qkvo"]
    layer += [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    names = ["lm_head", "model.norm", "model.embed_tokens", *(f"model.layers.0.{n}" for n in layer)]
    assert set(tensors) == {f"{name}.weight" for name in names}

    entries = safetensors_files.scan(next(vector(name).glob("*model*.safetensors")))[0]
    on_disk = sum(entry.read().nbytes for key, entry in entries.items() if "k_proj" in key)
    assert tensors[K_PROJ].nbytes <= 1.1 * on_disk


@pytest.mark.parametrize("type_id", BLOCK_TYPES, ids=[kind.name for kind in BLOCK_TYPES.values()])
def test_gguf_blocks_read_and_write_as_ggmls(type_id):
    import gguf

    kind, blocks = BLOCK_TYPES[type_id], load_file(vector("gguf_blocks.safetensors"))
    assert gguf.GGMLQuantizationType(type_id).name == kind.name
    data = blocks[f"{kind.name}.bytes"].reshape(2, -1)
    tensor = kind.read(data.reshape(2, -1, kind.size))
    decoded = reference.decode(tensor).astype(np.float32)
    np.testing.assert_array_equal(decoded, blocks[f"{kind.name}.values"])
    # Q2_K's 4-bit scales and minimums take a byte each.
    assert tensor.nbytes <= (1.2 if kind.name == "Q2_K" else 1.04) * data.nbytes
    assert encode(tensor)[0] == type_id
    np.testing.assert_array_equal(encode(tensor)[1], data)


@pytest.mark.parametrize("name", ["gguf-k-mixed", "gptq-legacy-4bit-descact", "gptoss-mxfp4"])
@pytest.mark.parametrize("way", ["save", "convert"])
def test_imports_save_natively(name, way, tmp_path, capsys):
    if way == "save":
        jquant.save(tmp_path, jquant.load(vector(name)))
    else:
        assert run(capsys, "convert", vector(name), tmp_path)[0] == 0
    source, saved = Checkpoint(vector(name)), Checkpoint(tmp_path)
    assert set(saved) == set(source)
    for key, tensor in source.items():
        np.testing.assert_equal(
            getattr(saved[key], "parts", saved[key]), getattr(tensor, "parts", tensor)
        )


@pytest.mark.parametrize("name", ["gguf-k-mixed", "gptq-legacy-4bit-descact"])
def test_imports_cross_the_torch_bridge(name):
    torch = pytest.importorskip("torch")
    import torch_bridge

    expected = load_file(vector(name) / "expected.safetensors")
    back = torch_bridge.to_jax(torch_bridge.to_torch(jquant.load(vector(name))))
    np.testing.assert_array_equal(jquant.dequantize(back[K_PROJ]), expected["weight"])
    model = torch_bridge.load_model(vector(name), dtype=torch.float32, precision="exact")
    logits = model(torch.tensor(expected["input_ids"]).long()).logits.detach()
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=5e-5)


def test_rules_for_activations_are_shown_and_saved(tmp_path, capsys):
    config = json.loads((vector("ct-w4a16-asym") / "config.json").read_text())
    groups = config["quantization_config"]["config_groups"]
    groups["group_0"]["input_activations"] = dict(num_bits=8, strategy="token", dynamic=True)
    source = altered("ct-w4a16-asym", tmp_path / "source", config_groups=groups)
    jquant.load_model(source).save(tmp_path / "native")
    for folder in source, tmp_path / "native":
        assert (
            "7 layers ask for activations in int8 per token, dynamic"
            in run(capsys, "inspect", folder)[1]
        )
    assert json.loads(run(capsys, "inspect", source, "--json")[1])["format"] == "compressed-tensors"
    assert "activations" not in run(capsys, "inspect", vector("ct-w4a16-asym"))[1]


def test_converting_needs_numpy_only(tmp_path):
    paths = [str(vector(name)) for name in ("gguf-k-mixed", "ct-w4a16-asym", "bnb-nf4-dq")]
    program = f"""
import sys
from jquant.cli import commands
for path in {paths}:
    commands(["convert", path, {str(tmp_path)!r}], standalone_mode=False)
print(sorted({{"jax", "torch", "gguf", "compressed_tensors"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("[]\n")
