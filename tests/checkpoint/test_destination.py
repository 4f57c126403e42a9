"""A save replaces what jquant wrote, and loses nothing else."""

import contextlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import jquant
from jquant.checkpoint import atomic, safetensors_files
from jquant.checkpoint.header import read_header
from jquant.checkpoint.verify import verify
from jquant.checkpoint.writer import write_checkpoint
from tests.test_golden import GOLDEN

TENSORS = [("a", np.ones(300)), ("b", np.zeros(300))]


def save_model(path, **files):
    files = {name.replace("__", "/") + ".json": text.encode() for name, text in files.items()}
    write_checkpoint(path, TENSORS, files={"config.json": b'{"model_type": "llama"}'} | files)


def contents(folder):
    files = filter(os.path.isfile, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_old_models_files_go_and_the_users_stay(out, tmp_path):
    save_model(out, quant_config="stale", tokenizer="old", pool__config="old", kept__config="old")
    mine = {"vocab.json": b"mine", "kept/notes": b"mine", "model-00001-of-00002.safetensors": b"x"}
    for name, content in mine.items():
        (out / name).write_bytes(content)
    save_model(out, tokenizer="new")
    save_model(tmp_path / "fresh", tokenizer="new")
    assert contents(out) == contents(tmp_path / "fresh") | mine
    assert not (out / "pool").exists()


@pytest.mark.parametrize("name", ["vocab.json", "pool", "model-00001-of-00002.safetensors"])
def test_a_users_file_in_the_way_stops_the_save(name, out, monkeypatch):
    save_model(out)
    (out / name).write_text("mine")
    before = contents(out)
    monkeypatch.setattr(safetensors_files, "SHARD_BYTES", 3000)
    with pytest.raises(FileExistsError, match=f"{name} is not part of the checkpoint"):
        save_model(out, vocab="theirs", pool__config="theirs")
    assert contents(out) == before


def test_the_files_that_the_first_flax_conversion_added_are_replaced(out):
    write_checkpoint(out, TENSORS)
    (out / "torch_config.json").write_text("old")
    with pytest.warns(UserWarning, match="is kept beside"):
        write_checkpoint(out, TENSORS, files={"torch_config.json": b"new", "README.md": b"card"})
    (out / "README.md").write_text("edited")
    assert verify(out).files == ["config.json", "torch_config.json"]


def test_an_equal_file_is_not_in_the_way(out):
    save_model(out)
    (out / "vocab.json").write_text("same")
    save_model(out, vocab="same")
    assert verify(out).files == ["config.json", "vocab.json"]


def test_an_edited_file_is_kept_aside(out):
    save_model(out, generation_config="first")
    for notice in pytest.warns(UserWarning, match="is kept beside"), contextlib.nullcontext():
        (out / "generation_config.json").write_text("edited")
        with notice:
            save_model(out, generation_config="second")
    found = sorted(file.read_text() for file in out.glob("generation_config.json*"))
    assert found == ["edited", "second"]


def test_a_folder_is_not_a_checkpoint_because_one_of_its_files_is(out):
    jquant.save(out / "model.safetensors", {"trained": np.ones(3)})
    before = contents(out)
    with pytest.raises(FileExistsError, match="a file of its own"):
        save_model(out)
    assert contents(out) == before


def test_float_shards_beside_our_file_stay(out):
    jquant.save(out / "model.safetensors", {"w": np.ones(3)})
    save_file({"w": np.zeros(3)}, out / (shard := "model-00001-of-00001.safetensors"))
    (out / safetensors_files.INDEX).write_text(json.dumps({"weight_map": {"w": shard}}))
    jquant.save(out, {"w": np.ones(4)})
    assert {shard, safetensors_files.INDEX} < contents(out).keys()


def test_a_checkpoint_that_lacks_a_shard_is_replaced(out, monkeypatch):
    monkeypatch.setattr(safetensors_files, "SHARD_BYTES", 3000)
    save_model(out, tokenizer="old")
    (out / "model-00001-of-00002.safetensors").unlink()
    monkeypatch.undo()
    save_model(out)
    assert sorted(contents(out)) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("in_one_step", [True, False])
def test_a_file_that_arrives_during_the_save_stays(in_one_step, out, monkeypatch):
    def exchange(draft, target, swap=atomic._exchange):
        (target / "log.txt").write_text("late")
        return in_one_step and swap(draft, target)

    save_model(out)
    monkeypatch.setattr(atomic, "_exchange", exchange)
    save_model(out)
    assert (out / "log.txt").read_text() == "late"


def test_pipes_and_links_stay_as_they_are(out):
    save_model(out)
    (out / "sub").mkdir()
    for folder in out, out / "sub":
        os.mkfifo(folder / "pipe")
        (folder / "loop").symlink_to("loop")
        (folder / "up").symlink_to("..")
    save_model(out)
    for folder in out, out / "sub":
        assert (folder / "pipe").is_fifo()
        assert [os.readlink(folder / name) for name in ("loop", "up")] == ["loop", ".."]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to(path.name)])
def test_a_pipe_or_a_loop_in_place_of_a_file_is_named(name, make, out, run):
    save_model(out, tokenizer="{}")
    (out / name).unlink()
    make(out / name)
    code, _, message = run("convert", out, out.parent / "other", "--to", "transformers")
    assert code == 1
    assert re.search(f"{name} is (not a regular file|a link that leads to no file)", message)


@pytest.mark.parametrize("tail", ["", "inner", "inner.safetensors"])
def test_a_loop_of_links_in_a_path_is_named(tail, out):
    out.symlink_to(out.name)
    for action in lambda path: jquant.save(path, {}), jquant.load, jquant.load_model:
        with pytest.raises(OSError, match="out is a link that leads back to itself"):
            action(out / tail)


def test_nested_files_are_verified_and_are_no_path_to_the_first_readers(out):
    save_model(out, pool__config="a")
    metadata = safetensors_files.scan(out)[1]
    assert list(json.loads(metadata["jquant"])["files"]) == ["config.json"]
    with pytest.raises(ValueError, match="not files of its own folder"):
        read_header(metadata | {"jquant.nested_files": '{"pool/../../x": 0}'})
    (out / "pool" / "config.json").write_text("b")
    with pytest.raises(OSError, match=r"pool/config\.json was damaged"):
        verify(out)


SAVE = """
import pathlib, sys
from jquant.checkpoint.reader import Checkpoint
from jquant.checkpoint.writer import write_checkpoint
files = sorted(pathlib.Path(sys.argv[2]).glob("weights/*"))
tensors = [(file.stem + "\\x7f\\n\\u00e9", Checkpoint(file)["w"]) for file in files]
write_checkpoint(sys.argv[1], tensors, files=dict.fromkeys({"a/b", "c", "d", "config.json"}, b"{}"))
"""


def test_the_same_tensors_give_the_same_bytes_in_any_process(tmp_path):
    for seed in "123":
        command = [sys.executable, "-c", SAVE, tmp_path / seed, GOLDEN]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert contents(tmp_path / "1") == contents(tmp_path / "2") == contents(tmp_path / "3")
    assert verify(tmp_path / "1").arrays > 50
