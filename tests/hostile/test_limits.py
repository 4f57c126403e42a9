"""Past each limit of docs/limits.md comes a refusal, in a process with little memory and time."""

import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jquant
from jquant.config.assign import Layer, assign
from jquant.utils import limits
from tests.foreign_checkpoints import write_folder

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
from jquant import QuantConfig
from jquant.checkpoint.reader import Checkpoint
from jquant.models.generation.tokenizer import Tokenizer
from jquant.utils.textfiles import read_text
try:
    if sys.argv[1].endswith(".json"):
        QuantConfig.from_file(sys.argv[1]).scheme_for("model.layers.10.self_attn.q_proj" * 2)
    elif sys.argv[1].endswith(".txt"):
        read_text(sys.argv[1])
    elif sys.argv[1].endswith(".prompt"):
        letters = b'{"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}'
        Tokenizer({"tokenizer.json": letters}).encode(open(sys.argv[1]).read(), None, 2**17)
    else:
        dict(checkpoint := Checkpoint(sys.argv[1])), checkpoint.files()
except (ValueError, OSError) as error:
    print(error)
"""
ENTRY = '"%x":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
SLOW = r"(.|.|.)+\d"
GPTQ = dict(quant_method="gptq", bits=4, group_size=32)


def sparse(path, start=b"", size=2**33):
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def safetensors(folder, header):
    data = len(header).to_bytes(8, "little") + header.encode()
    return sparse(folder / "model.safetensors", data, len(data))


def gguf(folder, tensors, values, rest=b""):
    return sparse(folder / "m.gguf", b"GGUF" + struct.pack("<IQQ", 3, tensors, values) + rest)


def config(folder, fields):
    (folder / "c.json").write_text(fields if isinstance(fields, str) else json.dumps(fields))
    return folder / "c.json"


def paddle(folder, *patterns):
    return config(folder, {"weight_quantize_algo": "nf4", "ignore_modules": patterns})


def endless(folder):
    (folder / "c.json").symlink_to("/dev/zero")
    return folder / "c.json"


def large_tokenizer(folder):
    safetensors(folder, "{}")
    return sparse(folder / "tokenizer.json").parent


def prompt(folder, length):
    return sparse(folder / "a.prompt", b"a" * length, length)


def long_index(folder):
    homes = dict.fromkeys(range(limits.TENSORS + 1), "a")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def shared_bytes(folder):
    tensor = lambda name: struct.pack("<Q4sIQIQ", 4, name, 1, 2**28, 0, 0)  # noqa: E731
    return gguf(folder, 1000, 0, b"".join(tensor(b"%4d" % number) for number in range(1000)))


def one_scale_for_billions(folder):
    state = json.dumps({"shape": [2**15, 2**15 + 1], "blocksize": 2**31 - 1}).encode()
    parts = {"": np.zeros(8, "u1"), ".absmax": np.ones(1, "f4")}
    parts[".quant_map"] = jquant.FORMATS["nf4"].table
    parts[".quant_state.bitsandbytes__nf4"] = np.frombuffer(state, "u1")
    tensors = {f"a.weight{suffix}": part for suffix, part in parts.items()}
    return write_folder(folder, tensors, dict(load_in_4bit=True, bnb_4bit_quant_type="nf4"))


def slow_override(folder):
    tensors = {"model.layers.x.self_attn.q_proj.qweight": np.zeros((4, 8), "i4")}
    return write_folder(folder, tensors, GPTQ | {"dynamic": {SLOW: {}}})


CASES = {
    "header": (
        lambda f: sparse(f / "w", (limits.HEADER_BYTES + 1).to_bytes(8, "little")),
        "67,108,865 bytes of header",
    ),
    "tensors": (
        lambda f: safetensors(f, f"{{{','.join(ENTRY % i for i in range(limits.TENSORS + 1))}}}"),
        "500,001 tensors",
    ),
    "index": (long_index, "500,001 tensors"),
    "axes": (
        lambda f: safetensors(f, f"{{{ENTRY % 0}}}".replace("[0]", str([0] * 33))),
        "no real tensor",
    ),
    "gguf tensors": (lambda f: gguf(f, limits.TENSORS + 1, 0), "500,001 tensors"),
    "gguf array": (
        lambda f: gguf(f, 0, 1, struct.pack("<QcIIQ", 1, b"k", 9, 0, 2**32)),
        "bytes of header",
    ),
    "gguf strings": (
        lambda f: gguf(f, 0, 1, struct.pack("<QcIIQ", 1, b"k", 9, 8, 2**29)),
        "bytes of header",
    ),
    "gguf nesting": (
        lambda f: gguf(f, 0, 1, struct.pack("<QcI", 1, b"k", 9) + struct.pack("<IQ", 9, 1) * 999),
        "levels of arrays",
    ),
    "gguf overlap": (shared_bytes, "overlaps another tensor"),
    "claimed size": (one_scale_for_billions, "8 bytes are not 32768 x 32769 codes"),
    "json": (lambda f: sparse(f / "c.json"), "at most 67,108,864"),
    "endless json": (endless, "at most 67,108,864"),
    "tokenizer": (large_tokenizer, "at most 268,435,456"),
    "text": (lambda f: sparse(f / "t.txt"), "at most 16,777,216"),
    "prompt": (lambda f: prompt(f, 30_000_000), "at most 8,388,608 bytes"),
    "prompt past the context": (lambda f: prompt(f, 8_000_000), "context of 131072"),
    "nesting": (lambda f: config(f, '{"a":' * 201 + "0" + "}" * 201), "nested too deeply"),
    "rules": (
        lambda f: config(f, {"rules": [{"match": "a", "scheme": None}] * (limits.RULES + 1)}),
        "10,001 rules",
    ),
    "patterns": (lambda f: paddle(f, *map(str, range(10**5))), "100,000 patterns"),
    "long pattern": (lambda f: paddle(f, "a" * 10_001), "10,001 characters"),
    "counts": (lambda f: paddle(f, "((a{999}){999}){999}"), "multiply too far"),
    "nested repeats": (lambda f: paddle(f, "(" * 40 + "a" + ")+" * 40), "multiply too far"),
    "recursion": (lambda f: paddle(f, "(?R)"), "not a regular expression"),
    "slow pattern": (lambda f: paddle(f, SLOW), "takes over 1 s"),
    "slow pattern in a checkpoint": (slow_override, "takes over 1 s"),
    "hadamard": (
        lambda f: config(
            f, {"rules": [dict(match="*", scheme="int8", activations={"hadamard": 2**20})]}
        ),
        "at most 8,192",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_refused_under_a_cap(case, tmp_path, as_a_user):
    make, words = CASES[case]
    command = [sys.executable, "-c", CAPPED, make(tmp_path)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    for file in tmp_path.iterdir():
        file.unlink()
    assert (result.returncode, result.stderr) == (0, "")
    assert words in result.stdout


def test_the_deepest_tree_that_is_saved_comes_back(tmp_path):
    tree = 1
    for _ in range(limits.TREE_DEPTH):
        tree = {"a": tree}
    jquant.save(tmp_path, tree)
    assert jquant.load(tmp_path) == tree
    with pytest.raises(ValueError, match="over 64 levels"):
        jquant.save(tmp_path, [tree])


def test_a_config_that_holds_itself():
    config = {"bits": 4}
    config["a"] = config["b"] = config
    with pytest.raises(ValueError, match="nested too deeply"):
        jquant.QuantConfig.from_dict(config)


def test_a_rule_for_each_layer_is_tried_on_that_layer_alone(monkeypatch):
    names, tried = [f"layers_{number}.up" for number in range(300)], []
    rules = [{"match": name.replace("_", "."), "scheme": "int4"} for name in names]
    config = jquant.QuantConfig.from_dict({"rules": rules})
    monkeypatch.setattr("jquant.config.rules.Rule.matches", lambda *args: not tried.append(args))
    assert all(assign(config, [Layer(name, "linear") for name in names]).values())
    assert len(tried) == len(names)


def test_many_idle_patterns_get_few_warnings():
    config = {"weight_quantize_algo": "nf4", "ignore_modules": [f"x{n}" for n in range(500)]}
    with pytest.warns(UserWarning, match="matches no|490 more rules") as warned:
        assign(jquant.QuantConfig.from_dict(config), [Layer("up", "linear")])
    assert len(warned) == 11


def test_the_manual_gives_every_limit():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper():
            shown = f"{value >> 20} MiB" if name.endswith("BYTES") else f"{value:,}"
            assert re.search(rf"\| {shown}\b", page), name
