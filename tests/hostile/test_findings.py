"""Inputs that once crashed a parser. Each is now read, or refused by name."""

import json

import numpy as np
import pytest

import jquant
from jquant.architectures.registry import read_architecture
from jquant.architectures.tensors import tensor_infos
from jquant.checkpoint import safetensors_files
from jquant.checkpoint.gguf import tokenizer
from jquant.checkpoint.hf.rounding import layer_roundings
from jquant.interop import deepspeed, paddle
from jquant.models.weights.readers import readers_of
from tests.foreign_checkpoints import altered, read_all, vector, write_folder
from tests.hostile.test_fuzz import LLAMA, MODELS, PIECES, arrays_in, as_bytes
from tests.reference import normal
from torch_bridge.loading import architecture

QWEN, GPT2 = MODELS[-2:]


def rope(kind, **fields):
    return LLAMA | {"rope_parameters": {"rope_type": kind, "factor": 2, **fields}}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (LLAMA | {"architectures": 3}, "architectures must be a list"),
        (LLAMA | {"head_dim": 2**31 - 2}, "even number from 4 to 4096"),
        (LLAMA | {"head_dim": 33}, "even number"),
        (rope("yarn") | {"head_dim": 2}, "even number from 4"),
        (LLAMA | {"num_hidden_layers": 2**30}, "num_hidden_layers must be at most 4096"),
        (LLAMA | {"rms_norm_eps": 10**400}, "rms_norm_eps must be a number"),
        (rope("dynamic", factor=1e308), "factor must be a number"),
        (rope("linear", factor=1e-320), "factor must be a number"),
        (rope("yarn", rope_theta=1), "rope_theta must be above 1"),
        (rope("yarn", mscale="x", mscale_all_dim=1), "mscale must be a number"),
        (rope("longrope", short_factor=[{}] * 8), "short_factor must be a list of 8 numbers"),
        (rope("longrope", short_factor=[0] * 8), "short_factor must be a list of 8 numbers"),
        (QWEN | {"max_window_layers": "1"}, "max_window_layers must be an integer"),
        (QWEN | {"layer_types": 2}, "layer_types must be a list"),
        (QWEN | {"layer_types": ["sliding_attention"], "sliding_window": None}, "set sliding_wi"),
        (GPT2 | {"n_head": 33}, "n_head=33 does not divide"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_models_config(config, words):
    with pytest.raises(ValueError, match=words):
        read_architecture(config)


def test_a_config_that_transformers_refuses():
    with pytest.raises(ValueError, match=r"refuses its config\.json: .*hidden_size"):
        architecture("folder", LLAMA | {"hidden_size": "32"})


@pytest.mark.parametrize(
    ("name", "words"), [("norm.weight", "one tensor twice"), ("lm_head", "no place")]
)
def test_a_stray_tensor(name, words):
    model = read_architecture(LLAMA)
    infos = tensor_infos(model)
    with pytest.raises(ValueError, match=words):
        readers_of(model, infos, dict.fromkeys([name, *(info.name for info in infos)]))


def test_longrope_trained_on_one_token():
    factors = dict(short_factor=[1] * 8, long_factor=[1] * 8)
    model = read_architecture(rope("longrope", original_max_position_embeddings=1, **factors))
    assert np.isfinite(model.rope.gain)


def test_targets_that_are_no_list(tmp_path):
    groups = {"a": {"targets": 3, "weights": {"num_bits": 4}}}
    with pytest.raises(ValueError, match="targets must be a list"):
        read_all(altered("ct-w4a16-asym", tmp_path, config_groups=groups))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: as_bytes(json.loads(s) | {"nested_offset": 10**400}), "nested_offset=1000"),
        (lambda s: np.frombuffer(s[:9] + b"\xbb" + s[9:], np.uint8), "byte 9 is not text"),
    ],
)
def test_the_state_of_bitsandbytes(change, words, tmp_path):
    arrays = arrays_in(vector("bnb-nf4-dq"))
    arrays |= {name: change(a.tobytes()) for name, a in arrays.items() if "quant_state" in name}
    with pytest.raises(ValueError, match=words):
        read_all(write_folder(tmp_path, arrays, dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")))


def test_a_static_scale_beyond_any_float():
    with pytest.raises(ValueError, match="need one input_scale"):
        layer_roundings(
            {"a": {"rounding": "int8 per tensor, static", "input_scale": [10**400]}}, ["a.weight"]
        )


def test_ggufs_tokenizer():
    def files(**changes):
        return tokenizer.to_files({tokenizer.PREFIX + k: v for k, v in (PIECES | changes).items()})

    assert files(add_space_prefix=2**31) == files(add_space_prefix=True)
    unnamed = {tokenizer.PREFIX + key: PIECES[key] for key in ("model", "tokens", "scores")}
    assert json.loads(tokenizer.to_files(unnamed)["generation_config.json"])["eos_token_id"] == [2]
    with pytest.warns(UserWarning, match="cannot build"):
        assert files(model="gpt2", pre=["qwen2"]) == {}


def test_a_random_key_of_floats(tmp_path):
    header = {"format_version": 1, "tree": {"key": ["threefry2x32", "w"]}}
    safetensors_files.write_file(
        file := tmp_path / "w", {"w": normal(2)}, {"jquant": json.dumps(header)}
    )
    with pytest.raises(ValueError, match="damaged tree"):
        jquant.load(file)


def test_settings_in_quotes_and_shapes_of_no_numbers():
    w = normal(16, 64)
    flat, data = deepspeed.to_flat_param(w, 4, 8, 1), deepspeed.to_fp_bytes(w, 6, 32)
    assert deepspeed.to_flat_param(w, "4", 8.0, "1").tobytes() == flat.tobytes()
    assert deepspeed.from_flat_param(flat, w.shape, "4", "8", "1").scheme.tile == (8, 1)
    assert deepspeed.from_fp_bytes(data, w.shape, "6", "32").scheme.tile == (32, 1)
    with pytest.raises(ValueError, match=r"'shape' is \{\}"):
        paddle.from_quant_weight(np.zeros((16, 64), np.uint8), w[0], "nf4", shape=[64, {}])
