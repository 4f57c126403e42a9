"""A load that overlaps a save gives the old model, the new one, or an error."""

import shutil
import threading

import numpy as np
import pytest
import transformers

import jquant
import torch_bridge
from jquant.checkpoint import hub, safetensors_files
from jquant.checkpoint.safetensors_files import Entry
from tests.tiny_models import save_tiny

CHANGED = "changed while it was being read"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, theta in ("old", 1e4), ("new", 1e2):
        save_tiny(root / name, num_hidden_layers=1, rope_theta=theta)
    return [jquant.load_model(root / name) for name in ("old", "new")]


def once_before(monkeypatch, owner, name, action):
    actions, usual = [action], getattr(owner, name)

    def hooked(*args, **kwargs):
        for action in (actions.pop(),) if actions else ():
            action()
        return usual(*args, **kwargs)

    monkeypatch.setattr(owner, name, hooked)


@pytest.mark.parametrize("load", [jquant.load, jquant.load_model, torch_bridge.load_model])
@pytest.mark.parametrize("moment", [(safetensors_files, "scan"), (Entry, "read")])
def test_a_save_during_a_load(load, moment, models, tmp_path, monkeypatch):
    models[0].save(tmp_path / "live")
    models[1].save(tmp_path / "other")
    once_before(monkeypatch, *moment, lambda: swap(tmp_path))
    with pytest.raises(ValueError, match=CHANGED):
        load(tmp_path / "live")


def test_a_save_during_from_pretrained(tmp_path, monkeypatch):
    save_tiny(tmp_path / "float", num_hidden_layers=1, intermediate_size=64, num_key_value_heads=4)
    config = {"rules": [{"match": "*.q_proj", "scheme": "int8", "method": "minmax"}]}
    for name in "live", "other":
        jquant.load_model(tmp_path / "float", config).save(tmp_path / name)
    once_before(monkeypatch, Entry, "read", lambda: swap(tmp_path))
    with pytest.raises(ValueError, match=CHANGED):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "live")


def swap(root):
    (root / "live").rename(root / "gone")
    (root / "other").rename(root / "live")


@pytest.mark.parametrize("target", ["jquant", "flax", "transformers", "compressed-tensors", "gguf"])
def test_a_conversion_of_a_mix_writes_nothing(target, models, tmp_path, monkeypatch, run):
    for name, lm in zip(("live", "other"), models, strict=True):
        lm.save(tmp_path / name)
    once_before(monkeypatch, Entry, "read", lambda: swap(tmp_path))
    code, _, message = run("convert", tmp_path / "live", tmp_path / "out", "--to", target)
    assert (code, CHANGED in message, (tmp_path / "out").exists()) == (1, True, False)


def test_a_config_of_one_model_never_meets_the_weights_of_another(models, tmp_path, monkeypatch):
    for name, lm in zip(("live", "other"), models, strict=True):
        lm.save(tmp_path / name)
    usual = hub.model_config
    monkeypatch.setattr(hub, "model_config", lambda source: (usual(source), swap(tmp_path))[0])
    with pytest.raises(ValueError, match=CHANGED):
        jquant.load_model(tmp_path / "live")


def test_a_file_that_is_overwritten_in_place(tmp_path, monkeypatch):
    old, new = tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    for value, file in enumerate((old, new)):
        jquant.save(file, np.full(3, value))
    once_before(monkeypatch, Entry, "read", lambda: shutil.copy2(new, old))
    with pytest.raises(ValueError, match=CHANGED):
        jquant.load(old)


@pytest.mark.parametrize("name", ["run", "run/1.safetensors"])
def test_other_files_may_change(name, tmp_path, monkeypatch):
    def go_on():
        (tmp_path / "run" / "log.txt").write_text("step 2")
        jquant.save(tmp_path / "run" / "2.safetensors", np.zeros(3))

    jquant.save(tmp_path / name, np.ones(3))
    go_on()
    once_before(monkeypatch, Entry, "read", go_on)
    assert jquant.load(tmp_path / name).tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_loads_that_race_with_saves(name, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_files, "SHARD_BYTES", 4000)

    def save(steps):
        for step in steps:
            jquant.save(tmp_path / name, [np.full(100, step) for _ in range(20)])

    save([0])
    (saver := threading.Thread(target=save, args=[range(1, 30)])).start()
    while saver.is_alive():
        try:
            steps = np.unique(jquant.load(tmp_path / name))
        except ValueError as error:
            steps = [None] * (CHANGED in str(error))
        assert len(steps) == 1
    assert np.unique(jquant.load(tmp_path / name)).tolist() == [29]
