"""What `load_model` says of tensors and architectures that it has no use for."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import jquant
import torch_bridge
from jquant.array import to_plain
from jquant.checkpoint.writer import write_checkpoint
from tests.checkpoint.test_gguf import write
from tests.reference import relative_error
from tests.tiny_models import IDS, logits, save_tiny


def with_extra(folder, name, **config):
    model, file = save_tiny(folder, num_hidden_layers=1), folder / "model.safetensors"
    save_file(load_file(file) | ({name: np.ones(64, np.float32)} if name else {}), file)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return logits(model)


@pytest.mark.parametrize("load", [jquant.load_model, torch_bridge.load_model])
@pytest.mark.parametrize("name", ["self_attn.q_proj.bias", "mlp.act_fn.scales"])
def test_a_stray_tensor_of_a_layer_that_runs_is_refused(load, name, tmp_path):
    with_extra(tmp_path, f"model.layers.0.{name}")
    with pytest.raises(ValueError, match=f"{name}', for which config.json leaves no place"):
        load(tmp_path)


def test_another_tasks_head_is_left_out_with_a_warning(tmp_path):
    expected = with_extra(tmp_path, "v_head.summary.weight")
    with pytest.warns(UserWarning, match="leaves them out: v_head.summary.weight"):
        assert relative_error(logits(torch_bridge.load_model(tmp_path)), expected) < 1e-6


@pytest.mark.filterwarnings("error")
def test_the_first_llamas_load_without_a_word(tmp_path):
    buffer = "model.layers.0.self_attn.rotary_emb.inv_freq"
    expected = with_extra(tmp_path, buffer, architectures=["LLaMAForCausalLM"])
    assert relative_error(logits(torch_bridge.load_model(tmp_path)), expected) < 1e-6


def test_a_packed_head_that_the_config_ties_is_not_dropped_in_silence(tmp_path):
    model = save_tiny(tmp_path / "float", num_hidden_layers=1, tie_word_embeddings=True)
    tensors = load_file(tmp_path / "float" / "model.safetensors")
    table, config = tensors["model.embed_tokens.weight"], model.config.to_dict()
    config["quantization_config"] = {"quant_method": "jquant", "format_version": 1}
    for name, head in ("same", table), ("other", table[::-1]):
        packed = {"lm_head.weight": to_plain(jquant.quantize(head, "int4", axis=-1))}
        files = {"config.json": json.dumps(config).encode()}
        write_checkpoint(tmp_path / name, (tensors | packed).items(), files=files)
    with pytest.warns(UserWarning, match="lm_head.weight is passed over"):
        assert (
            relative_error(jquant.load_model(tmp_path / "same").logits(IDS), logits(model)) < 1e-5
        )
    with pytest.raises(ValueError, match="holds different values"):
        jquant.load_model(tmp_path / "other")


@pytest.mark.parametrize(
    "config",
    [dict(model_type="qwen"), dict(architectures=["OwnForCausalLM"], auto_map={"a": "own.Own"})],
)
def test_an_architecture_that_transformers_lacks(config, tmp_path):
    with_extra(tmp_path, None, **config)
    with pytest.raises(ValueError, match=r"is not supported: [^?]*torch_bridge\.quantize_model"):
        torch_bridge.load_model(tmp_path)


def test_a_gguf_file_gives_no_model_of_default_sizes(tmp_path):
    file = write(tmp_path / "m.gguf", "falcon", {"token_embd.weight": np.ones((4, 32), "f4")})
    with pytest.raises(ValueError, match=r"'falcon' is not supported: .*Hugging Face folder"):
        torch_bridge.load_model(file)


def test_the_layers_work_beside_transformers_4(tmp_path):
    (tmp_path / "transformers.py").write_text('__version__ = "4.57.6"')
    program = """
import torch, torch_bridge
layer, x = torch.load("layer.pt", weights_only=False)
print(layer(x).sum().item())
torch_bridge.load_model
"""
    layer = torch_bridge.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 8)), "int8")
    torch.save((layer, x := torch.ones(1, 64)), tmp_path / "layer.pt")
    options = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True)
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, **options)
    assert float(run.stdout) == layer(x).sum().item()
    assert "need transformers 5.9 or newer, but 4.57.6 is installed" in run.stderr
