import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import jquant
from jquant.checkpoint import safetensors_files
from jquant.checkpoint.reader import Checkpoint
from jquant.cli import main
from tests import reference

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = np.array([[5, 17, 3, 60, 41, 8, 22, 9, 33, 50, 12, 7]])


def vector(name):
    folders = [Path(__file__).with_name("vectors"), *filter(None, [os.getenv("JQUANT_VECTORS")])]
    for folder in folders:
        if (path := Path(folder) / "checkpoints" / name).exists():
            return path
    pytest.skip(f"{name} is not in the repository; set JQUANT_VECTORS to the full set of vectors")


def write_folder(folder, tensors, quantization_config, **config):
    folder.mkdir(exist_ok=True)
    config["quantization_config"] = quantization_config
    (folder / "config.json").write_text(json.dumps(config))
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    save_file(contiguous, folder / "model.safetensors")
    return folder


def altered(name, folder, *, without=(), **settings):
    """A copy of a vector, with other settings or without some tensors."""
    shutil.copytree(vector(name), folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    entries = safetensors_files.scan(folder)[0].items()
    tensors = {key: entry.read() for key, entry in entries if not key.endswith(without)}
    return write_folder(folder, tensors, config.pop("quantization_config") | settings, **config)


def read_all(path):
    return dict(Checkpoint(path))


def weight(path, name="layer.weight"):
    return reference.decode(Checkpoint(path)[name])


def exact_logits(path, quant=None):
    return np.asarray(jquant.load_model(path, quant, precision="exact").logits(IDS))


def run(capsys, *args):
    """The exit code of the command line, and what it printed."""
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, args)))
    printed = capsys.readouterr()
    return stop.value.code, printed.out + printed.err


def tiny_model(folder, model_type="llama", **changes):
    """Saves a transformers model whose every parameter is random, and returns it."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = dict(hidden_size=64, num_attention_heads=2, num_hidden_layers=1, vocab_size=64)
    if model_type != "gpt2":
        sizes |= dict(intermediate_size=96, num_key_value_heads=1, head_dim=32)
    ids = dict(bos_token_id=1, eos_token_id=2, pad_token_id=None, max_position_embeddings=64)
    config = transformers.AutoConfig.for_model(model_type, **sizes | ids | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if parameter.ndim == 1 and name.endswith("weight") else 0, 0.15)
    model.save_pretrained(folder)
    return model


def torch_logits(model):
    import torch

    with torch.no_grad():
        return model(torch.tensor(IDS)).logits.float().numpy()
