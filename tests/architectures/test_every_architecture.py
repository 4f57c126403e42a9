"""What must hold for each architecture, which is tested here by being in the registry.

The reference is transformers. tests/sharding has the same models on a mesh.
"""

import functools
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch
import transformers

import jquant
import torch_bridge
from jquant.array.trees import offloaded_bytes
from jquant.models.generation.tokenizer import Tokenizer
from tests.architectures.listed import MIXTURES, NAMES, fields_of
from tests.reference import relative_error
from tests.tiny_models import IDS, logits, save_tiny

QUICK = {"rules": [{"match": "*", "scheme": "int4", "method": "minmax"}]}
load = functools.partial(jquant.load_model, precision="exact")


@pytest.fixture(scope="module", params=NAMES)
def tiny(request, tmp_path_factory):
    """Its name, a folder with the float model and the packed one, and transformers' model."""
    root = tmp_path_factory.mktemp(request.param)
    reference = save_tiny(root / "float", **fields_of(request.param))
    load(root / "float", QUICK).save(root / "packed")
    return request.param, root, reference


def check_logits(lm, want):
    """Without a cache, and then with one, through the kernel that decodes."""
    np.testing.assert_allclose(lm.logits(IDS), want, atol=2e-4)
    cache, mask = lm.init_cache(2, 32), np.arange(24) >= np.array([[0], [7]])
    for real in ~mask, mask:
        got, cache = lm.apply(lm.params, IDS, cache, real)
        np.testing.assert_allclose(got[real], want[real], atol=2e-4)


def test_float_logits(tiny):
    check_logits(load(tiny[1] / "float"), logits(tiny[2]))


def test_a_packed_folder_is_the_same_model_in_transformers_and_by_every_route(tiny, run, tmp_path):
    name, root, reference = tiny
    theirs = type(reference).from_pretrained(root / "packed", attn_implementation="eager")
    got = (lm := load(root / "packed")).logits(IDS)
    np.testing.assert_allclose(got, logits(theirs), atol=2e-4)
    decoded = torch_bridge.dequantize_model(theirs).state_dict()
    assert max(relative_error(decoded[key], w) for key, w in reference.state_dict().items()) < 0.12
    stacks = [w for w in jquant.load(root / "packed").values() if w.ndim == 3]
    assert [type(w) for w in stacks] == [jquant.QuantArray] * 4 * (name in MIXTURES)

    assert run("quantize", root / "float", tmp_path / "out", "--quant", json.dumps(QUICK))[0] == 0
    assert jax.tree.all(jax.tree.map(np.array_equal, load(tmp_path / "out").params, lm.params))


def test_text_is_split_as_by_transformers(tiny, tmp_path):
    """Some model types overrule the class that the folder names, which would split digits."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate([*alphabet, "12"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("1", "2")]))
    steps = tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(False)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    tiny[2].config.save_pretrained(tmp_path)
    ours = Tokenizer({file.name: file.read_bytes() for file in tmp_path.iterdir()})
    assert ours.tokens("a 12") == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(
        "a 12"
    )


def test_offload_with_an_8_bit_cache(tiny, tmp_path):
    folder = tiny[1] / "packed"
    lm = load(folder, {"kv_cache": "int8"}, offload=tmp_path)
    assert offloaded_bytes(lm.params) > 0
    got, _ = lm.apply(lm.params, IDS, lm.init_cache(2, 24))
    # A router that is nearly tied may choose otherwise for a token or two.
    errors = np.abs(got - load(folder).logits(IDS)).mean(-1) / np.abs(got).mean()
    assert 0 < np.median(errors) < 0.05


def test_gguf_holds_the_same_model(tiny, run, tmp_path):
    code, _, message = run("convert", tiny[1] / "packed", tmp_path / "a.gguf", "--to", "gguf")
    assert code == 0, message
    lm, again = load(tiny[1] / "packed"), load(tmp_path / "a.gguf")
    assert jax.tree.structure(again.params) == jax.tree.structure(lm.params)
    np.testing.assert_allclose(again.logits(IDS), lm.logits(IDS), atol=2e-4)


def test_calibration_lowers_the_error(tiny):
    # Few kinds of token, so that there is something to learn about the inputs.
    windows = np.random.default_rng(0).integers(0, 4, (4, 256))
    config = {"rules": [{"match": r"*.1.*", "scheme": "int3"}]}
    want, ids = logits(tiny[2], IDS % 4), IDS % 4
    plain, fitted = (load(tiny[1] / "float", config, calibrate=each) for each in (None, windows))
    assert relative_error(fitted.logits(ids), want) < 0.8 * relative_error(plain.logits(ids), want)


@pytest.mark.parametrize("name", ["gemma3_text", "olmo2", "gpt_oss"])
def test_smoothing_is_folded_into_the_norms_that_can_take_it(name, tmp_path):
    reference = save_tiny(tmp_path, **fields_of(name) | dict(num_hidden_layers=1))
    rule = {"match": "*.self_attn.*", "scheme": "int8", "activations": {"smooth": 0.5}}
    lm = load(tmp_path, {"rules": [rule]}, calibrate=IDS)
    queries = lm.params["model"]["layers_0"]["self_attn"]["q_proj"]["kernel"]
    assert (queries.input_scale is None) == (name != "olmo2")
    assert np.median(np.abs(lm.logits(IDS) - logits(reference))) < 0.02


LONGROPE = dict(type="su", short_factor=[1.5] * 6, long_factor=[2.0, 3.0] * 3)
SLIDING = ["sliding_attention", "full_attention"]
# Each is written into config.json as the real models' files have it.
VARIANTS = {
    "Gemma 2 27B": ("gemma2", dict(query_pre_attn_scalar=9, hidden_act="gelu_pytorch_tanh")),
    "Gemma 3 1B": (
        "gemma3_text",
        dict(layer_types=None, sliding_window_pattern=2, rope_parameters=None, rope_theta=500)
        | dict(rope_local_base_freq=20, rope_scaling=dict(rope_type="linear", factor=8.0)),
    ),
    "Phi-3 mini 4k": ("phi3", dict(sliding_window=7)),
    "Phi-4 mini": (
        "phi3",
        dict(rope_parameters=None, rope_scaling=LONGROPE, partial_rotary_factor=0.75)
        | dict(original_max_position_embeddings=16),
    ),
    "SmolLM3": ("smollm3", dict(no_rope_layers=[1, 0], layer_types=None)),
    "SmolLM3 with windows": (
        "smollm3",
        dict(no_rope_layers=[0, 1], layer_types=None, use_sliding_window=True, sliding_window=5),
    ),
    "Mixtral with a window": ("mixtral", dict(sliding_window=5)),
    "Qwen3 unnormalized": ("qwen3_moe", dict(norm_topk_prob=False)),
    "gpt-oss": ("gpt_oss", dict(swiglu_limit=0.5, experts_per_token=2, layer_types=SLIDING[::-1])),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_of_a_config(variant, tmp_path):
    name, changes = VARIANTS[variant]
    save_tiny(tmp_path, **fields_of(name))
    fields = json.loads((tmp_path / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(
        json.dumps({k: v for k, v in fields.items() if v is not None})
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager"
    )
    lm = load(tmp_path)
    got, _ = lm.apply(lm.params, IDS, lm.init_cache(2, 24))
    np.testing.assert_allclose(got, logits(reference), atol=2e-4)


def test_a_mixture_with_dense_layers(tmp_path):
    reference = save_tiny(tmp_path, **fields_of("qwen3_moe"), mlp_only_layers=[0])
    np.testing.assert_allclose(load(tmp_path).logits(IDS), logits(reference), atol=2e-4)


def test_gemma_3s_text_model_is_taken_out_of_its_folder(tmp_path):
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.Gemma3Config(
        text_config=fields_of("gemma3_text"), vision_config=vision, eos_token_id=[1, 7]
    )
    torch.manual_seed(0)
    (whole := transformers.Gemma3ForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    assert any(
        "vision" in name for name in safetensors.numpy.load_file(tmp_path / "model.safetensors")
    )
    with pytest.warns(UserWarning, match="not its vision tower"):
        lm = load(tmp_path)
    np.testing.assert_allclose(lm.logits(IDS), logits(whole), atol=2e-4)
    lm.save(tmp_path / "text")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text")
    assert (type(text).__name__, text.config.eos_token_id) == ("Gemma3ForCausalLM", [1, 7])
    np.testing.assert_allclose(logits(text), logits(whole), atol=2e-4)


def test_the_docs_list_them_all():
    page = (Path(__file__).parents[2] / "docs/language-models.md").read_text()
    table = page.partition("## Architectures")[2].partition("\n## ")[0]
    cells = re.findall(r"(?m)^\| (`.*?) \|", table)
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(NAMES)
