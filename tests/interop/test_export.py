"""Exports, read by the programs that they are for."""

import ctypes
import re

import numpy as np
import pytest

import jquant
from jquant.architectures.registry import read_architecture
from jquant.array import to_plain
from jquant.checkpoint.reader import Checkpoint
from jquant.interop import compressed_tensors as compressed
from jquant.interop.gguf.encode import encode
from jquant.interop.gguf.metadata import from_config
from tests import foreign_checkpoints as foreign
from tests import reference
from tests.foreign_checkpoints import IDS, exact_logits, run, tiny_model, vector

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot load a packed embedding")
NO_LLAMA_CPP = "llama-cpp-python takes minutes to build"


def convert(capsys, source, out, target, *more):
    code, printed = run(capsys, "convert", source, out, "--to", target, *more)
    assert code == 0, printed
    return out


def random_tensor(scheme, inputs=128, **grids):
    q, value = reference.random_weight(scheme, inputs, 6, **grids)
    return to_plain(q.T), value.T


@pytest.mark.parametrize(
    ("scheme", "kind"),
    [
        *[(scheme, "Q4_0") for scheme in ("int4", "int4-g128", "int3-channel", "int2-b64x4")],
        *[("int4-g64-asym", "Q4_1"), ("int3-asym", "Q4_1"), ("int5", "Q5_0")],
        *[("int5-asym", "Q5_1"), ("int6", "Q8_0"), ("int8-tensor", "Q8_0")],
        *[("iq4", "IQ4_NL"), ("mxfp4", "MXFP4")],
    ],
)
def test_gguf_holds_the_same_values(scheme, kind):
    tensor, value = random_tensor(scheme)
    type_id, data = encode(tensor)
    assert type_id == gguf.GGMLQuantizationType[kind]
    decoded = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    np.testing.assert_array_equal(decoded, value.astype(np.float32))


def to_compressed(tensor, folder):
    compressed.write(folder, {"layer.weight": tensor}, {"config.json": b"{}"})


@pytest.mark.parametrize(
    ("export", "scheme", "options", "nearest"),
    [
        ("gguf", "nf4", {}, "iq4-g32"),
        ("gguf", "nvfp4", {}, "mxfp4-g32"),
        ("gguf", "fp8", {}, "int8-g32"),
        ("gguf", "int4-g16", {}, "int4-g32"),
        ("gguf", "int8-asym", {}, "int8-g32"),
        ("gguf", "int4", dict(order=True), "int4-g32"),
        ("gguf", "int8", dict(scale=np.float32), "int8-g32"),
        ("gguf", "int4-asym", dict(scale=np.float16, zero=np.uint8), "int4-g32-asym"),
        ("compressed", "nf4-g64", {}, "int4-g64-sym"),
        ("compressed", "int4-asym", {}, "int4-g32-sym"),
        ("compressed", "int4-g128", dict(inputs=96), "int4-g32-sym"),
        ("compressed", "int4", dict(order=True), "int4-g32-sym"),
        ("compressed", "fp4", {}, "nvfp4-g16-sym"),
        ("compressed", "mxfp4-g64", {}, "mxfp4-g32-sym"),
    ],
)
def test_refusal_names_a_scheme_that_works(export, scheme, options, nearest, tmp_path):
    write = encode if export == "gguf" else lambda tensor: to_compressed(tensor, tmp_path / "out")
    with pytest.raises(ValueError, match=f"exactly.*'--quant {re.escape(nearest)}'"):
        write(random_tensor(scheme, **options)[0])
    assert not list(tmp_path.iterdir())
    write(random_tensor(nearest, options.get("inputs", 128))[0])


@pytest.mark.parametrize("factor", [2.0**-24, 2.0**24])
def test_gguf_refuses_scales_beyond_float16(factor):
    tensor, _ = random_tensor("int4")
    tensor.parts["scale"][...] *= factor
    with pytest.raises(ValueError, match="scales do not fit"):
        encode(tensor)


def test_compressed_tensors_multiplies_out_two_levels(tmp_path):
    tensor, value = random_tensor(reference.VARIANTS[3][0], **reference.VARIANTS[3][1])
    to_compressed(tensor, tmp_path)
    np.testing.assert_array_equal(foreign.weight(tmp_path), value)


def transformers_logits(folder, **options):
    pytest.importorskip("compressed_tensors")
    auto = pytest.importorskip("transformers").AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return foreign.torch_logits(model)


def rules(**schemes):
    named = [{"match": f"*.{layer}_proj", "scheme": scheme} for layer, scheme in schemes.items()]
    return {"rules": [*named, {"match": "*", "scheme": "int4"}]}


@pytest.mark.parametrize(
    ("config", "tied", "tolerance"),
    [
        (rules(q="int3-channel", k="fp8-b32x16", v="int8-tensor", o=None, up="int6"), False, 1e-5),
        # compressed-tensors runs these in bfloat16.
        (rules(q="mxfp4", up="nvfp4", down="fp8-channel"), True, 2e-2),
    ],
)
def test_transformers_loads_compressed_tensors(config, tied, tolerance, tmp_path, capsys):
    tiny_model(tmp_path / "float", "qwen2", tie_word_embeddings=tied)
    jquant.load_model(tmp_path / "float", config).save(tmp_path / "native")
    out = convert(capsys, tmp_path / "native", tmp_path / "out", "compressed-tensors")
    ours = exact_logits(tmp_path / "native")
    assert reference.relative_error(transformers_logits(out), ours) < tolerance
    assert reference.relative_error(exact_logits(out), ours) < 1e-5


def test_zero_points_reach_compressed_tensors(tmp_path, capsys):
    out = convert(capsys, vector("awq-gemm-g64"), tmp_path / "out", "compressed-tensors")
    theirs = transformers_logits(out, dtype="float32")
    assert reference.relative_error(theirs, exact_logits(vector("awq-gemm-g64"))) < 1e-5


LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
ORIGINAL = dict(original_max_position_embeddings=16, rope_theta=500.0)
MODELS = [
    ("llama", dict(attention_bias=True, rope_parameters=LLAMA3 | ORIGINAL)),
    ("qwen2", dict(rope_parameters=dict(rope_type="yarn", factor=4.0) | ORIGINAL)),
    ("qwen3", dict(tie_word_embeddings=True, head_dim=64)),
    ("gpt2", {}),
]


@pytest.mark.parametrize(("model_type", "changes"), MODELS)
def test_float_gguf_gives_transformers_logits(model_type, changes, tmp_path, capsys):
    expected = foreign.torch_logits(tiny_model(tmp_path / "float", model_type, **changes))
    out = convert(capsys, tmp_path / "float", tmp_path / "m.gguf", "gguf")
    assert reference.relative_error(exact_logits(out), expected) < 1e-5
    # llama.cpp keeps keys and values in float16.
    assert reference.relative_error(llama_cpp_logits(out), expected) < 3e-3


def llama_cpp_logits(path):
    llama_cpp = pytest.importorskip("llama_cpp", reason=NO_LLAMA_CPP)
    threads = dict(n_threads=1, n_threads_batch=1)
    peer = llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, verbose=False, **threads)
    peer.eval(IDS[0].tolist())
    return peer.scores[None, : IDS.size]


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_packed_gguf_gives_our_logits(model_type, tmp_path, capsys):
    tiny_model(tmp_path / "float", model_type)
    out = convert(capsys, tmp_path / "float", tmp_path / "m.gguf", "gguf", "--quant", "int4")
    ours = exact_logits(tmp_path / "float", "int4")
    assert reference.relative_error(exact_logits(out), ours) < 1e-5
    # llama.cpp rounds activations to 8 bits.
    assert reference.relative_error(llama_cpp_logits(out), ours) < 3e-2


def test_gguf_returns_to_gguf_byte_for_byte(tmp_path, capsys):
    def tensors(path):
        return {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}

    source = vector("gguf-k-mixed") / "model.gguf"
    assert tensors(convert(capsys, source, tmp_path / "m.gguf", "gguf")) == tensors(source)


@pytest.mark.parametrize("target", ["gguf", "compressed-tensors"])
def test_nothing_is_overwritten(target, tmp_path, capsys):
    (tmp_path / "out").write_text("mine")
    code, printed = run(capsys, "convert", vector("awq-gemm-g64"), tmp_path / "out", "--to", target)
    assert (code, (tmp_path / "out").read_text()) == (1, "mine")
    assert "left alone" in printed


@pytest.mark.hub
def test_q4_k_m_generates_from_the_file_alone(tmp_path, capsys):
    llama_cpp = pytest.importorskip("llama_cpp", reason=NO_LLAMA_CPP)
    source, out = convert(capsys, foreign.SMOL, tmp_path / "f.gguf", "gguf"), tmp_path / "q.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(options)) == 0
    assert Checkpoint(out).origin == "gguf"
    assert "Paris" in jquant.load_model(out).generate("What is the capital of France?", 12)


def test_yarn_tells_llama_cpp_the_trained_length():
    sizes = dict(vocab_size=8, hidden_size=8, intermediate_size=8, num_attention_heads=1)
    config = sizes | dict(model_type="qwen2", num_hidden_layers=1, max_position_embeddings=100)
    config["rope_scaling"] = {"type": "yarn", "factor": 4}
    keys = from_config(config, read_architecture(config))[1]
    assert (keys["rope.scaling.original_context_length"], keys["context_length"]) == (100, 400)
