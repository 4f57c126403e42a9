import json
import zlib

import pytest
import safetensors.numpy

import jquant
from jquant.checkpoint import safetensors_files
from jquant.checkpoint.verify import verify
from tests.foreign_checkpoints import vector
from tests.reference import normal, random_weight
from tests.tiny_models import letter_tokenizer, save_tiny

QUICK = json.dumps({"rules": [{"match": "*", "scheme": "int8-channel", "method": "minmax"}]})


def flip(file, bit):
    with open(file, "r+b") as stream:
        stream.seek(bit // 8)
        (byte,) = stream.read(1)
        stream.seek(bit // 8)
        stream.write(bytes([byte ^ 1 << bit % 8]))


def test_any_one_bit_of_a_file_is_noticed(tmp_path):
    tree = {"w": random_weight("int4", 8, 2)[0], "step": 12, "b": normal(2)}
    jquant.save(file := tmp_path / "tree.safetensors", tree)
    assert verify(file).arrays == 5
    for bit in range(8 * file.stat().st_size):
        flip(file, bit)
        with pytest.raises((OSError, ValueError), match=file.name):
            verify(file)
        flip(file, bit)


def test_they_are_what_the_manual_says(tmp_path):
    jquant.save(tmp_path, {"b": normal(3)})
    with safetensors.safe_open(tmp_path / safetensors_files.SINGLE, "numpy") as file:
        metadata = file.metadata()
    assert json.loads(metadata.pop("jquant.checksums")) == {
        "metadata": {key: zlib.crc32(text.encode()) for key, text in metadata.items()},
        "tensors": {"b": zlib.crc32(normal(3).tobytes())},
    }
    config = (tmp_path / "config.json").read_bytes()
    assert json.loads(metadata["jquant"])["files"] == {"config.json": zlib.crc32(config)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("float"), num_hidden_layers=1)
    letter_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    "writer", ["quantize", "lm.save", "jquant", "flax", "transformers", "compressed-tensors"]
)
def test_every_writer_leaves_them(writer, source, run, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_files, "SHARD_BYTES", 20_000)
    monkeypatch.setattr("jquant.models.conversion.SHARD_BYTES", 20_000)
    if writer == "lm.save":
        jquant.load_model(source, QUICK).save(tmp_path)
    else:
        command = ["quantize"] if writer == "quantize" else ["convert", "--to", writer]
        assert run(*command, source, tmp_path, "--quant", QUICK)[0] == 0
    status, out, _ = run("inspect", tmp_path, "--verify")
    assert status == 0
    assert out.splitlines()[-1].startswith("The checksums match")

    files = sorted(tmp_path.glob("*.safetensors"))
    assert len(files) > 1
    if writer != "compressed-tensors":
        files.append(tmp_path / ("config.json" if writer == "flax" else "tokenizer.json"))
    for file in files:
        flip(file, bit := 8 * (file.stat().st_size - 20))
        status, out, err = run("inspect", tmp_path, "--verify")
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert f"{file} is damaged" in err or f"{file} was damaged" in err
        flip(file, bit)


def test_a_tensor_that_the_index_has_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_files, "SHARD_BYTES", 20)
    jquant.save(tmp_path, dict(a=normal(2), b=normal(2), c=normal(2)))
    index = json.loads((tmp_path / safetensors_files.INDEX).read_text())
    del index["weight_map"]["b"]
    (tmp_path / safetensors_files.INDEX).write_text(json.dumps(index))
    with pytest.raises(OSError, match="lacks the tensor 'b'"):
        verify(tmp_path)


@pytest.mark.parametrize("name", ["awq-gemm-g64", "gguf-k-mixed"])
def test_a_file_without_them_never_passes(name, run):
    status, _, err = run("inspect", vector(name), "--verify")
    assert status == 1
    assert "has no checksums" in err


@pytest.mark.parametrize("flags", [[], ["--verify"]])
def test_a_file_of_a_newer_format(flags, run, tmp_path):
    header = {"jquant": json.dumps({"format_version": 2, "novelty": 1})}
    safetensors.numpy.save_file({"w": normal(2)}, file := tmp_path / "new.safetensors", header)
    status, _, err = run("inspect", file, *flags)
    assert status == 1
    assert "format version 2, from a newer jquant; this one reads version 1. Upgrade" in err
