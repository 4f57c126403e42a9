import json

import pytest

from jquant import QuantConfig
from jquant.config import PaddleConfig
from jquant.config.config import as_config

# Each field's default in PaddleNLP, and another value that it allows.
FIELDS = {
    "weight_quantize_algo": (None, "a8w8linear"),
    "quant_type": (None, "a8w8c8"),
    "shift": (False, True),
    "smooth": (False, True),
    "shift_smooth_all_linears": (False, True),
    "quant_round_type": (0, 1),
    "llm_int8_threshold": (6.0, 4.0),
    "qlora_weight_double_quant": (False, True),
    "qlora_weight_blocksize": (64, 128),
    "qlora_weight_double_quant_block_size": (256, 128),
    "weight_quant_method": ("abs_max_channel_wise", "abs_max"),
    "act_quant_method": ("abs_max", "abs_max_channel_wise"),
    "activation_scheme": (None, "static"),
    "fmt": (None, "e5m2"),
    "quant_method": (None, "other"),
    "weight_block_size": (None, [128, 64]),
    "dtype": (None, "bfloat16"),
    "ignore_modules": (None, ["fc"]),
    "group_size": (-1, 64),
    "apply_hadamard": (False, True),
    "hadamard_block_size": (32, 64),
    "quant_input_grad": (False, True),
    "quant_weight_grad": (False, True),
    "apply_online_actscale_step": (200, 3),
    "actscale_moving_rate": (0.01, 0.25),
    "fp8_format_type": ("hybrid", "e4m3"),
    "scale_epsilon": (1e-8, 1e-6),
}
INT8 = {"weight_quantize_algo": "weight_only_int8"}
NF4 = {"weight_quantize_algo": "nf4"}
FP8 = {"quant_method": "fp8"}
A8W8 = {"weight_quantize_algo": "a8w8"}
STATIC = {"format": "int8", "scale": "abs_max"}


def scheme(fields, name="fc", kind="linear"):
    return as_config(PaddleConfig(**fields)).scheme_for(name, kind)


def test_fields_and_their_json(tmp_path):
    assert len(FIELDS) == 27
    assert PaddleConfig().to_dict() == {name: pair[0] for name, pair in FIELDS.items()}
    changed = {name: pair[1] for name, pair in FIELDS.items()}
    assert PaddleConfig(**changed).to_diff_dict() == changed

    config = PaddleConfig({"nf4": [".*"], "fp4": ["fc"]}, act_quant_method="avg")
    assert json.loads(config.to_json_string()).keys() == {"weight_quantize_algo"}
    config.to_json_file(tmp_path / "config.json")
    assert json.loads((tmp_path / "config.json").read_text()) == config.to_dict()
    assert QuantConfig.from_file(tmp_path).scheme_for("fc").format == "bnb_fp4"


def test_from_dict_overrides():
    config, unused = PaddleConfig.from_dict(INT8, return_unused_kwargs=True, group_size="64", x=1)
    assert (config, unused) == (PaddleConfig(**INT8, group_size=64), {"x": 1})
    with pytest.warns(UserWarning, match="'groupsize' has no effect. Did you mean 'group_size'"):
        assert PaddleConfig.from_dict({"groupsize": 64}) == PaddleConfig()


def test_queries():
    configs = [PaddleConfig(algo) for algo in (None, "nf4", "llm.int8", {"llm.int8": ["fc"]})]
    assert [c.is_weight_quantize() for c in configs] == [False, True, True, True]
    assert [c.is_support_merge_tensor_parallel() for c in configs] == [True, True, False, True]
    e4m3 = dict.fromkeys(["weight", "activation", "grad_output"], "float8_e4m3fn")
    assert PaddleConfig(fp8_format_type="e4m3").fp8_format == e4m3
    assert PaddleConfig().fp8_format == e4m3 | {"grad_output": "float8_e5m2"}


@pytest.mark.parametrize("base", [INT8, NF4, FP8, A8W8])
@pytest.mark.parametrize("name", FIELDS)
def test_no_field_is_accepted_and_ignored(base, name):
    try:
        outcome = as_config(PaddleConfig(**base | {name: FIELDS[name][1]}))
    except ValueError as error:
        outcome = str(error)
        assert name in outcome or str(FIELDS[name][1]) in outcome
    assert outcome != as_config(PaddleConfig(**base))


@pytest.mark.parametrize(
    ("fields", "want"),
    [
        (INT8, "int8-channel-sym"),
        (INT8 | {"quant_type": "weight_only_int8", "group_size": 64}, "int8-g64-sym"),
        (INT8 | {"weight_quant_method": "abs_max"}, "int8-tensor-sym"),
        ({"quant_type": "weight_only_int4", "weight_quant_method": "groupwise"}, "int4-g128-sym"),
        ({"weight_quantize_algo": "NF4", "qlora_weight_blocksize": 128.0}, "nf4-b1x128-sym"),
        (FP8 | {"weight_block_size": [128, 64], "fmt": "e5m2"}, "fp8_e5m2-b64x128-sym"),
    ],
)
def test_schemes(fields, want):
    assert str(scheme(fields)) == want
    assert scheme(fields, kind="embedding") is None


@pytest.mark.parametrize(
    ("fields", "weights", "activations", "cache"),
    [
        (A8W8, "int8-channel", STATIC, None),
        (
            {"quant_type": "a8w8", "act_quant_method": "avg"},
            "int8-channel",
            STATIC | {"scale": "avg"},
            None,
        ),
        (
            A8W8 | {"quant_type": "a8w8c8", "quant_round_type": 1},
            "int8-channel",
            *[STATIC | {"rounding": "ties-away"}] * 2,
        ),
        ({"quant_type": "a8w8_fp8"}, "fp8-tensor", STATIC | {"format": "fp8"}, None),
        ({"quant_type": "a8w8c8_fp8"}, "fp8-tensor", STATIC | {"format": "fp8"}, STATIC),
        (
            {"weight_quantize_algo": "llm.int8", "llm_int8_threshold": 4},
            "int8-channel",
            {"format": "int8", "rounding": "ties-away", "threshold": 4},
            None,
        ),
        (INT8 | {"smooth": True}, "int8-channel", {"smooth": 0.5, "only_after_norms": True}, None),
        (
            A8W8 | {"shift": True, "shift_smooth_all_linears": True, "apply_hadamard": True},
            "int8-channel",
            STATIC | {"shift": True, "hadamard": 32},
            None,
        ),
        (
            FP8 | {"activation_scheme": "dynamic", "weight_block_size": [64, 128]},
            "fp8-b128x64",
            {"format": "fp8", "group": 128},
            None,
        ),
    ],
)
def test_activations_are_those_of_a_native_rule(fields, weights, activations, cache):
    rule = {"match": "*", "scheme": weights, "method": "paddle", "activations": activations}
    native = as_config({"rules": [rule], "kv_cache": cache})
    assert as_config(json.dumps(native.to_dict())) == native
    for config in as_config(fields), as_config(PaddleConfig(**fields)):
        assert (config.scheme_for("fc"), config._kv_cache) == (
            native.scheme_for("fc"),
            native._kv_cache,
        )


def test_patterns_fit_whole_names_and_the_last_algorithm_wins():
    algorithms = {"nf4": [".*proj"], "weight_only_int8": [".*q_proj", "k_proj"]}
    fields = {"weight_quantize_algo": algorithms, "ignore_modules": [r"layers\.1\..*"]}
    names = "layers.10.q_proj", "layers.0.k_proj", "layers_1.q_proj", "head"
    formats = [getattr(scheme(fields, name), "format", None) for name in names]
    assert formats == ["int8", "nf4", None, None]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weight_quantize_algo": "nf5"}, "Did you mean 'nf4'"),
        ({"weight_quantize_algo": {"int4": []}}, "'int4'"),
        ({"quant_type": "nf4"}, "Unknown quant_type"),
        ({"act_quant_method": "mean"}, "Unknown act_quant_method"),
        (NF4 | {"ignore_modules": ["*.head"]}, "not a regular expression"),
        (NF4 | {"qlora_weight_blocksize": 96}, "must be 64, 128"),
        (INT8 | {"weight_quant_method": "abs_max", "group_size": 64}, "group_size=64 would have"),
        (FP8 | {"weight_block_size": [128]}, r"\[rows, columns\]"),
        (A8W8 | {"quant_round_type": 2}, r"one of \[0, 1\]"),
        ({"weight_quantize_algo": "llm.int8", "llm_int8_threshold": 0}, "every feature an outlier"),
        ({}, "quantizes nothing"),
    ],
)
def test_bad_configs(fields, message):
    with pytest.raises(ValueError, match=message):
        scheme(fields)
