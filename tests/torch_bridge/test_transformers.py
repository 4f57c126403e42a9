import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import jquant
import torch_bridge
from jquant.checkpoint.verify import verify
from jquant.cli import main
from tests.reference import normal, relative_error
from torch_bridge import JQuantConfig, QuantLinear, load_model, quantize_model

IDS = torch.tensor([[5, 9, 2, 40, 63]])
TEXT = dict(input_ids=IDS)
SIZES = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
ENDS = dict(vocab_size=64, bos_token_id=1, eos_token_id=2)
WHISPER = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in dict(layers=1, attention_heads=2, ffn_dim=64).items()
}
MODELS = {
    "llama": (tf.LlamaForCausalLM, dict(**SIZES, **ENDS, tie_word_embeddings=True), TEXT),
    "gpt2": (
        tf.GPT2LMHeadModel,
        dict(**ENDS, n_embd=64, n_inner=64, n_layer=1, n_head=2, n_positions=64),
        TEXT,
    ),
    "bert": (tf.BertForMaskedLM, dict(**SIZES, vocab_size=64, max_position_embeddings=64), TEXT),
    "t5": (
        tf.T5ForConditionalGeneration,
        dict(vocab_size=64, d_model=64, d_ff=64, d_kv=32, num_layers=1, num_heads=2),
        dict(**TEXT, decoder_input_ids=IDS),
    ),
    "vit": (
        tf.ViTForImageClassification,
        dict(**SIZES, image_size=8, patch_size=4, num_labels=64),
        dict(pixel_values=torch.from_numpy(normal(2, 3, 8, 8))),
    ),
    "whisper": (
        tf.WhisperForConditionalGeneration,
        dict(
            **WHISPER,
            **ENDS,
            pad_token_id=0,
            decoder_start_token_id=1,
            d_model=64,
            num_mel_bins=4,
            max_source_positions=64,
            max_target_positions=64,
        ),
        dict(input_features=torch.from_numpy(normal(1, 4, 128)), decoder_input_ids=IDS),
    ),
}


def build(name):
    model_class, sizes, _ = MODELS[name]
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**sizes)).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.data.normal_(0, 0.02)
    return model


def logits(model, name="llama"):
    with torch.inference_mode():
        return model(**MODELS[name][2]).logits.float().numpy()


def convert(*args):
    with pytest.raises(SystemExit) as caught:
        main(["convert", *map(str, args)])
    return caught.value.code


def python(code, *args):
    run = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.fixture
def floats(tmp_path):
    build("llama").save_pretrained(tmp_path / "float")
    return tmp_path / "float"


@pytest.fixture
def packed(tmp_path):
    quantize_model(build("llama"), "int8").save_pretrained(tmp_path / "packed")
    return tmp_path / "packed"


@pytest.mark.parametrize("name", MODELS)
def test_models_run_quantized_and_survive_saving(name, tmp_path):
    model = build(name)
    model.save_pretrained(tmp_path / "float")
    want, got = logits(model, name), logits(quantize_model(model, "int8"), name)
    assert 1e-4 < relative_error(got, want) < 0.02
    assert not any(type(m) in (torch.nn.Linear, torch.nn.Embedding) for m in model.modules())

    model.save_pretrained(tmp_path / "packed", max_shard_size="20KB")
    assert verify(tmp_path / "packed").arrays > 20
    loaded, report = type(model).from_pretrained(tmp_path / "packed", output_loading_info=True)
    assert not any(report.values())
    for twin in (
        loaded,
        type(model).from_pretrained(tmp_path / "float", quantization_config=JQuantConfig("int8")),
        load_model(tmp_path / "float", "int8", precision="exact"),
        load_model(tmp_path / "packed", precision="exact"),
    ):
        twin.tie_weights()
        assert np.array_equal(logits(twin, name), got)
        assert twin.get_memory_footprint() == model.get_memory_footprint()
    assert relative_error(logits(copy.deepcopy(loaded).half().float(), name), got) < 0.01


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_one_folder_serves_both_frameworks(name, tmp_path):
    build(name).save_pretrained(tmp_path / "float")
    lm = jquant.load_model(tmp_path / "float", "int4", precision="exact")
    lm.save(tmp_path / "jax")
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "jax")
    assert relative_error(logits(model), lm.logits(IDS.numpy())) < 1e-5
    model.save_pretrained(tmp_path / "back")
    load_model(tmp_path / "float", "int4").save_pretrained(tmp_path / "torch")

    want = load_file(tmp_path / "jax/model.safetensors")
    for folder in "back", "torch":
        got = load_file(tmp_path / folder / "model.safetensors")
        assert got.keys() == want.keys()
        assert all(torch.equal(got[key], want[key]) for key in want)
    again = jquant.load_model(tmp_path / "back", precision="exact")
    assert np.array_equal(again.logits(IDS.numpy()), lm.logits(IDS.numpy()))
    fresh = torch_bridge.from_flax(lm.params, build(name))
    assert np.array_equal(logits(fresh), logits(model))


def test_only_a_lone_scheme_spares_the_head_and_only_load_model_is_fast(floats):
    config = {"quant_method": "jquant", "rules": [{"match": "*", "scheme": "int4"}]}
    plain = tf.AutoModelForCausalLM.from_pretrained(floats, quantization_config=config)
    spared = load_model(floats, "int4").lm_head
    assert (plain.lm_head.scheme.format, plain.lm_head.precision) == ("int4", "exact")
    assert (spared.scheme.format, spared.precision) == ("int6", "fast")
    assert not hasattr(load_model(floats).config, "quantization_config")
    twin = quantize_model(build("llama"), "int4")
    twin.load_state_dict(plain.state_dict())
    assert np.array_equal(logits(quantize_model(twin, "int4")), logits(plain))


def test_a_head_that_only_the_config_ties_is_the_same_by_every_route(tmp_path):
    model, load = build("t5"), tf.T5ForConditionalGeneration.from_pretrained
    model.lm_head.weight = torch.nn.Parameter(torch.from_numpy(normal(64, 64)))  # As in flan-t5.
    model.save_pretrained(source := tmp_path / "float")
    assert convert(source, tmp_path / "converted", "--quant", "int4") == 0
    want = quantize_model(load(source), "int4")
    assert (want.shared.scheme.format, want.lm_head.scheme.format) == ("int4", "int6")
    for twin in (
        load(source, quantization_config=JQuantConfig("int4")),
        load_model(source, "int4", precision="exact"),
        load(tmp_path / "converted"),
    ):
        assert np.array_equal(logits(twin, "t5"), logits(want, "t5"))


def test_parameters_are_counted_as_in_float_and_placed_by_packed_bytes(floats, packed):
    model, load = build("llama"), tf.AutoModelForCausalLM.from_pretrained
    room = dict(device_map="auto", max_memory={"cpu": model.get_memory_footprint() // 2})
    for twin in (
        load(packed, **room),
        load(floats, quantization_config=JQuantConfig("int8"), **room),
    ):
        for options in {}, dict(exclude_embeddings=True):
            assert twin.num_parameters(**options) == model.num_parameters(**options)
        assert twin.num_parameters(only_trainable=True) == 3 * 64, "the norms"


def test_another_head_on_a_packed_body(packed):
    model = tf.AutoModelForSequenceClassification.from_pretrained(packed)
    assert isinstance(model.model.layers[0].mlp.up_proj, QuantLinear)
    assert isinstance(tf.AutoModel.from_pretrained(packed).layers[0].mlp.up_proj, QuantLinear)


def test_loading_needs_the_import_and_no_jax(packed):
    code = """
import sys, torch
from transformers import AutoModelForCausalLM
try:
    AutoModelForCausalLM.from_pretrained(sys.argv[1])
except RuntimeError:
    print("refused")
import torch_bridge
for load in AutoModelForCausalLM.from_pretrained, torch_bridge.load_model:
    model = load(sys.argv[1])
    model.load_state_dict(model.state_dict())
    model.generate(torch.tensor([[5, 9]]), max_new_tokens=2)
print("jax" in sys.modules)
"""
    assert python(code, packed).split() == ["refused", "False"]


UP = "model.layers.0.mlp.up_proj.weight"
LOADERS = pytest.mark.parametrize("load", [load_model, tf.AutoModelForCausalLM.from_pretrained])


@LOADERS
@pytest.mark.parametrize("lost", [["", ".codes", ".scale", ".spec"], [".scale"], [".spec"], [""]])
def test_half_a_checkpoint(packed, load, lost):
    state = load_file(packed / "model.safetensors")
    kept = {key: t for key, t in state.items() if key not in [UP + part for part in lost]}
    save_file(kept, packed / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="up_proj"):
        load(packed)


@LOADERS
def test_a_config_that_does_not_fit_the_weights(packed, load):
    fields = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(fields | {"intermediate_size": 96}))
    with pytest.raises(ValueError, match=r"mlp.*96"):
        load(packed)
    fields["quantization_config"]["format_version"] = 2
    (packed / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match="format version 2"):
        load(packed)


def test_nan_while_loading_names_the_layer(tmp_path):
    model = build("llama")
    model.get_parameter(UP).data[0, 0] = torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"up_proj.*inf"):
        load_model(tmp_path, "int8")


@pytest.mark.parametrize("target", ["jquant", "flax"])
def test_convert_from_a_bin_file_and_back(target, tmp_path):
    model = build("llama")
    model.config.save_pretrained(tmp_path / "bin")
    (tmp_path / "bin/tokenizer.json").write_text("{}")
    torch.save(model.state_dict(), tmp_path / "bin/pytorch_model.bin")
    assert convert(tmp_path / "bin", tmp_path / "out", "--to", target, "--quant", "int8") == 0
    assert convert(tmp_path / "out", tmp_path / "back", "--to", "transformers") == 0

    want = logits(quantize_model(model, "int8"))
    if target == "flax":
        got = logits(torch_bridge.from_flax(jquant.load(tmp_path / "out"), build("llama")))
    else:
        got = jquant.load_model(tmp_path / "out", precision="exact").logits(IDS.numpy())
    back = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert max(relative_error(got, want), relative_error(logits(back), want)) < 1e-5
    assert type(back.lm_head) is torch.nn.Linear
    assert "quantization_config" not in (tmp_path / "back/config.json").read_text()
    assert (tmp_path / "back/tokenizer.json").exists()


def test_convert_a_lone_state_dict(tmp_path, capsys):
    nn = torch.nn
    model = nn.ModuleDict(
        dict(
            embed=nn.Embedding(9, 4), fc=nn.Linear(4, 6), bn=nn.BatchNorm1d(6), c=nn.Conv1d(2, 3, 5)
        )
    )
    save_file(model.state_dict(), tmp_path / "in.safetensors")
    assert convert(tmp_path / "in.safetensors", tmp_path / "out", "--to", "flax") == 0
    assert 'The embeddings are ["embed"]' in capsys.readouterr().err
    variables = jquant.load(tmp_path / "out")
    assert np.array_equal(variables["params"]["fc"]["kernel"], model.fc.weight.detach().T)
    assert variables["params"]["embed"]["embedding"].shape == (9, 4)
    assert variables["params"]["c"]["kernel"].shape == (5, 2, 3)
    assert set(variables["batch_stats"]["bn"]) == {"mean", "var"}


def test_convert_refuses_bad_sources_and_destinations(floats, tmp_path, capsys):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.bin")
    torch.save({"epoch": 3}, tmp_path / "nested.bin")
    (tmp_path / "cut.bin").write_bytes((tmp_path / "nested.bin").read_bytes()[:200])
    for args, cause in (
        ((tmp_path / "module.bin", tmp_path / "out"), "will not run"),
        ((tmp_path / "nested.bin", tmp_path / "out"), "not a dict of tensors"),
        ((tmp_path / "cut.bin", tmp_path / "out"), "truncated"),
        ((floats, floats), "holds the source"),
        ((tmp_path / "nested.bin", floats), "left alone"),
    ):
        assert convert(*args) == 1
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.hub
def test_a_real_model_gives_the_same_text_in_both_frameworks(tmp_path):
    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "Describe the capital of France."
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = ids.input_ids
    jquant.load_model(name, "int4").save(tmp_path / "jax")
    load_model(name, "int4").save_pretrained(tmp_path / "torch")
    jax_file, torch_file = (load_file(tmp_path / f / "model.safetensors") for f in ("jax", "torch"))
    assert all(torch.equal(jax_file[key], torch_file[key]) for key in jax_file if "codes" in key)

    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "jax", dtype=torch.float32)
    in_torch = model.generate(ids, max_new_tokens=32, do_sample=False)[0, ids.shape[1] :]
    lm = jquant.load_model(tmp_path / "torch", precision="exact")
    assert lm.generate_ids(ids.numpy(), len(in_torch))[0].tolist() == in_torch.tolist()
    assert "Paris" in tokenizer.decode(in_torch)
