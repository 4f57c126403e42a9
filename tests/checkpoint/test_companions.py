"""A conversion takes along the files that are not the model's weights."""

import shutil
import subprocess
import sys

import pytest
import torch

import jquant
from jquant.checkpoint import hub
from jquant.checkpoint.verify import verify
from jquant.utils import limits
from tests.foreign_checkpoints import vector
from tests.tiny_models import save_tiny

KEPT = {
    "LICENSE": b"terms",
    "preprocessor_config.json": b"{}",
    "spiece.model": b"\0pieces",
    "modules.json": b'[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]',
    "1_Pooling/config.json": b'{"pooling_mode_cls_token": true}',
    "2_Dense/model.safetensors": b"dense",
}
QUIETLY_LEFT = [".git/HEAD", "tf_model.h5", "pytorch_model.bin.index.json", "quant_config.json"]
QUICK = '{"rules": [{"match": "*", "scheme": "int8", "method": "minmax"}]}'


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    save_tiny(folder, num_hidden_layers=1, intermediate_size=64, num_key_value_heads=4)
    return fill(folder, KEPT | dict.fromkeys(QUIETLY_LEFT, b""))


def check(out):
    assert {name: (out / name).read_bytes() for name in KEPT} == KEPT
    assert not any((out / name).exists() for name in QUIETLY_LEFT)


@pytest.mark.parametrize("target", ["jquant", "flax", "transformers", "compressed-tensors"])
def test_every_folder_that_convert_writes(target, source, tmp_path, run):
    quant = ["--quant", QUICK] if target == "compressed-tensors" else []
    code, _, message = run("convert", source, tmp_path / "out", "--to", target, *quant)
    assert (code, "Not copied" in message) == (0, False)
    check(tmp_path / "out")


def test_another_librarys_checkpoint(tmp_path, run):
    source = fill(shutil.copytree(vector("awq-gemm-g64"), tmp_path / "awq"), KEPT)
    assert run("convert", source, tmp_path / "out")[0] == 0
    check(tmp_path / "out")
    assert KEPT.keys() < set(verify(tmp_path / "out").files)


def test_convert_quantizes_a_known_architecture_without_torch(source, tmp_path, run):
    program = "import sys; sys.modules['torch'] = None; from jquant.cli import main; main()"
    command = [sys.executable, "-c", program, "convert", source, tmp_path / "a", "--quant", QUICK]
    subprocess.run(command, check=True, env={"XDG_CACHE_HOME": str(tmp_path)})
    check(tmp_path / "a")
    assert run("quantize", source, tmp_path / "b", "--quant", QUICK)[0] == 0
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"]
    assert weights[0] == weights[1]


def test_a_model_that_is_saved_in_its_own_place_keeps_them(source, tmp_path, run):
    out = tmp_path / "out"
    assert run("quantize", source, out, "--quant", QUICK)[0] == 0
    jquant.load_model(out).save(out)
    check(out)


def test_convert_keeps_the_types_and_does_without_a_value_head(tmp_path, run):
    sizes = dict(num_hidden_layers=1, intermediate_size=64, num_key_value_heads=4)
    model = save_tiny(source := tmp_path / "float", **sizes).bfloat16()
    for extra in {}, {"v_head.summary.weight": torch.ones(1, 64).bfloat16()}:
        model.save_pretrained(source, state_dict=model.state_dict() | extra)
        code, _, message = run("convert", source, tmp_path / "out", "--quant", QUICK)
        assert (code, "v_head" in message) == (0, bool(extra))
        assert {w.dtype.name for w in jquant.load(tmp_path / "out").values()} == {"bfloat16"}


def test_what_is_left_is_named(tmp_path, monkeypatch):
    left = ["checkpoint-500/config.json", "checkpoint-500/model.safetensors", "optimizer.pt"]
    left += ["adapter_config.json", "adapter_model.safetensors"]
    fill(tmp_path, {"README.md": b"card", "data.jsonl": bytes(20_000)} | dict.fromkeys(left, b""))
    (tmp_path / "self").symlink_to(".")
    monkeypatch.setattr(limits, "FILE_BYTES", 20_000)
    names = "adapter_config.json, adapter_model.safetensors, checkpoint-500/, data.jsonl, optim"
    with pytest.warns(UserWarning, match=f"Not copied from the source: {names}"):
        assert hub.other_files(tmp_path) == {"README.md": b"card"}


def test_a_lone_file_leaves_its_neighbours(source, tmp_path):
    fill(tmp_path, {"a.gguf": b"", "taxes.pdf": b""})
    assert hub.other_files(tmp_path / "a.gguf") == {}
    assert hub.other_files(source / "model.safetensors") == KEPT
