"""Whatever a parser is given, it works, or raises an error that names the file and the cause."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file

import jquant
from jquant.architectures.registry import read_architecture
from jquant.architectures.tensors import tensor_infos
from jquant.checkpoint import safetensors_files
from jquant.checkpoint.gguf import container, tokenizer
from jquant.checkpoint.reader import Checkpoint
from jquant.checkpoint.verify import verify
from jquant.config.assign import Layer, assign
from jquant.formats.plain import PlainTensor
from jquant.interop import deepspeed, paddle
from jquant.models.generation.tokenizer import Tokenizer
from jquant.utils.errors import naming
from tests.architectures.listed import NAMES, fields_of
from tests.checkpoint.hf import test_mlx, test_real_blocks
from tests.foreign_checkpoints import vector
from tests.hostile.mutations import (
    ODD,
    fuzz,
    mutated_array,
    mutated_arrays,
    mutated_bytes,
    mutated_json,
)
from tests.reference import normal

GOLDEN = Path(__file__).parents[1] / "golden"
INT = dict(num_bits=4, group_size=32, group_dim=1, symmetric=False)
INPUTS = dict(format="int8", scale="abs_max", shift=True, smooth=0.5, hadamard=16, full_range=True)
CONFIGS = [
    {
        "rules": [
            dict(match="*.up", scheme="int4-g16-asym", method="minmax", rounding="ties-away"),
            dict(match="head", scheme="nf4", double_quant=True, activations=INPUTS),
            dict(match="*", scheme="int8", activations=dict(format="fp8", group=32)),
        ],
        "kv_cache": dict(format="int8", scale="abs_max", peaks=[[[1.0], [2.0]]]),
    },
    {"quantization_config": dict(quant_method="deepspeedfp", bits=6, group_size=64)},
    {
        "weight_quantization": dict(post_init_quant={"up": INT}, quantized_initialization=INT),
        "zero_optimization": dict(stage=3, offload_param=dict(device="nvme", nvme_path="x")),
    },
    dict(
        weight_quantize_algo={"nf4": [".*up"], "weight_only_int4": ["head"]},
        ignore_modules=["x"],
        group_size=64,
        qlora_weight_double_quant=True,
        qlora_weight_blocksize=128,
    ),
    dict(quant_type="a8w8c8", act_quant_method="avg", quant_round_type=1, smooth=True, dtype=None),
    dict(quant_method="fp8", fmt="e4m3", weight_block_size=[8, 8], activation_scheme="dynamic"),
]
LAYERS = [Layer("embed", "embedding"), Layer("a.up", "linear", stack=2), Layer("head", "linear")]

LLAMA = json.loads((GOLDEN / "model/config.json").read_text())
SCALINGS = [
    dict(rope_type="yarn", factor=4, beta_fast=32, mscale=1, mscale_all_dim=2, rope_theta=100),
    dict(rope_type="longrope", short_factor=[1] * 8, long_factor=[2] * 8),
    dict(type="dynamic", factor=2, original_max_position_embeddings=64),
    dict(rope_type="llama3", factor=8, low_freq_factor=1, high_freq_factor=4),
]
SLIDING = dict(use_sliding_window=True, sliding_window=8, max_window_layers=1, layer_types=None)
MODELS = [
    *(LLAMA | {"rope_parameters": scaling, "quantization_config": None} for scaling in SCALINGS),
    LLAMA | SLIDING | {"model_type": "qwen2", "quantization_config": None},
    dict(model_type="gpt2", n_embd=32, n_head=2, n_layer=2, n_inner=None, n_positions=64),
]

FOREIGN = ["awq-gemm-g64", "bnb-int8", "bnb-nf4-dq", "ct-fp8-dynamic", "ct-nvfp4", "ct-w4a16-asym"]
FOREIGN += ["ct-w8a8-int", "fp8-block128", "gptoss-mxfp4", "gptq-2bit-asym", "gptq-3bit"]
PIECES = dict(model="llama", tokens=["<s>", "a", "b", "ab"], scores=[0.0, -1.0, -2.0, -3.0])
PIECES |= dict(token_type=[3, 1, 1, 1], bos_token_id=0, eos_token_id=0, unknown_token_id=0)
PIECES |= dict(add_space_prefix=False, add_eos_token=True, pre="qwen2", merges=["a b"])


def read_everything(path, rounded=False):
    checkpoint = Checkpoint(path, rounded)
    for tensor in checkpoint.values():
        if isinstance(tensor, PlainTensor):
            tensor.to_memory()
    return checkpoint.files(), checkpoint.kv_cache


def write(path, arrays, metadata=None):
    save_file({name: np.asarray(a, order="C") for name, a in arrays.items()}, path, metadata)


def arrays_in(path):
    return {name: entry.read() for name, entry in safetensors_files.scan(path)[0].items()}


def as_bytes(value):
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def test_scheme_strings():
    words = ["int4", "NF4", "fp8", "-", "-g", "-b", "x", "0", "32", "9" * 20, "-asym", "-channel"]
    words += ["\n", " ", "\N{ARABIC-INDIC DIGIT THREE}", "\N{KELVIN SIGN}"]

    def attempt(rng):
        text = rng.choice(words[:3]) + "".join(rng.choices(words, k=rng.randrange(5)))
        scheme = jquant.Scheme.parse(text)
        assert jquant.Scheme.parse(str(scheme)) == scheme

    fuzz(attempt, 3000)


def test_configs():
    def attempt(rng):
        config = jquant.QuantConfig.from_dict(mutated_json(rng.choice(CONFIGS), rng))
        assert jquant.QuantConfig.from_dict(config.to_dict()) == config
        assign(config, LAYERS)

    fuzz(attempt, 3000)


def test_a_models_config():
    saved = (transformers.AutoConfig.for_model(**fields_of(name)) for name in NAMES)
    models = MODELS + [json.loads(config.to_json_string()) for config in saved]

    def attempt(rng):
        fields = mutated_json(rng.choice(models), rng)
        model = read_architecture(fields if isinstance(fields, dict) else {})
        assert min(size for info in tensor_infos(model) for size in info.shape) > 0
        assert model.rope is None or np.isfinite([*model.rope.frequencies, model.rope.gain]).all()

    fuzz(attempt, 5000)


def test_our_own_tensors(tmp_path):
    originals = [arrays_in(file) for file in sorted(GOLDEN.glob("weights/*"))]

    def attempt(rng):
        arrays = rng.choice(originals)
        spec = as_bytes(mutated_json(json.loads(arrays["w.spec"].tobytes()), rng))
        arrays = rng.choice([arrays | {"w.spec": spec}, mutated_arrays(arrays, rng)])
        write(tmp_path / "w.safetensors", arrays)
        read_everything(tmp_path / "w.safetensors")

    fuzz(attempt, 500, tmp_path / "w.safetensors")


def test_our_own_metadata(tmp_path):
    arrays, metadata = arrays_in(GOLDEN / "tree"), safetensors_files.scan(GOLDEN / "tree")[1]
    config = json.loads((GOLDEN / "model/config.json").read_text())["quantization_config"]
    config["activations"] = {"embed": {"rounding": "int8 per tensor, static", "input_scale": [1]}}
    parts = {key: json.loads(metadata[key]) for key in ("jquant", "jquant.checksums")}

    def attempt(rng):
        key = rng.choice([*parts, "config"])
        changed = {key: mutated_json(parts.get(key, config), rng)}
        entry = {"quantization_config": changed.pop("config", config)}
        (tmp_path / "config.json").write_text(json.dumps(entry))
        texts = {key: json.dumps(value) for key, value in changed.items()}
        write(tmp_path / safetensors_files.SINGLE, arrays, metadata | texts)
        read_everything(tmp_path, rounded=True)
        rng.choice([jquant.load, lambda folder: verify(folder / safetensors_files.SINGLE)])(
            tmp_path
        )

    fuzz(attempt, 300, tmp_path)


def test_safetensors_headers_and_indexes(tmp_path):
    shutil.copytree(GOLDEN / "model", tmp_path, dirs_exist_ok=True)
    index = json.loads((tmp_path / safetensors_files.INDEX).read_text())
    data = (GOLDEN / "weights/int4.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")

    def attempt(rng):
        if rng.random() < 0.2:
            (tmp_path / safetensors_files.INDEX).write_text(json.dumps(mutated_json(index, rng)))
            return safetensors_files.scan(tmp_path)
        header = json.dumps(mutated_json(json.loads(data[8:end]), rng)).encode()
        rewritten = len(header).to_bytes(8, "little") + header + data[end:]
        (file := tmp_path / "w").write_bytes(rng.choice([rewritten, mutated_bytes(data, rng)]))
        return read_everything(file)

    fuzz(attempt, 500, tmp_path)


@pytest.mark.parametrize("name", FOREIGN)
def test_other_libraries_folders(name, tmp_path):
    config = json.loads((vector(name) / "config.json").read_text())["quantization_config"]
    layer = "down_proj" if name == "gptoss-mxfp4" else "k_proj"
    arrays = {key: array for key, array in arrays_in(vector(name)).items() if layer in key}
    if name.startswith("gptq"):
        config = {key: config[key] for key in ("quant_method", "bits", "group_size", "sym")}
        config["dynamic"] = {"+:.*k_proj": {"bits": config["bits"]}}
    fuzz_folder(tmp_path, config, arrays)


def test_mlxs_folders(tmp_path):
    config = json.loads((test_mlx.FOLDER / "config.json").read_text())["quantization"]
    fuzz_folder(tmp_path, config, arrays_in(test_mlx.FOLDER), "quantization")


@pytest.mark.parametrize(
    "name",
    ["AutoRound as AWQ", "AutoRound, with .*down", "NVFP4 with AWQ", "MiniMax-M3-NVFP4"],
)
def test_auto_rounds_and_model_optimizers_folders(name, tmp_path):
    config, (parts, _) = test_real_blocks.BLOCKS[name]
    fuzz_folder(tmp_path, config, {f"mlp.down_proj.{key}": a for key, a in parts.items()})


def fuzz_folder(folder, config, arrays, key="quantization_config"):
    def attempt(rng):
        fields, changed = config, dict(arrays)
        if (choice := rng.random()) < 0.5:
            fields = mutated_json(config, rng)
        elif choice < 0.75 and (state := next((k for k in arrays if "quant_state" in k), None)):
            changed[state] = as_bytes(mutated_json(json.loads(arrays[state].tobytes()), rng))
        else:
            changed = mutated_arrays(arrays, rng)
        (folder / "config.json").write_text(json.dumps({key: fields}))
        write(folder / safetensors_files.SINGLE, changed)
        read_everything(folder, rounded=rng.random() < 0.3)

    fuzz(attempt, 150, folder)


def test_gguf_bytes(tmp_path):
    data = (file := vector("gguf-k-mixed") / "model.gguf").read_bytes()
    end = min(stored.entry.offset for stored in container.scan(file)[1].values())

    def attempt(rng):
        (tmp_path / "m.gguf").write_bytes(mutated_bytes(data[:end], rng) + data[end:])
        read_everything(tmp_path / "m.gguf")

    fuzz(attempt, 250, tmp_path / "m.gguf")


def test_gguf_metadata(monkeypatch):
    metadata, tensors = container.scan(file := vector("gguf-k-mixed") / "model.gguf")
    metadata |= {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 2.0}
    metadata |= {tokenizer.PREFIX + key: value for key, value in PIECES.items()}

    def attempt(rng):
        fields = metadata | {tokenizer.PREFIX + "model": rng.choice(["llama", "gpt2"])}
        fields = changed if isinstance(changed := mutated_json(fields, rng), dict) else {}
        monkeypatch.setattr(container, "scan", lambda _: (fields, dict(tensors)))
        opened = Checkpoint(file)
        Tokenizer(opened.files()).encode("ab a", chat=None)
        with naming(file):  # As `load_model` does.
            read_architecture(opened.config)

    fuzz(attempt, 500, r"model\.gguf|tokenizer(_config)?\.json")


def test_a_tokenizers_files():
    files = tokenizer.to_files({tokenizer.PREFIX + key: value for key, value in PIECES.items()})
    files = {name: json.loads(content) for name, content in files.items()}
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    files["tokenizer_config.json"]["chat_template"] = [{"name": "default", "template": template}]

    def attempt(rng):
        name = rng.choice(sorted(files))
        changed = files | {name: mutated_json(files[name], rng)}
        text = Tokenizer({name: json.dumps(fields).encode() for name, fields in changed.items()})
        return list(text.decode(text.encode("ab a", rng.random() < 0.5))), text.stop_ids()

    fuzz(attempt, 800, r"\w\.(json|jinja)")


def test_deepspeeds_and_paddles_buffers():
    w, codes = normal(16, 64), np.zeros((16, 64), np.int8)
    calls = [
        (deepspeed.from_fp_bytes, [deepspeed.to_fp_bytes(w, 6, 32), [16, 64], 6, 32]),
        (deepspeed.from_flat_param, [deepspeed.to_flat_param(w, 4, 8, 1), [16, 64], 4, 8, 1]),
        (paddle.from_quant_weight, [codes, w[:, 0], "weight_only_int8"]),
        (paddle.from_quant_weight, [codes[:8], w.T[:1], "weight_only_int4"]),
        (lambda *a: paddle.from_quant_weight(*a[:3], shape=a[3]), [codes, w[0], "nf4", [64, 32]]),
    ]

    def attempt(rng):
        function, args = rng.choice(calls)
        args, at = list(args), rng.randrange(len(args))
        if isinstance(args[at], list):
            args[at] = [rng.choice([*args[at], rng.choice(ODD)]) for _ in range(rng.randrange(4))]
        else:
            args[at] = (mutated_array if isinstance(args[at], np.ndarray) else mutated_json)(
                args[at], rng
            )
        function(*args)

    fuzz(attempt, 500)
