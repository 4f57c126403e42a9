import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jquant
from jquant.checkpoint import resumable
from jquant.checkpoint.mapped import are_equal, join_rows, mapped, row_unit, take_rows
from jquant.checkpoint.reader import Checkpoint
from jquant.formats.plain import PlainTensor
from jquant.models import conversion
from jquant.models.weights import chunked
from jquant.params.storage import to_tensor
from tests.reference import normal
from tests.tiny_models import save_tiny

SIZES = dict(intermediate_size=64, num_key_value_heads=4, vocab_size=64)
QUICK = {"rules": [{"match": "*", "scheme": "int4", "method": "minmax"}]}
pytestmark = pytest.mark.filterwarnings("ignore:Resuming from")


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(conversion, "SHARD_BYTES", 9000)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("float"), **SIZES)
    return folder


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "float")


def contents(folder):
    arrays = {}
    for name, tensor in Checkpoint(folder).items():
        parts = tensor.to_arrays() if isinstance(tensor, PlainTensor) else {"": tensor}
        arrays |= {(name, key): (part.dtype, part.tobytes()) for key, part in parts.items()}
    return arrays, json.loads((folder / "config.json").read_text())


def expected(source, config):
    jquant.load_model(source, config).save(folder := source.parent / "expected")
    return contents(folder)


def interrupt(source, out, config=QUICK):
    def stop(layer, *_):
        if "layers.1.mlp" in layer:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        conversion.convert(source, out, config, stop)
    return sorted((out.parent / f".{out.name}.unfinished").glob("*.safetensors"))


def edit(source, name, change):
    arrays = load_file(source / "model.safetensors")
    save_file(arrays | {name: change(arrays[name])}, source / "model.safetensors")


def test_it_writes_what_a_loaded_model_saves(source, tmp_path):
    rules = [{"match": "*.mlp.*", "scheme": "int4", "method": "minmax", "activations": "int8"}]
    config = {"rules": [*rules, {"match": "*.q_proj", "scheme": None}, *QUICK["rules"]]}
    config["kv_cache"] = "int8"
    conversion.convert(source, tmp_path / "out", config)
    assert contents(tmp_path / "out") == expected(source, config)
    assert "kv_cache" in contents(tmp_path / "out")[1]["quantization_config"]
    assert len(list((tmp_path / "out").glob("model-0000?-of-0000?.safetensors"))) > 3
    assert sorted(os.listdir(tmp_path)) == ["expected", "float", "out"]


@pytest.mark.parametrize(
    ("rule", "chunks_each"),
    [
        ({"scheme": "int4"}, 3),
        ({"scheme": "int8-asym", "method": "minmax", "double_quant": True}, 3),
        ({"scheme": "int4-g64-asym", "method": "deepspeed"}, 3),
        ({"scheme": "fp6-g768", "method": "deepspeed"}, 1),
        ({"scheme": "int8-tensor", "method": "minmax"}, 1),
        ({"scheme": "nvfp4", "method": "minmax"}, 1),
    ],
)
def test_chunks_get_the_codes_of_the_whole_matrix(rule, chunks_each, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_WEIGHTS", 2**15)
    sizes = SIZES | dict(vocab_size=1536, num_hidden_layers=1, tie_word_embeddings=True)
    save_tiny(source := tmp_path / "float", **sizes)
    config, seen = {"rules": [{"match": "*.embed_tokens", **rule}]}, []
    conversion.convert(source, tmp_path / "out", config, lambda name, *_: seen.append(name))
    assert seen.count("model.embed_tokens") == chunks_each
    assert contents(tmp_path / "out") == expected(source, config)


def test_rows_are_cut_and_joined_along_tiles():
    w = normal(64, 100)
    tensor = to_tensor("w", q := jquant.quantize(w, "int4-b32x24", method="minmax"))
    cuts = chunked.row_bounds(100, 1, row_unit(tensor))
    pieces = [take_rows(tensor, *rows) for rows in cuts]
    assert cuts == [(0, 48), (48, 96), (96, 100)]
    np.testing.assert_array_equal(pieces[2].parts["scale"].T, q.scale[:, 4:])
    joined = join_rows(iter(pieces), 100)
    assert all(np.array_equal(joined.parts[name], part) for name, part in tensor.parts.items())


def test_a_matrix_left_in_float_keeps_its_type(original, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "float")
    conversion.convert(tmp_path / "float", tmp_path / "out", {"bits": 6, "group_size": 64})
    table = Checkpoint(tmp_path / "out")["model.embed_tokens.weight"]
    assert table.dtype.name == "bfloat16"
    np.testing.assert_array_equal(table, model.model.embed_tokens.weight.detach().float())


KILLED = """
import os, signal, sys
from pathlib import Path
from jquant.checkpoint import safetensors_files
from jquant.models import conversion

def write_half(path, *args, write=safetensors_files.write_file):
    write(path, *args)
    if "layers.1.mlp.up_proj" in str(list(args[0])):
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

safetensors_files.write_file, conversion.SHARD_BYTES = write_half, 9000
conversion.convert(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
"""


def test_a_killed_run_leaves_the_old_checkpoint_and_resumes(source, tmp_path):
    conversion.convert(source, out := tmp_path / "out", {"bits": 6, "group_size": 64})
    (out / "notes.txt").write_text("mine")
    old = contents(out)
    killed = subprocess.run([sys.executable, "-c", KILLED, source, out, json.dumps(QUICK)])
    assert killed.returncode == -signal.SIGKILL
    assert contents(out) == old
    finished = {file.stat().st_ino for file in tmp_path.glob(".out.unfinished/*.safetensors")}
    assert len(finished) >= 3

    with pytest.warns(UserWarning, match="Resuming"):
        conversion.convert(source, out, QUICK)
    assert finished < {file.stat().st_ino for file in out.glob("*.safetensors")}
    assert contents(out) == expected(source, QUICK)
    assert (out / "notes.txt").read_text() == "mine"
    assert sorted(os.listdir(tmp_path)) == ["expected", "float", "out"]


def test_a_damaged_shard_is_written_again(source, tmp_path):
    cut, flipped, *_ = interrupt(source, tmp_path / "out")
    os.truncate(cut, 2000)
    data = bytearray(flipped.read_bytes())
    data[-1] ^= 1
    flipped.write_bytes(data)
    with pytest.warns(UserWarning, match="is damaged, so it is written again") as caught:
        conversion.convert(source, tmp_path / "out", QUICK)
    assert sum("is damaged" in str(warning.message) for warning in caught) == 2
    assert contents(tmp_path / "out") == expected(source, QUICK)


def test_shards_of_another_config_are_not_used(source, tmp_path):
    other = {"rules": [QUICK["rules"][0] | {"rounding": "stochastic"}]}
    assert interrupt(source, tmp_path / "out", other)
    with pytest.warns(UserWarning, match="Starting over"):
        conversion.convert(source, tmp_path / "out", QUICK)
    assert contents(tmp_path / "out") == expected(source, QUICK)


def test_shards_of_other_weights_are_not_used_even_with_the_same_size_and_date(source, tmp_path):
    edit(source, "model.embed_tokens.weight", np.negative)
    assert interrupt(source, tmp_path / "out")
    before = (source / "model.safetensors").stat()
    edit(source, "model.embed_tokens.weight", np.negative)
    os.utime(source / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.warns(UserWarning, match="Starting over"):
        conversion.convert(source, tmp_path / "out", QUICK)
    assert contents(tmp_path / "out") == expected(source, QUICK)


def test_a_source_that_changes_meanwhile_is_refused(source, tmp_path):
    def touch(*_):
        os.utime(source / "model.safetensors", (0, 0))

    with pytest.raises(ValueError, match="changed while it was being read"):
        conversion.convert(source, tmp_path / "out", QUICK, touch)
    assert os.listdir(tmp_path) == ["float"]


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda w: w * np.nan, "holds nan"), (lambda w: w[:32], r"shape \(32, 64\)")],
)
def test_a_bad_weight_is_named_and_leaves_nothing_behind(change, message, source, tmp_path):
    edit(source, "lm_head.weight", change)
    with pytest.raises(ValueError, match=f"lm_head.weight.*{message}"):
        conversion.convert(source, tmp_path / "out", QUICK)
    assert os.listdir(tmp_path) == ["float"]


def test_a_config_that_needs_data_is_refused_before_any_work(source, tmp_path):
    rule = {"match": "lm_head", "scheme": "int8", "activations": {"smooth": 0.5}}
    config = {"rules": [rule, *QUICK["rules"]]}
    with pytest.raises(ValueError, match=r"lm_head.*calibrate"):
        conversion.convert(source, tmp_path / "out", config, lambda *_: pytest.fail("It began."))


@pytest.mark.parametrize("change", [0, 1])
def test_a_tied_head_that_is_stored_too_is_compared_to_its_last_row(change, tmp_path):
    table = normal(1100, 2)
    head = np.concatenate([table[:-1], table[-1:] + change])
    save_file({"table": np.asarray(table), "head": head}, tmp_path / "model.safetensors")
    assert are_equal(mapped(Checkpoint(tmp_path)), "table", "head") == (not change)


def test_two_runs_cannot_share_a_destination(source, tmp_path):
    out = tmp_path / "out"
    with resumable.workplace(out, "job"), pytest.raises(OSError, match="Another process"):
        conversion.convert(source, out, QUICK)
