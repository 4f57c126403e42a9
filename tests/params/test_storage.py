import json
import subprocess
import sys

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jquant
from jquant.checkpoint import atomic, safetensors_files
from tests.reference import NATIVE, VARIANTS, normal, random_weight


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def small_tree(seed=0):
    return {"layer": {"kernel": random_weight("int4", 64, 16, seed=seed)[0], "bias": normal(16)}}


@pytest.fixture
def saved(tmp_path):
    jquant.save(tmp_path / "model", small_tree())
    return tmp_path / "model"


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_every_weight_and_container_comes_back_bit_for_bit(name, tmp_path):
    tree = {
        "formats": {name: random_weight(name, 70, 21)[0] for name in NATIVE},
        "variants": [random_weight(scheme, 2, 70, 21, **parts)[0].T for scheme, parts in VARIANTS],
        "one group a channel": jquant.quantize(normal(64, 64).astype(jnp.bfloat16), "int4-g64"),
        "others": ({0: normal(3, 4).T, 1: np.arange(3)}, None, {}, 7, np.float32(2), jnp.zeros(0)),
        "a.dotted.key": jnp.ones(2, jnp.bfloat16),
    }
    jquant.save(tmp_path / name, tree)
    assert_same(jquant.load(tmp_path / name), tree)
    assert (tmp_path / name).is_dir() == (name == "folder")


def test_a_random_key_comes_back(tmp_path):
    jquant.save(tmp_path / "key", {"rng": jax.random.key(3)})
    assert jquant.load(tmp_path / "key")["rng"] == jax.random.key(3)


def test_a_tied_weight_is_stored_and_loaded_once(tmp_path):
    table = random_weight("int8", 64, 256)[0].T
    jquant.save(tmp_path / "tied", {"embed": table, "head": table})
    assert (tmp_path / "tied" / safetensors_files.SINGLE).stat().st_size < 1.1 * table.nbytes
    loaded = jquant.load(tmp_path / "tied")
    assert loaded["embed"] is loaded["head"]


def test_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_files, "SHARD_BYTES", 1000)
    tree, folder = [small_tree(seed) for seed in range(3)], tmp_path / "model"
    jquant.save(folder, tree)
    assert_same(jquant.load(folder), tree)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(OSError, match=r"00002-of-00003.safetensors does not exist"):
        jquant.load(folder)
    (folder / safetensors_files.INDEX).write_text(
        json.dumps({"weight_map": {"a": "../x.safetensors"}})
    )
    with pytest.raises(ValueError, match="outside its folder"):
        jquant.load(folder)
    jquant.save(folder, tree[0])
    assert sorted(file.name for file in folder.iterdir()) == [
        "config.json",
        safetensors_files.SINGLE,
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: (2**60).to_bytes(8, "little") + data[8:], "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
    ],
)
def test_half_a_file(saved, damage, message):
    file = saved / safetensors_files.SINGLE
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(OSError, match=f"model.safetensors is .*{message}"):
        jquant.load(saved)


def edit_spec(**changes):
    def edit(tensors):
        spec = json.loads(tensors["layer.kernel.spec"].tobytes()) | changes
        tensors["layer.kernel.spec"] = np.frombuffer(json.dumps(spec).encode(), np.uint8)

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("layer.kernel.scale"), "'layer.kernel'.*'scale' is missing"),
        (lambda t: t.pop("layer.kernel.spec"), "'layer.kernel'.*'spec' is missing"),
        (lambda t: t.pop("layer.bias"), "lacks the tensor 'layer.bias'"),
        (lambda t: t.update({"layer.kernel.bonus": normal(1)}), "Unknown part 'bonus'"),
        (edit_spec(sparsity=2), "exactly the fields"),
        (edit_spec(shape=[16, 2**40]), "needs"),
        (edit_spec(shape=[16, -64]), "positive sizes"),
        (edit_spec(scheme="int8"), "'codes' is uint8"),
        (edit_spec(scheme="int4-asym"), "'offset' is missing"),
    ],
)
def test_tensors_that_contradict_their_spec(saved, edit, message):
    file = saved / safetensors_files.SINGLE
    with safetensors.safe_open(file, "numpy") as opened:
        metadata, tensors = opened.metadata(), opened.get_tensors()
    edit(tensors)
    safetensors.numpy.save_file(tensors, file, metadata)
    with pytest.raises(ValueError, match=message):
        jquant.load(saved)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "Upgrade"), ({"bits": 4}, "'bits'")]
)
def test_a_newer_format_is_refused(saved, change, message):
    config = json.loads((saved / "config.json").read_text())
    config["quantization_config"] |= change
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        jquant.load(saved)


@pytest.mark.parametrize("in_one_step", [True, False])
def test_saving_again_keeps_the_users_files(saved, in_one_step, monkeypatch):
    if not in_one_step:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    (saved / "notes.txt").write_text("mine")
    jquant.save(saved, small_tree(seed=1))
    assert_same(jquant.load(saved), small_tree(seed=1))
    assert (saved / "notes.txt").read_text() == "mine"
    assert list(saved.parent.iterdir()) == [saved]


def test_an_unrelated_folder_is_left_alone(tmp_path):
    safetensors.numpy.save_file({"w": normal(2)}, tmp_path / safetensors_files.SINGLE)
    with pytest.raises(OSError, match="not a jquant checkpoint"):
        jquant.save(tmp_path, small_tree())
    assert list(jquant.load(tmp_path)) == ["w"]


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))", 1),
        ("os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)", -9),
    ],
    ids=["full disk", "killed"],
)
def test_an_interrupted_save_leaves_the_old_checkpoint(saved, fault, status):
    code = f"""
import os, resource, signal, numpy
from jquant.checkpoint.writer import write_checkpoint
{fault}
write_checkpoint({str(saved)!r}, [("w", numpy.ones(10_000))])
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == status
    assert status < 0 or "OSError: Cannot write" in result.stderr
    assert_same(jquant.load(saved), small_tree())


def test_names_that_collide_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'a.b'"):
        jquant.save(tmp_path / "model", {"a.b": normal(2), "a": {"b": normal(3)}})
    assert not list(tmp_path.iterdir())


def test_a_tree_never_replaces_a_tokenizer_or_a_users_config(saved, tmp_path):
    (saved / "tokenizer.json").write_text("{}")
    jquant.save(saved, small_tree(seed=1))
    assert (saved / "tokenizer.json").exists()
    config = json.loads((saved / "config.json").read_text()) | {"model_type": "llama"}
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(OSError, match="describes a model"):
        jquant.save(saved, small_tree())
    jquant.save(tmp_path / "run" / "best.safetensors", small_tree())
    with pytest.raises(OSError, match="not a jquant checkpoint"):
        jquant.save(tmp_path / "run", small_tree())


def test_a_home_path_and_a_class_with_a_field_named_value(tmp_path, monkeypatch):
    @flax.struct.dataclass
    class Pair:
        key: np.ndarray
        value: np.ndarray

    monkeypatch.setenv("HOME", str(tmp_path))
    jquant.save("~/pair", pair := Pair(normal(2), normal(3)))
    assert_same(jquant.load(tmp_path / "pair", like=pair), pair)


def test_a_tensor_that_the_index_leaves_out_is_loaded(tmp_path):
    arrays = {"a": np.ones(2, np.float32), "b": np.zeros(2, np.float32)}
    safetensors.numpy.save_file(arrays, tmp_path / "part.safetensors")
    (tmp_path / safetensors_files.INDEX).write_text('{"weight_map": {"a": "part.safetensors"}}')
    assert_same(jquant.load(tmp_path), arrays)


def test_static_scales_that_a_tree_cannot_hold_are_named(saved):
    config = json.loads((saved / "config.json").read_text())
    note = {"rounding": "int8 per tensor, static", "input_scale": [1]}
    config["quantization_config"]["activations"] = {"layer": note}
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="static scales for activations, as for 'layer'"):
        jquant.load(saved)
