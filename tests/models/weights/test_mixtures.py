"""Experts from other libraries' files. The reference is transformers, on the decoded weights."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import jquant
from jquant.array import is_packed
from jquant.checkpoint.reader import Checkpoint
from jquant.models.calibration import mixed_precision
from tests.architectures.listed import fields_of
from tests.foreign_checkpoints import write_folder
from tests.reference import relative_error
from tests.tiny_models import IDS, logits, save_tiny
from tests.torch_bridge.test_experts import fp8, gptq, mxfp4_tensors

GPTQ = dict(quant_method="gptq", bits=4, group_size=32, sym=True, desc_act=True)


def tiny(folder, name, **changes):
    reference = save_tiny(folder, **fields_of(name) | dict(num_hidden_layers=1) | changes)
    return reference, load_file(folder / "model.safetensors")


def stacks(lm):
    (block,) = (each for each in lm.params["model"]["layers_0"].values() if "experts" in each)
    return [stack["kernel"] for stack in block["experts"].values()]


def awq(name, weight, random):
    def words(codes):
        mixed = codes.reshape(len(codes), 8, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (mixed << 4 * np.arange(8)).sum(-1).astype(np.uint32).view(np.int32)

    codes, zeros = random.integers(0, 16, (64, 64)), random.integers(6, 10, (2, 64))
    scales, layer = np.float16(random.uniform(0.01, 0.03, (2, 64))), name.removesuffix("weight")
    parts = dict(qweight=words(codes), qzeros=words(zeros), scales=scales)
    values = (codes - zeros.repeat(32, 0)) * np.float64(scales).repeat(32, 0)
    return {layer + part: array for part, array in parts.items()}, values.T


def compressed(name, weight, random):
    codes, scales = (
        random.integers(0, 16, (64, 64)),
        np.float32(random.uniform(0.01, 0.03, (64, 2))),
    )
    words = (codes.reshape(64, 8, 8) << 4 * np.arange(8)).sum(-1).astype(np.uint32).view(np.int32)
    parts = dict(_packed=words, _scale=scales, _shape=np.array([64, 64]))
    return {name + part: array for part, array in parts.items()}, (codes - 8) * scales.repeat(32, 1)


INT4 = dict(num_bits=4, type="int", symmetric=True, strategy="group", group_size=32)
COMPRESSED = dict(quant_method="compressed-tensors", format="pack-quantized")
COMPRESSED["config_groups"] = {"group_0": dict(targets=["Linear"], weights=INT4)}


def imported(tmp_path, name, write, settings, left=()):
    """A folder whose experts another library packed one by one, and the logits that it means."""
    (model, floats), random = tiny(tmp_path / "float", name), np.random.default_rng(0)
    tensors = dict(floats)
    for key in [key for key in floats if ".experts." in key and not key.endswith(left)]:
        parts, floats[key] = write(key, tensors.pop(key), random)
        tensors |= parts
    state = {key: torch.from_numpy(np.float32(values)) for key, values in floats.items()}
    want = logits(type(model).from_pretrained(None, config=model.config, state_dict=state))
    return write_folder(tmp_path / "foreign", tensors, settings, **model.config.to_dict()), want


@pytest.mark.parametrize(
    ("name", "write", "settings"),
    [
        ("mixtral", gptq, GPTQ),
        ("mixtral", fp8, dict(quant_method="fp8")),
        ("qwen3_moe", awq, dict(quant_method="awq", bits=4, group_size=32, version="gemm")),
        ("qwen3_moe", compressed, COMPRESSED),
    ],
)
def test_experts_that_were_packed_one_by_one_stay_packed(name, write, settings, tmp_path):
    folder, want = imported(tmp_path, name, write, settings)
    lm = jquant.load_model(folder, precision="exact")
    assert all(map(is_packed, stacks(lm)))
    assert relative_error(lm.logits(IDS), want) < 1e-5


def test_one_expert_in_float_makes_its_stack_float_with_a_warning(tmp_path):
    folder, want = imported(tmp_path, "mixtral", gptq, GPTQ, left=("2.w3.weight",))
    with pytest.warns(UserWarning, match="not all packed alike"):
        lm = jquant.load_model(folder, precision="exact")
    assert list(map(is_packed, stacks(lm))) == [False, True]
    assert relative_error(lm.logits(IDS), want) < 1e-5


def test_gpt_oss_keeps_its_mxfp4_codes_through_gguf_and_a_save(tmp_path, run):
    model, _ = tiny(tmp_path / "float", "gpt_oss")
    tensors, config = mxfp4_tensors(model), model.config.to_dict()
    folder = write_folder(tmp_path / "mxfp4", tensors, dict(quant_method="mxfp4"), **config)
    assert run("convert", folder, tmp_path / "a.gguf", "--to", "gguf")[0] == 0
    jquant.load_model(tmp_path / "a.gguf").save(tmp_path / "saved")
    name = "model.layers.0.mlp.experts.gate_up_proj"
    codes = Checkpoint(tmp_path / "saved")[name].parts["codes"]
    assert codes.tobytes() == tensors[f"{name}_blocks"].tobytes()
    for source in folder, tmp_path / "saved":
        lm = jquant.load_model(source, precision="exact")
        assert [stack.scheme.format for stack in stacks(lm)] == ["mxfp4"] * 2
        assert relative_error(lm.logits(IDS), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("1.w1.weight", "3 of gate_proj; 4 of up_proj"),
        ("3.w2.weight", r"\(3, 64, 64\), but config"),
    ],
)
def test_a_missing_expert_is_named(lost, message, tmp_path):
    _, tensors = tiny(tmp_path, "mixtral")
    save_file(
        {k: t for k, t in tensors.items() if not k.endswith(lost)}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match=message):
        jquant.load_model(tmp_path)


def test_a_rule_may_leave_the_router_in_float_but_not_pack_it(tmp_path):
    tiny(tmp_path, "mixtral")
    rules = [{"match": "*.gate", "scheme": None}, {"match": "*.down_proj", "scheme": "int8"}]
    assert list(map(is_packed, stacks(jquant.load_model(tmp_path, {"rules": rules})))) == [
        False,
        True,
    ]
    with pytest.raises(ValueError, match="matches no linear layer"):
        jquant.load_model(tmp_path, {"rules": [{"match": "*.gate", "scheme": "int8"}]})


def test_a_mixture_is_brought_to_a_size(tmp_path, run, monkeypatch):
    monkeypatch.setattr(mixed_precision, "LADDER", mixed_precision.LADDER[1::3])  # Each compiles.
    tiny(tmp_path / "float", "granitemoe", max_position_embeddings=32)
    out = run("quantize", tmp_path / "float", tmp_path / "out", "--bits-per-weight", 5, "--json")[1]
    totals = json.loads(out)
    assert 4.5 < 8 * totals["bytes"] / totals["weights"] <= 5
