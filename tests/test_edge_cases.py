"""Inputs that break quantization libraries, through each framework's own `quantize_model`."""

import json
import shutil

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import jquant
import torch_bridge
from jquant.checkpoint import safetensors_files
from tests.foreign_checkpoints import vector, write_folder
from tests.reference import normal, relative_error
from tests.test_golden import GOLDEN
from torch_bridge.arrays import from_numpy, to_numpy


def in_linen(weights, config, kind):
    class Model(nn.Module):
        @nn.compact
        def __call__(self):
            return {name: read(name, *w.shape, w.dtype) for name, w in weights.items()}

    def read(name, rows, columns, dtype):
        if kind == "embedding":
            return nn.Embed(rows, columns, param_dtype=dtype, name=name)(jnp.arange(rows))
        return nn.Dense(columns, False, param_dtype=dtype, name=name)(jnp.eye(rows, dtype=dtype))

    leaf = "embedding" if kind == "embedding" else "kernel"
    variables = {"params": {name: {leaf: jnp.asarray(w)} for name, w in weights.items()}}
    module, variables = jquant.linen.quantize_model(Model(), variables, config)
    return module.apply(variables)


def in_nnx(weights, config, kind):
    def layer(w):
        options = dict(param_dtype=w.dtype, rngs=nnx.Rngs(0))
        if kind == "embedding":
            return nnx.Embed(*w.shape, embedding_init=lambda *_: jnp.asarray(w), **options)
        return nnx.Linear(*w.shape, use_bias=False, kernel_init=lambda *_: jnp.array(w), **options)

    model = jquant.nnx.quantize_model(nnx.Dict({n: layer(w) for n, w in weights.items()}), config)
    return {name: model[name](probe(w, kind)) for name, w in weights.items()}


def in_torch(weights, config, kind):
    def layer(w):
        if kind == "embedding":
            return torch.nn.Embedding.from_pretrained(from_numpy(w.copy()))
        linear = torch.nn.Linear(*w.shape, bias=False)
        linear.weight = torch.nn.Parameter(from_numpy(w.copy()).T)
        return linear

    model = torch.nn.ModuleDict({name: layer(w) for name, w in weights.items()})
    torch_bridge.quantize_model(model, config)
    return {name: to_numpy(model[name](from_numpy(probe(w, kind)))) for name, w in weights.items()}


def probe(w, kind):
    return np.arange(len(w)) if kind == "embedding" else np.eye(len(w), dtype=w.dtype)


@pytest.fixture(params=[in_linen, in_nnx, in_torch])
def quantized(request):
    """Gives the matrix that each layer applies, once it is quantized."""

    def quantized(config, kind="linear", **weights):
        applied = request.param(weights, config, kind)
        return [np.asarray(applied[name], np.float64) for name in weights]

    return quantized


def quick(scheme, match="*"):
    return {"rules": [{"match": match, "scheme": scheme, "method": "minmax"}]}


def test_odd_widths_are_quantized_and_never_skipped(quantized):
    weights = dict(wide=normal(288, 288), one_input=normal(1, 9), one_output=normal(70, 1))
    for got, w in zip(quantized(quick("int8-g256"), **weights), weights.values(), strict=True):
        assert 1e-5 < relative_error(got, w) < 0.01


def test_padding_stays_out_of_a_partial_group(quantized):
    w = np.random.default_rng(0).uniform(5, 6, (33, 7)).astype(np.float32)
    assert 0 < np.abs(quantized(quick("int4-g64-asym"), w=w)[0] - w).max() < 1 / 15


def test_zero_constant_and_tiny_rows_of_a_table(quantized):
    table = normal(16, 64)
    table[:5] *= np.float32([0, 0, 1e-6, 1e-30, 1e-40])[:, None]
    table[1] = 3
    (got,) = quantized(quick("int4"), "embedding", table=table)
    assert not got[0].any()
    np.testing.assert_allclose(got[1], 3, rtol=2**-8)
    assert 0.01 < relative_error(got[2], table[2]) < 0.15
    assert 0.01 < relative_error(got[3], table[3]) < 0.15
    assert np.abs(got[4]).max() < 1e-38


@pytest.mark.parametrize(("dtype", "peak"), [(jnp.float16, 60000), (jnp.bfloat16, 1e30)])
def test_huge_weights_stay_finite(quantized, dtype, peak):
    w = (np.random.default_rng(0).uniform(-1, 1, (33, 7)) * peak).astype(dtype)
    assert 0.01 < relative_error(quantized(quick("int4-g64-asym"), w=w)[0], w) < 0.15


def test_each_part_of_a_fused_projection_keeps_its_own_error(quantized):
    w = normal(288, 288) * np.float32([100, 1, 0.01]).repeat(96)
    (got,) = quantized(quick("int8-g256"), qkv=w)
    assert max(map(relative_error, np.split(got, 3, 1), np.split(w, 3, 1))) < 0.01


def test_a_bad_value_and_a_rule_for_nothing_are_named(quantized):
    w = normal(33, 7)
    with pytest.raises(ValueError, match="Did you mean 'gate_proj'"):
        quantized(quick("int4-g64-asym", "gate_prj"), gate_proj=w)
    w[3, 5] = np.inf
    with pytest.raises(ValueError, match=r"gate_proj.*inf"):
        quantized(quick("int4-g64-asym"), gate_proj=w)


def test_a_config_as_people_save_it_takes_only_the_layer_that_it_names(quantized, tmp_path):
    rule = {
        "Match": "gate ",
        "scheme": "INT4-g64-ASYM",
        "method": "MinMax",
        "double_quant": "false",
    }
    (path := tmp_path / "rules.json").write_text(
        json.dumps({"rules": [rule]}, indent=2), "utf-16", newline="\r\n"
    )
    w = normal(33, 7)
    gate, gate_proj = quantized(path, gate=w, gate_proj=w)
    np.testing.assert_array_equal(gate, quantized(quick("int4-g64-asym"), w=w)[0])
    assert relative_error(gate_proj, w) < 1e-6 < relative_error(gate, w)


@pytest.mark.parametrize("four", ["4", 4.0, " 4 "])
def test_numbers_and_truths_in_quotes(four):
    def config(bits, symmetric):
        settings = dict(num_bits=bits, group_size=bits, group_dim=1, symmetric=symmetric)
        fields = {"weight_quantization": {"quantized_initialization": settings}}
        return jquant.QuantConfig.from_dict(fields).scheme_for("a")

    assert config(four, "true") == config(4, True) != config(four, "False")
    assert jquant.QuantConfig.from_dict({"bits": four}).scheme_for("a").format == "fp4"


@pytest.mark.parametrize("load", [jquant.load, jquant.load_model, torch_bridge.load_model])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "is truncated"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "is a Git"),
        (lambda file: file.unlink(), "does not exist"),
    ],
)
def test_half_a_checkpoint(load, damage, cause, tmp_path):
    shutil.copytree(GOLDEN / "model", tmp_path, dirs_exist_ok=True)
    damage(file := tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(OSError, match=f"{file.name} {cause}"):
        load(tmp_path)


def test_both_gptq_conventions_give_the_same_weights_in_both_frameworks(tmp_path):
    source = vector("gptq-2bit-asym")
    config = json.loads((source / "config.json").read_text())
    settings = config.pop("quantization_config")
    arrays = {name: entry.read() for name, entry in safetensors_files.scan(source)[0].items()}
    for layout, zeros in ("gptq", -0x55555555), ("gptq_v2", 0):  # Both mean a zero point of 0.
        arrays |= {k: np.full_like(v, zeros) for k, v in arrays.items() if k.endswith("qzeros")}
        fields = settings | {"checkpoint_format": layout, "format": layout}
        write_folder(tmp_path / layout, arrays, fields, **config)
    name = "model.layers.0.mlp.up_proj"
    words, scales = arrays[f"{name}.qweight"], np.float32(arrays[f"{name}.scales"])
    codes = (words[:, None] >> np.arange(0, 32, 2)[:, None] & 3).reshape(-1, words.shape[1])
    want = (codes * scales[arrays[f"{name}.g_idx"]]).T
    for folder in tmp_path.iterdir():
        np.testing.assert_allclose(jquant.dequantize(jquant.load(folder)[f"{name}.weight"]), want)
        layer = torch_bridge.load_model(folder, precision="exact").get_submodule(name)
        np.testing.assert_allclose(layer(torch.eye(want.shape[1])).detach().T, want, atol=1e-7)
